"""Small datasets, detections and a stand-in model for the evaluation tests."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from rarebox.cli import main
from rarebox.config.model_card import ModelCard
from rarebox.data.dataset import Dataset, Sample
from rarebox.detections import Detections


def run(arguments):
    """Run the command line and return its exit status."""
    try:
        main(arguments)
    except SystemExit as stop:
        return stop.code
    return 0


def dataset_of(*images, classes=("cat", "dog"), **fields):
    """Each image is a list of (label, xyxy) or (label, xyxy, "crowd" or "difficult")."""
    samples = [
        Sample(
            path=Path(f"/photos/{number}.jpg"),
            name=f"{number}.jpg",
            size_wh=(500, 500),
            boxes=np.array([row[1] for row in rows], dtype=float).reshape(-1, 4),
            labels=tuple(row[0] for row in rows),
            crowd=np.array(["crowd" in row[2:] for row in rows], dtype=bool),
            difficult=np.array(["difficult" in row[2:] for row in rows], dtype=bool),
            labelled=frozenset(classes),
            id=number,
        )
        for number, rows in enumerate(images)
    ]
    return Dataset(samples, tuple(classes), **fields)


def found(*rows, **fields):
    """Each row is (label, xyxy, score)."""
    return Detections([row[1] for row in rows], [row[2] for row in rows], [row[0] for row in rows], **fields)


def write_scenes(folder, classes=("cat", "dog"), images=4):
    """Write a COCO file whose every image has one box of each class, side by side. Return it and those boxes."""
    folder.mkdir(parents=True, exist_ok=True)
    boxes = {name: (10 + 50 * column, 20, 50 + 50 * column, 70) for column, name in enumerate(classes)}
    size = (20 + 50 * len(classes), 100)
    coco = {"images": [], "annotations": [], "categories": [{"id": 3 * n, "name": c} for n, c in enumerate(classes)]}
    for number in range(images):
        picture = Image.new("RGB", size, (200, 200, 40 * number))
        coco["images"].append({"id": f"im{number}", "file_name": f"{number}.png", "width": size[0], "height": size[1]})
        for column, box in enumerate(boxes.values()):
            ImageDraw.Draw(picture).ellipse(box, fill=(90 * column % 256, 30, 90))
            annotation = {"image_id": f"im{number}", "category_id": 3 * column, "bbox": [*box[:2], 40, 50]}
            coco["annotations"].append({"id": len(coco["annotations"]), **annotation})
        picture.save(folder / f"{number}.png")
    (folder / "test.json").write_text(json.dumps(coco))
    return folder / "test.json", boxes


class StandIn:
    """A model that gives every image the same rows."""

    def __init__(self, rows, counts, digests=()):
        self.rows = rows
        self.card = ModelCard(list(counts), counts, dict.fromkeys(counts, 0.3), {}, {}, image_digests=list(digests))

    def stream(self, images, *, min_score=0.0):
        return (found(*self.rows, classes=tuple(self.card.classes), image=image) for image in images)
