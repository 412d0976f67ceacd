"""Label Studio's JSON and JSON-MIN exports, whose coordinates are percentages of the image."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from rarebox.data.formats.raw import AnnotationBuilder, RawAnnotations
from rarebox.data.formats.shapes import Xyxy, around, coordinates_of, extent, rotated_box, rotated_ellipse
from rarebox.data.walk import is_image
from rarebox.errors import RareboxError
from rarebox.files.parsing import as_name, as_number, as_records, as_size, brief

Region = dict[str, Any]  # a result's `value` together with `original_width` and `original_height`
_UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12})?(-|__)", re.IGNORECASE)


def original_name(exported: str) -> str:
    """Return a file name without the percent-encoding and the random prefix that Label Studio gives uploads."""
    name = unquote(exported)
    return name[prefix.end() :] if (prefix := _UPLOAD_PREFIX.match(name)) else name


def recognises(document: Any) -> bool:
    """Return whether a JSON document is a list of Label Studio's tasks, or one task."""
    tasks = document if isinstance(document, list) else [document]
    return any(
        isinstance(task, dict)
        and ("annotation_id" in task or (isinstance(task.get("data"), dict) and "annotations" in task))
        for task in tasks
    )


def read(path: Path, document: Any) -> RawAnnotations:
    """Read the tasks that a person has annotated. Skipped tasks, drafts and predictions are not labels."""
    builder = AnnotationBuilder("label-studio", path)
    for task in as_records(document if isinstance(document, list) else [document], path, "tasks"):
        where = f"{path}: task {brief(task.get('id'))}"
        is_full = isinstance(task.get("data"), dict)
        regions = _regions(task, where) if is_full else _minimal_regions(task)
        if regions is None:
            continue
        sizes = (as_size(region.get("original_width"), region.get("original_height"), where) for region in regions)
        size = next(filter(None, sizes), None)
        builder.add_image(path, [_image_path(task["data"] if is_full else task, where)], size)
        for region in regions:
            _add_region(builder, region, size, where)
    return builder.finish()


def _regions(task: dict[str, Any], where: str) -> list[Region] | None:
    """Return the regions of a task's ground truth, or else of its latest annotation. None if it has none."""
    done = [a for a in as_records(task.get("annotations") or [], where, "annotations") if not a.get("was_cancelled")]
    if not done:
        return None
    chosen = max(reversed(done), key=lambda a: (bool(a.get("ground_truth")), str(a.get("updated_at") or "")))
    regions: dict[object, Region] = {}
    # A shape and its labels may be separate results with one id.
    for index, result in enumerate(as_records(chosen.get("result") or [], where, "result")):
        if isinstance(value := result.get("value"), dict):
            regions.setdefault(str(result.get("id") or index), {}).update(result | value)
    return list(regions.values())


def _minimal_regions(task: dict[str, Any]) -> list[Region] | None:
    lists = [value for value in task.values() if isinstance(value, list)]
    return [item for items in lists for item in items if isinstance(item, dict)] if "annotation_id" in task else None


def _image_path(data: dict[str, Any], where: str) -> str:
    def paths() -> Iterator[str]:
        for key in sorted(data, key=lambda key: key != "image"):
            if isinstance(data[key], str):
                address, _, query = data[key].partition("?")
                # Local storage is /data/local-files/?d=PATH, which is not always encoded.
                path = unquote(query[2:] if query.startswith("d=") else re.sub(r"^\w+://[^/]*", "", address))
                if path and (key == "image" or is_image(path)):
                    yield path

    if (path := next(paths(), None)) is None:
        raise RareboxError(f"{where}: names no image file. Only image projects are read.")
    return path


def _add_region(builder: AnnotationBuilder, region: Region, size: tuple[int, int] | None, where: str) -> None:
    if region.keys() & {"rle", "sequence"}:
        raise RareboxError(f"{where}: has a brush mask or a video track, which is not read. Export it as COCO.")
    if not region.keys() & {"x", "points"}:  # a choice or a text about the whole image
        return
    names = next((names for key, names in region.items() if key.endswith("labels") and names), None)
    if not isinstance(names, list) or size is None:
        raise RareboxError(f"{where}: a region needs a label, `original_width` and `original_height`.")
    for name in names:
        if region.keys() & {"height", "radiusX", "points"}:
            builder.add_box(as_name(name, where), _box(region, size[0] / 100, size[1] / 100, where))
        else:
            builder.skip_shape(as_name(name, where), "point")


def _box(region: Region, x_scale: float, y_scale: float, where: str) -> Xyxy:
    def pixels(x: object, y: object) -> tuple[float, float]:
        return as_number(x, where, "a coordinate") * x_scale, as_number(y, where, "a coordinate") * y_scale

    if "points" in region:
        x0, y0, x1, y1 = extent(coordinates_of(region["points"], where))
        return *pixels(x0, y0), *pixels(x1, y1)
    x, y = pixels(region.get("x"), region.get("y"))
    angle = math.radians(as_number(region.get("rotation") or 0, where, "`rotation`"))
    if "radiusX" in region:
        return rotated_ellipse(x, y, *pixels(region["radiusX"], region.get("radiusY")), angle)
    # A rectangle rotates about its top left corner, so its centre moves.
    width, height = pixels(region.get("width"), region["height"])
    x += (width * math.cos(angle) - height * math.sin(angle)) / 2
    y += (width * math.sin(angle) + height * math.cos(angle)) / 2
    return rotated_box(around(x, y, width / 2, height / 2), angle)
