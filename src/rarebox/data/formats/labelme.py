"""LabelMe JSON."""

import json
import math
from pathlib import Path
from typing import Any

from rarebox.data.dataset import Sample
from rarebox.data.formats.raw import AnnotationBuilder
from rarebox.data.formats.shapes import Shape, add_shapes, around, extent
from rarebox.errors import RareboxError
from rarebox.files.parsing import as_flag, as_name, as_number, as_records, as_size, brief

OPEN_SHAPES = ("point", "points", "line", "linestrip")
NOT_CLASSES = ("__ignore__", "_background_")


def recognises(document: Any) -> bool:
    return isinstance(document, dict) and "shapes" in document


def read_into(draft: AnnotationBuilder, path: Path, document: dict[str, Any]) -> None:
    image = document.get("imagePath")
    size = as_size(document.get("imageWidth"), document.get("imageHeight"), path)
    draft.add_image(path, [image if isinstance(image, str) else "", path.stem], size)
    shapes = []
    for number, record in enumerate(as_records(document["shapes"], path, "shapes"), 1):
        where = f"{path}: shape {number}"
        name, kind = as_name(record.get("label"), where), record.get("shape_type") or "polygon"
        if kind in OPEN_SHAPES:
            draft.skip_shape(name, kind)
        elif name not in NOT_CLASSES:
            flags = record | (record["flags"] if isinstance(record.get("flags"), dict) else {})
            group = None if kind == "rectangle" or record.get("group_id") is None else brief(record["group_id"])
            xyxy = _box(kind, record.get("points"), where)
            shapes.append(Shape(name, xyxy, as_flag(flags.get("iscrowd")), as_flag(flags.get("difficult")), group))
    add_shapes(draft, shapes)


def _box(kind: object, points: Any, where: str) -> tuple[float, ...]:
    if not isinstance(points, list) or not points or any(not isinstance(p, list) or len(p) != 2 for p in points):
        raise RareboxError(f"{where}: `points` is {brief(points)}, where a list of [x, y] is expected.")
    values = [as_number(value, where, "a coordinate") for point in points for value in point]
    if kind == "circle" and len(points) == 2:
        radius = math.dist(values[:2], values[2:])
        return around(values[0], values[1], radius, radius)
    # LabelMe keeps a rectangle's corners in the order of the drag, so any order is right.
    return extent(values)


def write(path: Path, sample: Sample) -> None:
    shapes = [
        {
            "label": name,
            "points": [box[:2], box[2:]],
            "group_id": None,
            "shape_type": "rectangle",
            "flags": dict.fromkeys(["iscrowd"] * crowd + ["difficult"] * difficult, True),
        }
        for name, box, crowd, difficult in sample.objects()
    ]
    width, height = map(int, sample.size_wh)
    image = {"imagePath": sample.name, "imageData": None, "imageHeight": height, "imageWidth": width}
    path.write_text(json.dumps({"version": "5.0.0", "flags": {}, "shapes": shapes} | image, indent=2), encoding="utf-8")
