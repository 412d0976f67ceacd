"""Which detections hit, and the precision that follows. G: true boxes. D: detections. R: recall levels."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rarebox.evaluation.per_class import ClassEvalInputs, Metric, box_areas

TP, FP, IGNORED = 1, 0, -1
MATCH_IOU = 0.5  # for F1, precision and recall


def box_iou(
    found: NDArray[np.float64], truth: NDArray[np.float64], crowd: NDArray[np.bool_] | bool = False
) -> NDArray[np.float64]:
    """Return (D, G) IoUs. Against a crowd it is the share of the detection that lies inside."""
    sides = np.minimum(found[:, None, 2:], truth[:, 2:]) - np.maximum(found[:, None, :2], truth[:, :2])
    shared, own = sides.clip(min=0).prod(axis=2), box_areas(found)[:, None]
    return shared / np.where(crowd, own, own + box_areas(truth) - shared).clip(min=np.finfo(float).tiny)


def _voc_outcomes(ious: NDArray[np.float64], ignored: NDArray[np.bool_], threshold: float) -> NDArray[np.int64]:
    """A detection has one chance, the truth of highest IoU, and only the first to claim that one hits."""
    nearest, outcomes = ious.argmax(axis=1), np.full(len(ious), FP)
    claims = np.flatnonzero(ious.max(axis=1) > threshold)
    outcomes[claims[np.unique(nearest[claims], return_index=True)[1]]] = TP
    outcomes[claims[ignored[nearest[claims]]]] = IGNORED
    return outcomes


def greedy_match(ious: NDArray[np.float64], threshold: float) -> NDArray[np.int64]:
    """Return (D,) the truth that each detection takes, or -1: the nearest that no earlier detection took."""
    taken, free = np.full(len(ious), -1), np.where(ious >= threshold, ious, 0)
    for row in np.flatnonzero(free.any(axis=1)):
        if free[row].any():
            taken[row] = free[row].argmax()
            free[:, taken[row]] = 0
    return taken


def _coco_outcomes(ious: NDArray[np.float64], crowd: NDArray[np.bool_], threshold: float) -> NDArray[np.int64]:
    in_crowd = (ious[:, crowd] >= threshold).any(axis=1)
    return np.select([greedy_match(ious[:, ~crowd], threshold) >= 0, in_crowd], [TP, IGNORED], FP)


def ranked_outcomes(
    boxes: ClassEvalInputs, thresholds: NDArray[np.float64], metric: Metric
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return, by falling score, each detection's (thresholds, D) outcomes and its (D,) image."""
    rule = _voc_outcomes if metric == "voc07" else _coco_outcomes
    outcomes = np.full((len(thresholds), len(boxes.scores)), FP)
    for image in np.intersect1d(boxes.truth_images, boxes.found_images):
        true = slice(*np.searchsorted(boxes.truth_images, [image, image + 1]))
        found = slice(*np.searchsorted(boxes.found_images, [image, image + 1]))
        ignored = boxes.ignored[true]
        ious = box_iou(boxes.found[found], boxes.truth[true], ignored & (metric != "voc07"))
        outcomes[:, found] = [rule(ious, ignored, threshold) for threshold in thresholds]
    outcomes[(outcomes == FP) & boxes.excused] = IGNORED
    order = np.argsort(-boxes.scores, kind="stable")
    return outcomes[:, order], boxes.found_images[order]


def f1_curve(
    classes: Collection[ClassEvalInputs], metric: Metric = "coco"
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the distinct scores, falling, and the classes' pooled F1 at IoU 0.5 with each score as the threshold."""
    scores = np.concatenate([[], *(np.sort(one.scores)[::-1] for one in classes)])
    flags = np.concatenate([[], *(ranked_outcomes(one, np.array([MATCH_IOU]), metric)[0][0] for one in classes)])
    negated, step = np.unique(-scores, return_inverse=True)
    tp, fp = (np.bincount(step, flags == kind).cumsum() for kind in (TP, FP))
    return -negated, 2 * tp / np.maximum(tp + fp + sum(one.count for one in classes), 1)


def recall_levels(metric: Metric) -> NDArray[np.float64]:
    # Division, because 3 * 0.1 exceeds 3 / 10 and would deny a recall that was reached.
    return np.arange(11) / 10 if metric == "voc07" else np.linspace(0, 1, 101)


def precision_at_recalls(
    hits: NDArray[Any], false_alarms: NDArray[Any], counts: NDArray[Any] | int, levels: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return (curves, R) the best precision from each recall on.

    `hits` and `false_alarms` are (curves, D) running totals, and `counts` the boxes there are to find.
    """
    precision = np.pad(hits / np.maximum(hits + false_alarms, np.finfo(float).tiny), ((0, 0), (0, 1)))
    best_from_here = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    reached = np.array([recall.searchsorted(levels) for recall in hits / np.reshape(counts, (-1, 1))])
    return np.take_along_axis(best_from_here, reached, axis=1)
