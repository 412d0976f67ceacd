"""COCO and LVIS JSON."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rarebox.data.dataset import Problem, Sample
from rarebox.data.formats import statements
from rarebox.data.formats.raw import BoxColumns, ImageRecord, RawAnnotations
from rarebox.data.formats.shapes import extent
from rarebox.errors import RareboxError
from rarebox.files.parsing import as_flag, as_name, as_number, as_records, as_size, brief

Row = tuple[Any, ...]
IMAGE, CATEGORY, AREA, CROWD, DIFFICULT, DEGREES, BBOX = range(7)


def compact(item: dict[str, Any]) -> Any:
    """Shrink an annotation to a row as soon as it is parsed, so that the file's outlines are never all in memory."""
    if "category_id" not in item or "image_id" not in item or ("file_name" in item and "bbox" not in item):
        return item
    get = item.get
    crowd, difficult, degrees = get("iscrowd"), get("difficult") or get("ignore"), None
    if isinstance(attributes := get("attributes"), dict):  # CVAT's
        difficult, degrees = difficult or attributes.get("difficult"), attributes.get("rotation")
        if "occluded" in attributes and isinstance(get("segmentation"), dict):
            crowd = None  # CVAT sets `iscrowd` on every mask, only to say that it is run-length encoded
        crowd = crowd or attributes.get("iscrowd") or attributes.get("is_crowd")
    bbox = get("bbox") or _outline_bbox(get("segmentation"))
    return item["image_id"], item["category_id"], get("area"), crowd, difficult, degrees, bbox


def _outline_bbox(polygons: Any) -> list[float] | None:
    try:
        x0, y0, x1, y1 = extent([float(value) for polygon in polygons for value in polygon])
    except (TypeError, ValueError, OverflowError):
        return None
    return [x0, y0, x1 - x0, y1 - y0]


def recognises(document: Any) -> bool:
    """Return whether a JSON document that was parsed with `compact` is COCO's."""
    if not isinstance(document, dict):
        return False
    annotations = document.get("annotations")
    has_rows = isinstance(annotations, list) and annotations and isinstance(annotations[0], tuple)
    return "images" in document and ("categories" in document or not annotations or bool(has_rows))


def read(path: Path, document: dict[str, Any]) -> RawAnnotations:
    """Read a document that was parsed with `compact`."""
    categories = as_records(document.get("categories") or [], path, "categories")
    names, name_of = _names(path, categories)
    records, record_of = _image_records(path, as_records(document["images"], path, "images"), names, name_of)
    rows = document.pop("annotations", None)
    boxes = _boxes(path, [] if rows is None else rows, record_of, name_of)
    raw = RawAnnotations("coco", path, records, names, boxes, has_labels=rows is not None)
    counts = np.bincount(boxes.label, minlength=len(names))
    # Roboflow may give its empty parent category the name of a real one, whose id must win.
    for category in sorted(categories, key=lambda c: counts[name_of[c["id"]]] == 0):
        name = names[name_of[category["id"]]]
        raw.category_ids.setdefault(name, category["id"])
        if isinstance(category.get("frequency"), str):
            raw.frequencies[name] = category["frequency"]
    if raw.category_ids.pop(statements.TAG_LABEL, None) is not None:
        raw.boxes = boxes[boxes.label != names.index(statements.TAG_LABEL)]
        raw.mark_statements_lost()
    if _look_like_corners(boxes, records):
        message = "its boxes look like [x0, y0, x1, y1], but are read as COCO's [x, y, width, height]."
        raw.problems.append(Problem("suspect", str(path), message))
    return raw


def _id(item: dict[str, Any], path: Path, what: str) -> int | str:
    value = item.get("id")
    if isinstance(value, float) and value.is_integer():
        value = item["id"] = int(value)
    if not isinstance(value, int | str):
        raise RareboxError(f"{path}: the {what} {brief(item)} needs an `id` that is a whole number or text.")
    return value


