"""What a label file states about an image beyond its boxes: which classes are complete, and what Rarebox proposed.

Every format stores the same rows, one for each class, with the fields `class`, `complete` and `proposed`.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rarebox.data.dataset import Sample
from rarebox.errors import RareboxError
from rarebox.files.parsing import as_flag, as_name, as_number, as_records, brief, decimal

KEY = "rarebox"  # of the rows in JSON, and the name of their elements in VOC
TAG_LABEL = "rarebox-status"  # of the rows in CVAT, where they are image tags
EVERY_CLASS = ""
MAX_BOXES_IN_TEXT = 80  # CVAT cuts an attribute's value at 4,096 characters


@dataclass(slots=True)
class Statement:
    """Whether one class, or `EVERY_CLASS`, is fully marked in an image, and the boxes that were proposed for it."""

    name: str
    complete: bool
    proposed: NDArray[np.float64]  # (P, 4) xyxy, in the units of the file's boxes


def parse(rows: object, where: object) -> tuple[Statement, ...]:
    """Read a list of rows. A row's `proposed` is a list of boxes or the text `x0,y0,x1,y1;...`."""
    return tuple(_parse_row(row, where) for row in as_records(rows, where, KEY)) if rows else ()


def _parse_row(row: Mapping[str, Any], where: object) -> Statement:
    name, boxes = row.get("class"), row.get("proposed") or []
    if isinstance(boxes, str):
        boxes = [box.split(",") for box in boxes.split(";") if box.strip()]
    if not isinstance(boxes, list) or any(not isinstance(box, list) or len(box) != 4 for box in boxes):
        raise RareboxError(f"{where}: `proposed` is {brief(boxes)}, where boxes of four numbers are expected.")
    xyxy = np.array([as_number(value, where, "a value of `proposed`") for box in boxes for value in box])
    name = EVERY_CLASS if name is None or not str(name).strip() else as_name(name, where)
    return Statement(name, as_flag(row.get("complete")), xyxy.reshape(-1, 4))


def rows_of(sample: Sample, unit_wh: tuple[int, int] = (1, 1)) -> list[dict[str, Any]]:
    """Return a sample's rows for JSON, with coordinates divided by `unit_wh`. A sample that states nothing has none."""
    boxes: dict[str, list[list[float]]] = {name: [] for name in sorted(sample.complete | sample.not_exhaustive)}
    # A rejected box is a proposal that no box matches, so it needs no field of its own.
    for name, xyxy in (*sample.proposed, *sample.rejected):
        boxes.setdefault(name, []).append(np.divide(xyxy, unit_wh * 2).round(8).tolist())
    return [{"class": name, "complete": name in sample.complete, "proposed": own} for name, own in boxes.items()]


def as_text(rows: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, str]]:
    """Yield rows whose values are text, for XML. A class with many proposed boxes takes several rows."""
    for row in rows:
        boxes = [",".join(map(decimal, box)) for box in row["proposed"]]
        for start in range(0, len(boxes) or 1, MAX_BOXES_IN_TEXT):
            proposed = ";".join(boxes[start : start + MAX_BOXES_IN_TEXT])
            yield {"class": row["class"], "complete": str(row["complete"]).lower(), "proposed": proposed}
