"""How time and peak memory grow with images, classes and boxes, on drawn scenes. Each run has an empty cache."""

import argparse
import random
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from timing import RAREBOX, timed

from rarebox.cli.terminal import show_table
from rarebox.data.dataset import Sample
from rarebox.data.formats import coco
from rarebox.data.synthetic import SHAPES, draw_scene

# Images, classes, and boxes in one crowded image.
CASES = {"400": (400, 10, 0), "4000": (4000, 10, 0), "classes": (400, 1200, 0), "crowded": (400, 10, 2000)}


def write_case(folder: Path, images: int, classes: int, crowded: int, side: int) -> Path:
    generator, samples, plain = random.Random(0), [], np.zeros(3, dtype=bool)
    for number in range(images):
        image, boxes = draw_scene(generator.choices(list(SHAPES), k=3), side, generator)
        image.save(path := folder / f"{number}.jpg")
        labels = tuple(f"class {(3 * number + k) % classes}" for k in range(3))
        samples.append(Sample(path, path.name, image.size, boxes, labels, plain, plain, frozenset()))
    if crowded:
        corners, plain = np.random.default_rng(0).uniform(0, 0.95 * side, (crowded, 2)), np.zeros(crowded, dtype=bool)
        boxes, labels = np.hstack([corners, corners + 0.05 * side]), ("class 0",) * crowded
        samples[0] = replace(samples[0], boxes=boxes, labels=labels, crowd=plain, difficult=plain)
    coco.write(folder / "data.json", samples, {f"class {number}": number + 1 for number in range(classes)})
    return folder / "data.json"


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments.add_argument("--image-size", type=int, default=392)
    options = arguments.parse_args()
    rows = []
    for case in options.cases:
        with tempfile.TemporaryDirectory() as scratch:
            folder, size = Path(scratch), options.image_size
            data = write_case(folder, *CASES[case], size)
            done = timed([*RAREBOX, "train", data, "--out", folder / "model", "--image-size", size], folder / "cache")
            cache = sum(path.stat().st_size for path in (folder / "cache").iterdir()) / 1e9
        rows.append(
            [*CASES[case], round(done.seconds), round(done.cpu_seconds), f"{done.gigabytes:.1f}", f"{cache:.1f}"]
        )
        show_table(["images", "classes", "crowded", "wall s", "CPU s", "peak GB", "cache GB"], rows)


if __name__ == "__main__":
    main()