def _names(path: Path, categories: list[dict[str, Any]]) -> tuple[list[str], dict[Any, int]]:
    names: list[str] = []
    index_of: dict[Any, int] = {}
    for category in categories:
        key = _id(category, path, "category")
        name = as_name(category.get("name"), f"{path}: category {brief(key)}")
        index = index_of.setdefault(key, len(names))
        if index == len(names):
            names.append(name)
        elif names[index] != name:
            raise RareboxError(f"{path}: category id {brief(key)} is both {names[index]!r} and {name!r}. Renumber one.")
    return names, index_of


def _image_records(
    path: Path, images: list[dict[str, Any]], names: list[str], name_of: dict[Any, int]
) -> tuple[list[ImageRecord], dict[Any, int]]:
    def named(image: dict[str, Any], key: str) -> frozenset[str]:
        ids = image.get(key) or []
        if not isinstance(ids, list):
            raise RareboxError(f"{path}: `{key}` of image {brief(image['id'])} should be a list of category ids.")
        return frozenset(names[index] for index in _indexes(path, ids, name_of, f"`{key}`", "categories"))

    records: list[ImageRecord] = []
    index_of: dict[Any, int] = {}
    for image in images:
        key = _id(image, path, "image")
        record = ImageRecord(path, _references(image), as_size(image.get("width"), image.get("height"), path), key)
        if statements.KEY in image:
            record.statements = statements.parse(image[statements.KEY], f"{path}: image {brief(key)}")
        if "neg_category_ids" in image or "not_exhaustive_category_ids" in image:
            record.absent = named(image, "neg_category_ids")
            record.not_exhaustive = named(image, "not_exhaustive_category_ids")
        index = index_of.setdefault(key, len(records))
        if index == len(records):
            records.append(record)
        elif records[index].references != record.references:  # few-shot files repeat an image for each of its boxes
            both = f"{records[index].references[0]} and {record.references[0]}"
            raise RareboxError(f"{path}: image id {brief(key)} is both {both}. Give each image its own id.")
    return records, index_of


def _references(image: dict[str, Any]) -> tuple[str, ...]:
    name, url = image.get("file_name") or image.get("filename"), image.get("coco_url")
    references = (name.replace("\\", "/"),) if isinstance(name, str) and name else ()
    if isinstance(url, str) and url:  # all that LVIS v1 gives
        return *references, "/".join(url.split("/")[-2:])
    return references or (str(image["id"]),)


def _indexes(path: Path, ids: list[Any], index_of: dict[Any, int], holder: str, among: str) -> NDArray[np.intp]:
    try:
        return np.fromiter(map(index_of.__getitem__, ids), np.intp, len(ids))
    except (KeyError, TypeError):
        by_text = {str(key): index for key, index in index_of.items()}  # "7" and 7 are one id
    for key in ids:
        if not isinstance(key, int | str) or str(key) not in by_text:
            raise RareboxError(f"{path}: {holder} names the id {brief(key)}, which is not among its `{among}`.")
    return np.array([index_of.get(key, by_text[str(key)]) for key in ids], np.intp)


def _boxes(path: Path, rows: Any, record_of: dict[Any, int], name_of: dict[Any, int]) -> BoxColumns:
    def column(index: int) -> list[Any]:
        return list(map(itemgetter(index), rows))

    if not isinstance(rows, list) or set(map(type, rows)) - {tuple}:
        odd = next(row for row in rows if not isinstance(row, tuple)) if isinstance(rows, list) else rows
        raise RareboxError(f"{path}: each annotation needs `image_id`, `category_id` and `bbox`: see {brief(odd)}.")
    image_index = _indexes(path, column(IMAGE), record_of, "an annotation", "images")
    label = _indexes(path, column(CATEGORY), name_of, "an annotation", "categories")
    xyxy = _bboxes(path, rows, column(BBOX))
    with np.errstate(over="ignore"):
        area = xyxy[:, 2] * xyxy[:, 3]
        xyxy[:, 2:] += xyxy[:, :2]
    with suppress(TypeError, ValueError, OverflowError):
        declared = np.fromiter(column(AREA), np.float64, len(rows))
        area = np.where(np.isnan(declared), area, declared)
    degrees = column(DEGREES)
    angle = np.radians([as_number(value or 0, path, "a `rotation`") for value in degrees]) if any(degrees) else None
    return BoxColumns(image_index, label, xyxy, _flags(column(CROWD)), _flags(column(DIFFICULT)), area, angle)


