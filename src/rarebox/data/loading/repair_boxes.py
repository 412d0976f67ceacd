"""The repairs to boxes that have one sensible reading. N: boxes of one reading."""

import numpy as np
from numpy.typing import NDArray

from rarebox.data.dataset import Problem
from rarebox.data.formats.raw import BoxColumns, RawAnnotations
from rarebox.data.formats.shapes import turned_box

# In pixels. An overhang below this is the rounding of a file's decimals, and is clipped without a report.
ROUNDING = 0.05


def repair_boxes(reading: RawAnnotations) -> None:
    """Reorder, clip and drop the boxes of entries whose size is known, and report each."""
    sizes = np.array([entry.size_wh or (0, 0) for entry in reading.entries], dtype=np.float64).reshape(-1, 2)
    boxes = reading.boxes if sizes.all() else reading.boxes[sizes[reading.boxes.owner, 0] > 0]
    if boxes.angle is not None:
        for row in np.flatnonzero(boxes.angle):
            boxes.xyxy[row] = turned_box(boxes.xyxy[row].tolist(), boxes.angle[row])
    written, limits = boxes.xyxy, np.tile(sizes, 2)[boxes.owner]

    def report(kind: str, which: NDArray[np.bool_], outcome: str, lost: bool = False) -> None:
        for owner, label, xyxy in zip(*(c[which].tolist() for c in (boxes.owner, boxes.label, written)), strict=True):
            name, corners = reading.names[label], "({:g}, {:g}, {:g}, {:g})".format(*xyxy)
            reading.report(kind, reading.entries[owner], f"the {name!r} box {corners} {outcome}.", [name] * lost)

    if len(boxes) and 0 < written.max() <= 1.01 and limits.min() > 8 and (written % 1).any():
        message = "every box lies within one pixel, so they seem to be fractions of the image. Write them in pixels."
        reading.problems.append(Problem("suspect", str(reading.file), message, fatal=True))
    ordered = np.hstack([np.minimum(written[:, :2], written[:, 2:]), np.maximum(written[:, :2], written[:, 2:])])
    clipped = np.clip(ordered, 0, limits)
    flat, empty = _has_no_area(ordered), _has_no_area(clipped)
    report("reordered", (ordered != written).any(axis=1) & ~empty, "has its corners reversed, and is reordered")
    report("clipped", (abs(clipped - ordered) > ROUNDING).any(axis=1) & ~empty, "is over the edge, and is clipped")
    report("zero-area", flat, "has no area, and is left out", lost=True)
    report("outside", empty & ~flat, "is outside the image, and is left out", lost=True)
    repaired = BoxColumns(boxes.owner, boxes.label, clipped, boxes.crowd, boxes.difficult, boxes.area)
    repeated = _repeats(repaired) & ~empty
    report("duplicate", repeated, "is there twice, and is kept once", lost=True)
    reading.boxes = repaired[~(empty | repeated)] if empty.any() or repeated.any() else repaired


def _has_no_area(xyxy: NDArray[np.float64]) -> NDArray[np.bool_]:
    return ~((xyxy[:, 2] > xyxy[:, 0]) & (xyxy[:, 3] > xyxy[:, 1]))


def _repeats(boxes: BoxColumns) -> NDArray[np.bool_]:
    """Return (N,) whether an earlier box is exactly the same."""
    columns = [boxes.owner, boxes.label, *boxes.xyxy.T, boxes.crowd, boxes.difficult]
    # Equal rows have equal sums, so one sort finds the few rows that are worth comparing.
    sums = np.sum([column * np.pi ** (3 - power / 2) for power, column in enumerate(columns[:6])], axis=0)
    ranked = np.sort(sums)
    suspects = np.flatnonzero(np.isin(sums, ranked[1:][ranked[1:] == ranked[:-1]]))
    _, first = np.unique(np.column_stack([column[suspects] for column in columns]), axis=0, return_index=True)
    repeated = np.zeros(len(boxes), dtype=np.bool_)
    repeated[np.delete(suspects, first)] = True
    return repeated
