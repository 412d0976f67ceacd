"""YOLO label files. Their boxes stay fractions of the image until its size is known."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from rarebox.data.dataset import Sample
from rarebox.data.formats import statements
from rarebox.data.formats.raw import AnnotationBuilder
from rarebox.data.formats.shapes import around, extent
from rarebox.data.formats.yolo_config import YoloConfig
from rarebox.errors import RareboxError
from rarebox.files.parsing import brief, read_json, read_lines

FORM = "Expected `class x_centre y_centre width height` or `class x y x y x y ...`, in fractions of the image"
# A box may hang over the edge, but not by a whole image.
MAX_FRACTION = 2
# Trainers allow nothing but rows in a label file, so its statements are in a file beside it.
STATEMENTS_SUFFIX = ".rarebox"
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")


def looks_like_row(line: str) -> bool:
    """Tell label rows, faulty ones too, from prose and from lists of names."""
    fields = re.split(r"[\s,;]+", line.strip(",;"))
    return len(fields) > 3 and all(map(_NUMBER.fullmatch, fields[1:]))


def read_into(builder: AnnotationBuilder, path: Path, config: YoloConfig | None) -> None:
    """Add one label file's rows to the builder. `config` names the classes."""
    sidecar = path.with_suffix(STATEMENTS_SUFFIX)
    stated = statements.parse(read_json(sidecar), sidecar) if sidecar.is_file() else ()
    builder.add_image(path, [path.stem], None, stated)
    for number, line in enumerate(read_lines(path), 1):
        fields = line.partition("#")[0].split()
        if not fields:
            continue
        where = f"{path}:{number}"
        if config is None:
            raise RareboxError(f"{where}: no data.yaml, classes.txt or obj.names is near to name its classes. Add one.")
        if config.keypoint_values and len(fields) == 5 + config.keypoint_values:
            fields = fields[:5]
        if len(fields) < 5 or len(fields) % 2 == 0 or not all(map(_NUMBER.fullmatch, fields)):
            raise RareboxError(f"{where}: {brief(line)} is not a YOLO row. {FORM}, with spaces between.")
        index, *values = map(float, fields)
        if max(map(abs, values)) >= MAX_FRACTION:
            raise RareboxError(f"{where}: {brief(line)} seems to be in pixels. {FORM} from 0 to 1.")
        if index not in config.names:
            raise RareboxError(
                f"{where}: class {index:g} is not in {config.file.name}, which lists "
                f"{min(config.names)}-{max(config.names)}. Add its name there."
            )
        xyxy = around(values[0], values[1], values[2] / 2, values[3] / 2) if len(values) == 4 else extent(values)
        builder.add_box(config.names[int(index)], xyxy)


def write(path: Path, sample: Sample, index_of: Mapping[str, int]) -> None:
    """Write one image's boxes as YOLO rows."""
    width, height = sample.size_wh
    rows = []
    for name, (x0, y0, x1, y1), _, _ in sample.objects():
        values = (x0 + x1) / 2 / width, (y0 + y1) / 2 / height, (x1 - x0) / width, (y1 - y0) / height
        rows.append(f"{index_of[name]} {' '.join(f'{value:.8f}' for value in values)}\n")
    path.write_text("".join(rows), encoding="utf-8")
    if stated := statements.rows_of(sample, sample.size_wh):
        path.with_suffix(STATEMENTS_SUFFIX).write_text(json.dumps(stated), encoding="utf-8")
