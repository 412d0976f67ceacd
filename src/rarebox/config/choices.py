"""The values that commands' options may take. Nothing heavy is imported, so that `--help` can list them."""

from typing import Literal

Metric = Literal["coco", "voc07", "lvis"]
OutputFormat = Literal["coco", "yolo", "voc", "labelme", "cvat", "csv"]
Benchmark = Literal["voc", "coco", "lvis"]
LvisVersion = Literal["v1", "v0.5"]
