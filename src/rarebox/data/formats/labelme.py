"""LabelMe JSON."""

import base64
import hashlib
import json
import math
from pathlib import Path
from typing import Any

from rarebox.data.dataset import Sample
from rarebox.data.formats import statements
from rarebox.data.formats.raw import AnnotationBuilder
from rarebox.data.formats.shapes import Shape, add_shapes, around, coordinates_of, extent
from rarebox.errors import RareboxError
from rarebox.files.atomic import atomic_file
from rarebox.files.cache_dir import cache_folder
from rarebox.files.parsing import as_flag, as_name, as_records, as_size, brief, read_json

OPEN_SHAPES = ("point", "points", "line", "linestrip", "cuboid")
OUTLINES = ("rectangle", "polygon", "mask", "rotation", "oriented_rectangle", "quadrilateral")
COMPLETE_FLAG = "complete"  # an image's flag for every class, or `complete: cat` for one
NOT_CLASSES = ("__ignore__", "_background_")


def recognises(document: Any) -> bool:
    """Return whether a JSON document is LabelMe's."""
    return isinstance(document, dict) and "shapes" in document


def read_into(builder: AnnotationBuilder, path: Path, document: dict[str, Any]) -> None:
    """Add one LabelMe file's image and shapes to the builder."""
    image = document.get("imagePath")
    size = as_size(document.get("imageWidth"), document.get("imageHeight"), path)
    builder.add_image(path, [image if isinstance(image, str) else "", path.stem], size, _statements(path, document))
    shapes = []
    for number, item in enumerate(as_records(document["shapes"], path, "shapes"), 1):
        where = f"{path}: shape {number}"
        name, kind = as_name(item.get("label"), where), item.get("shape_type") or "polygon"
        if kind in OPEN_SHAPES:
            builder.skip_shape(name, kind)
        elif name not in NOT_CLASSES:
            flags = item | (item["flags"] if isinstance(item.get("flags"), dict) else {})
            group = None if kind == "rectangle" or item.get("group_id") is None else brief(item["group_id"])
            xyxy = _box(kind, item.get("points"), where)
            shapes.append(Shape(name, xyxy, as_flag(flags.get("iscrowd")), as_flag(flags.get("difficult")), group))
    add_shapes(builder, shapes)


def _statements(path: Path, document: dict[str, Any]) -> tuple[statements.Statement, ...]:
    flags = document["flags"] if isinstance(document.get("flags"), dict) else {}
    parts = ((*flag.partition(":"), ticked) for flag, ticked in flags.items())
    rows = [{"class": name.strip(), "complete": on} for word, _, name, on in parts if word.strip() == COMPLETE_FLAG]
    return statements.parse(rows, path) + statements.parse(document.get(statements.KEY), path)


def _box(kind: object, points: Any, where: str) -> tuple[float, ...]:
    values = coordinates_of(points, where)
    if kind == "circle" and len(points) == 2:
        radius = math.dist(values[:2], values[2:])
        return around(values[0], values[1], radius, radius)
    if kind == "ellipse" and len(points) == 4:  # X-AnyLabeling's: the corners of the rotated rectangle around it
        x0, y0, x1, y1, x2, y2 = values[:6]
        return around((x0 + x2) / 2, (y0 + y2) / 2, math.hypot(x1 - x0, x2 - x1) / 2, math.hypot(y1 - y0, y2 - y1) / 2)
    if kind not in OUTLINES:
        raise RareboxError(f"{where}: a {brief(kind)} of {len(points)} points is not a shape that is read.")
    # LabelMe keeps a rectangle's corners in the order of the drag, so any order is right.
    return extent(values)


def unpack_image(label_file: Path) -> Path | None:
    """Return a file in the cache folder that holds the embedded image, or None if there is none."""
    if not (encoded := read_json(label_file).get("imageData")):
        return None
    try:
        content = base64.b64decode(encoded)
    except (ValueError, TypeError) as error:
        raise RareboxError(f"{label_file}: its image is not found, and its `imageData` is not base64.") from error
    suffix = ".png" if content.startswith(b"\x89PNG") else ".jpg"
    path = cache_folder().resolve() / "labelme" / f"{hashlib.sha256(content).hexdigest()[:32]}{suffix}"
    if not path.exists():
        with atomic_file(path) as temporary:
            temporary.write_bytes(content)
    return path


def write(path: Path, sample: Sample, *, all_complete: bool | None = None) -> None:
    """Write one image's boxes as LabelMe rectangles, and its completeness as flags, which show as tick boxes.

    `all_complete` adds the flag that states, or denies, that the image has no other object of any class.
    """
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
    rows = statements.rows_of(sample)
    flags = {f"{COMPLETE_FLAG}: {row['class']}": row.pop("complete") for row in rows}
    if all_complete is not None:
        flags[COMPLETE_FLAG] = all_complete
    document = {"version": "5.0.0", "flags": flags, "shapes": shapes} | image
    if proposed := [row for row in rows if row["proposed"]]:
        document[statements.KEY] = proposed  # LabelMe saves keys that it does not know as it found them
    path.write_text(json.dumps(document, indent=2), encoding="utf-8")