def _bboxes(path: Path, rows: list[Row], bboxes: list[Any]) -> NDArray[np.float64]:
    with suppress(TypeError, ValueError, OverflowError):  # the loop below finds the culprit
        if set(map(type, bboxes)) <= {list} and set(map(len, bboxes)) <= {4}:
            values = np.fromiter(chain.from_iterable(bboxes), np.float64, 4 * len(bboxes))
            if np.isfinite(values).all():
                return values.reshape(-1, 4)
    for row in rows:
        where = f"{path}: an annotation of image {brief(row[IMAGE])}"
        if not isinstance(row[BBOX], list) or len(row[BBOX]) != 4:
            raise RareboxError(f"{where} has the `bbox` {brief(row[BBOX])}, where [x, y, width, height] is expected.")
        for value in row[BBOX]:
            as_number(value, where, "a value of `bbox`")
    raise RareboxError(f"{path}: a `bbox` is not four numbers.")


def _flags(values: list[Any]) -> NDArray[np.bool_]:
    flags = np.fromiter(map(bool, values), np.bool_, len(values))
    for index in np.flatnonzero(flags):  # the text "0" is true to Python
        flags[index] = as_flag(values[index])
    return flags


def _look_like_corners(boxes: BoxColumns, records: list[ImageRecord]) -> bool:
    starts, sides = boxes.xyxy[:, :2], boxes.xyxy[:, 2:] - boxes.xyxy[:, :2]
    if len(boxes) < 5 or not (sides > starts).all():
        return False
    sizes = np.array([record.size_wh or (np.inf, np.inf) for record in records])[boxes.image_index]
    return bool((sides <= sizes + 1).all() and (boxes.xyxy[:, 2:] > sizes + 1).any(axis=1).mean() > 0.25)


def write(
    path: Path, samples: Iterable[Sample], category_ids: Mapping[str, int | str], *, own_ids: bool = False
) -> None:
    """Write samples under their `name`. Annotations go out as they come, and only the image records wait."""
    images: list[dict[str, Any]] = []

    def annotations() -> Iterator[dict[str, Any]]:
        for place, sample in enumerate(samples, 1):
            image_id = sample.id if own_ids else place
            width, height = map(int, sample.size_wh)
            image: dict[str, Any] = {"id": image_id, "file_name": sample.name, "width": width, "height": height}
            if sample.absent is not None:
                for key, names in (("neg", sample.absent), ("not_exhaustive", sample.not_exhaustive)):
                    image[f"{key}_category_ids"] = [category_ids[n] for n in sorted(names) if n in category_ids]
            # LVIS's own fields would change how evaluators score the file, so they are not used for other data.
            if (sample.absent is None or sample.rejected or sample.proposed) and (rows := statements.rows_of(sample)):
                image[statements.KEY] = rows
            images.append(image)
            for index, (x0, y0, x1, y1) in enumerate(sample.boxes.tolist()):
                area = (x1 - x0) * (y1 - y0) if sample.areas is None else float(sample.areas[index])
                yield {
                    "image_id": image_id,
                    "category_id": category_ids[sample.labels[index]],
                    "bbox": [round(value, 4) for value in (x0, y0, x1 - x0, y1 - y0)],
                    "area": round(area, 4),
                    "iscrowd": int(sample.crowd[index]),
                } | ({"difficult": 1} if sample.difficult[index] else {})

    with path.open("w", encoding="utf-8") as stream:
        stream.write('{"info": {}, "annotations": [')
        # Ids start at 1 because COCO evaluators read a match with id 0 as a miss.
        for number, annotation in enumerate(annotations(), 1):
            stream.write(("\n" if number == 1 else ",\n") + json.dumps({"id": number} | annotation))
        categories = [{"id": key, "name": name} for name, key in category_ids.items()]
        stream.write(f'],\n"images": {json.dumps(images)},\n"categories": {json.dumps(categories)}}}\n')
