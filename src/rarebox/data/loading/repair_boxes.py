"""Reorders, clips and drops faulty boxes. N: number of boxes."""

import numpy as np
from numpy.typing import NDArray

from rarebox.data.dataset import Problem
from rarebox.data.formats.raw import BoxColumns, RawAnnotations
from rarebox.data.formats.shapes import rotated_box

# In pixels. An overhang below this is the rounding of a file's decimals, and is clipped without a report.
CLIP_TOLERANCE = 0.05
MIN_REVERSED_BOXES = 3  # fewer are slips of the hand


def repair_boxes(raw: RawAnnotations) -> None:
    """Reorder, clip and drop the boxes of records whose size is known, and report each."""
    sizes = np.array([record.size_wh or (0, 0) for record in raw.records], dtype=np.float64).reshape(-1, 2)
    boxes = raw.boxes if sizes.all() else raw.boxes[sizes[raw.boxes.image_index, 0] > 0]
    if boxes.angle is not None:
        for row in np.flatnonzero(boxes.angle):
            boxes.xyxy[row] = rotated_box(boxes.xyxy[row].tolist(), boxes.angle[row])
    written, limits = boxes.xyxy, np.tile(sizes, 2)[boxes.image_index]

    def report(kind: str, which: NDArray[np.bool_], outcome: str, lost: bool = False) -> None:
        for row in np.flatnonzero(which):
            name, corners = raw.names[boxes.label[row]], "({:g}, {:g}, {:g}, {:g})".format(*written[row])
            record = raw.records[boxes.image_index[row]]
            raw.report(kind, record, f"the {name!r} box {corners} {outcome}.", [name] * lost)

    if len(boxes) and 0 < written.max() <= 1.01 and limits.min() > 8 and (written % 1).any():
        message = "every box lies within one pixel, so they seem to be fractions of the image. Write them in pixels."
        raw.problems.append(Problem("suspect", str(raw.file), message, fatal=True))
    if raw.format not in ("coco", "yolo") and _look_like_sizes(written, limits):
        message = "most of its boxes end before they begin, so xmax and ymax are probably widths and heights."
        raw.problems.append(Problem("suspect", str(raw.file), f"{message} Write the corners.", fatal=True))
    ordered = np.hstack([np.minimum(written[:, :2], written[:, 2:]), np.maximum(written[:, :2], written[:, 2:])])
    clipped = np.clip(ordered, 0, limits)
    flat, empty = _has_no_area(ordered), _has_no_area(clipped)
    report("reordered", (ordered != written).any(axis=1) & ~empty, "has its corners reversed, and is reordered")
    overhangs = (abs(clipped - ordered) > CLIP_TOLERANCE).any(axis=1)
    report("clipped", overhangs & ~empty, "is over the edge, and is clipped")
    report("zero-area", flat, "has no area, and is left out", lost=True)
    report("outside", empty & ~flat, "is outside the image, and is left out", lost=True)
    repaired = BoxColumns(boxes.image_index, boxes.label, clipped, boxes.crowd, boxes.difficult, boxes.area)
    repeated = _duplicates(repaired) & ~empty
    report("duplicate", repeated, "is there twice, and is kept once", lost=True)
    raw.boxes = repaired[~(empty | repeated)] if empty.any() or repeated.any() else repaired


def _look_like_sizes(xyxy: NDArray[np.float64], limits: NDArray[np.float64]) -> bool:
    """Return whether nearly all boxes are reversed, or many are and all fit their images as x, y, width, height."""
    count = (xyxy[:, 2:] < xyxy[:, :2]).any(axis=1).sum()
    all_fit = (xyxy[:, :2] + xyxy[:, 2:] <= limits[:, 2:] + 1).all()
    return bool(count >= MIN_REVERSED_BOXES and count >= len(xyxy) * (0.25 if all_fit else 0.8))


def _has_no_area(xyxy: NDArray[np.float64]) -> NDArray[np.bool_]:
    return ~((xyxy[:, 2] > xyxy[:, 0]) & (xyxy[:, 3] > xyxy[:, 1]))


def _duplicates(boxes: BoxColumns) -> NDArray[np.bool_]:
    """Return (N,) whether an earlier box is exactly the same."""
    columns = [boxes.image_index, boxes.label, *boxes.xyxy.T, boxes.crowd, boxes.difficult]
    # Equal rows have equal sums, so one sort finds the few rows that are worth comparing.
    sums = np.sum([column * np.pi ** (3 - power / 2) for power, column in enumerate(columns[:6])], axis=0)
    ranked = np.sort(sums)
    suspects = np.flatnonzero(np.isin(sums, ranked[1:][ranked[1:] == ranked[:-1]]))
    _, first = np.unique(np.column_stack([column[suspects] for column in columns]), axis=0, return_index=True)
    repeated = np.zeros(len(boxes), dtype=np.bool_)
    repeated[np.delete(suspects, first)] = True
    return repeated
