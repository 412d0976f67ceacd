"""Time and memory of loading, against pycocotools and against the number of label files.

python benchmarks/loading.py [coco] [files] [--repeats N]

Each measurement is a fresh process on generated data in a temporary folder. Imports are not timed.
"""

import argparse
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COCO_IMAGES, COCO_BOXES, CLASSES = 120_000, 900_000, 80
FILE_COUNTS = (1_000, 10_000, 100_000)


def write_coco(path: Path, outline_points: int) -> None:
    rng = random.Random(0)
    images = [{"id": i, "file_name": f"{i:012d}.jpg", "width": 640, "height": 480} for i in range(COCO_IMAGES)]
    categories = [{"id": i, "name": f"class {i}"} for i in range(CLASSES)]
    outline = f', "segmentation": [{[round(rng.uniform(0, 480), 2) for _ in range(2 * outline_points)]}]'
    with path.open("w") as stream:
        stream.write(f'{{"images": {json.dumps(images)}, "categories": {json.dumps(categories)}, "annotations": [')
        for number in range(COCO_BOXES):
            x, y, width, height = (round(rng.uniform(1, 239), 2) for _ in range(4))
            stream.write(
                f'{"," * bool(number)}{{"id": {number}, "image_id": {rng.randrange(COCO_IMAGES)}, '
                f'"category_id": {rng.randrange(CLASSES)}, "bbox": {[x, y, width, height]}, '
                f'"area": {width * height:.2f}, "iscrowd": 0{outline * bool(outline_points)}}}'
            )
        stream.write("]}")


def write_label_files(folder: Path, format: str, count: int) -> None:
    """Write `count` label files of seven boxes, each beside a link to a small JPEG."""
    import numpy as np
    from PIL import Image

    from rarebox.data.dataset import Sample
    from rarebox.data.formats import labelme, voc, yolo

    folder.mkdir()
    (folder / "classes.txt").write_text("thing\n")
    boxes, flags = np.arange(7.0)[:, None] + [1, 2, 30, 40], np.zeros(7, dtype=bool)
    sample = Sample(Path(), "@.jpg", (64, 48), boxes, ("thing",) * 7, flags, flags, frozenset())
    template = folder / ".template"
    if format == "yolo":
        yolo.write(template, sample, {"thing": 0})
    else:
        {"voc": voc, "labelme": labelme}[format].write(template, sample)
    text, suffix = template.read_text(), {"yolo": "txt", "voc": "xml", "labelme": "json"}[format]
    for number in range(count):
        (folder / f"{number}.{suffix}").write_text(text.replace("@", str(number)))
        if number % 1000:
            os.link(folder / f"{number - number % 1000}.jpg", folder / f"{number}.jpg")
        else:
            Image.new("RGB", (64, 48)).save(folder / f"{number}.jpg")


def load(reader: str, path: str) -> None:
    """Load once, and print wall seconds, CPU seconds and the process's peak megabytes."""
    if reader == "pycocotools":
        from pycocotools.coco import COCO
    else:
        from rarebox.data.loading.load import load_dataset
    wall, cpu = time.perf_counter(), time.process_time()
    loaded = COCO(path) if reader == "pycocotools" else load_dataset(path, open_images=reader == "rarebox, images")
    kept_alive = [[loaded] for _ in range(1000)]  # prompts any garbage collection that loading put off
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    print(json.dumps([wall, cpu, peak]), flush=True)
    os._exit(not kept_alive)


def measure(title: str, readers: list[str], path: Path, repeats: int) -> None:
    runs: dict[str, list[list[float]]] = {reader: [] for reader in readers}
    for reader in readers * repeats:
        output = subprocess.run([sys.executable, __file__, "--load", reader, path], check=True, stdout=subprocess.PIPE)
        runs[reader].append(json.loads(output.stdout.splitlines()[-1]))
    for reader, figures in runs.items():
        wall, cpu, peak = map(statistics.median, zip(*figures, strict=True))
        print(f"{title:<36} {reader:<16} {wall:7.2f} s wall {cpu:7.2f} s CPU {peak:7.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", nargs="*", default=["coco", "files"])
    parser.add_argument("--repeats", type=int, default=1, help="report the median of this many runs")
    parser.add_argument("--load", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.load:
        load(*arguments.load)
    for points in (0, 24) if "coco" in arguments.which else ():
        with tempfile.TemporaryDirectory() as folder:
            write_coco(path := Path(folder, "instances.json"), points)
            title = f"COCO, {points}-point outlines, {path.stat().st_size / 1e6:.0f} MB"
            measure(title, ["pycocotools", "rarebox"], path, arguments.repeats)
    for format in ("yolo", "voc", "labelme") if "files" in arguments.which else ():
        for count in FILE_COUNTS:
            with tempfile.TemporaryDirectory() as folder:
                write_label_files(path := Path(folder, "data"), format, count)
                measure(f"{count:,} {format} files", ["rarebox, images"], path, arguments.repeats)


if __name__ == "__main__":
    main()
