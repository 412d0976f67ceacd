"""True and false positives, and the curves that follow. G: ground-truth boxes. D: detections. R: recall levels."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rarebox.config.choices import Metric
from rarebox.evaluation.per_class import ClassEvalInputs, box_areas

TP, FP, IGNORED = 1, 0, -1
MATCH_IOU = 0.5  # for F1, precision and recall


def box_iou(
    dt: NDArray[np.float64], gt: NDArray[np.float64], crowd: NDArray[np.bool_] | bool = False
) -> NDArray[np.float64]:
    """Return (D, G) IoUs. Against a crowd it is the fraction of the detection that lies inside."""
    sides = np.minimum(dt[:, None, 2:], gt[:, 2:]) - np.maximum(dt[:, None, :2], gt[:, :2])
    shared, own = sides.clip(min=0).prod(axis=2), box_areas(dt)[:, None]
    return shared / np.where(crowd, own, own + box_areas(gt) - shared).clip(min=np.finfo(float).tiny)


def _voc_flags(ious: NDArray[np.float64], gt_ignore: NDArray[np.bool_], threshold: float) -> NDArray[np.int64]:
    """PASCAL's rule: a detection may claim only the box of highest IoU, and only the first claim is a TP."""
    nearest, flags = ious.argmax(axis=1), np.full(len(ious), FP)
    claims = np.flatnonzero(ious.max(axis=1) > threshold)
    flags[claims[np.unique(nearest[claims], return_index=True)[1]]] = TP
    flags[claims[gt_ignore[nearest[claims]]]] = IGNORED
    return flags


def greedy_match(ious: NDArray[np.float64], threshold: float) -> NDArray[np.int64]:
    """Return (D,) the index of the best free box that each detection takes in turn, or -1. This is COCO's rule."""
    taken, free = np.full(len(ious), -1), np.where(ious >= threshold, ious, 0)
    for row in np.flatnonzero(free.any(axis=1)):
        if free[row].any():
            taken[row] = free[row].argmax()
            free[:, taken[row]] = 0
    return taken


def _coco_flags(ious: NDArray[np.float64], crowd: NDArray[np.bool_], threshold: float) -> NDArray[np.int64]:
    in_crowd = (ious[:, crowd] >= threshold).any(axis=1)
    return np.select([greedy_match(ious[:, ~crowd], threshold) >= 0, in_crowd], [TP, IGNORED], FP)


def ranked_flags(
    boxes: ClassEvalInputs, thresholds: NDArray[np.float64], metric: Metric
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return, by falling score, each detection's (thresholds, D) flags (TP, FP or IGNORED) and its (D,) image."""
    rule = _voc_flags if metric == "voc07" else _coco_flags
    flags = np.full((len(thresholds), len(boxes.scores)), FP)
    for image in np.intersect1d(boxes.gt_images, boxes.dt_images):
        gt = slice(*np.searchsorted(boxes.gt_images, [image, image + 1]))
        dt = slice(*np.searchsorted(boxes.dt_images, [image, image + 1]))
        gt_ignore = boxes.gt_ignore[gt]
        ious = box_iou(boxes.dt[dt], boxes.gt[gt], gt_ignore & (metric != "voc07"))
        flags[:, dt] = [rule(ious, gt_ignore, threshold) for threshold in thresholds]
    flags[(flags == FP) & boxes.dt_ignore] = IGNORED
    order = np.argsort(-boxes.scores, kind="stable")
    return flags[:, order], boxes.dt_images[order]


def f1_curve(
    classes: Collection[ClassEvalInputs], metric: Metric = "coco"
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the distinct scores, falling, and the classes' pooled F1 at IoU 0.5 with each score as the threshold."""
    scores = np.concatenate([[], *(np.sort(one.scores)[::-1] for one in classes)])
    flags = np.concatenate([[], *(ranked_flags(one, np.array([MATCH_IOU]), metric)[0][0] for one in classes)])
    negated, step = np.unique(-scores, return_inverse=True)
    tp, fp = (np.bincount(step, flags == kind).cumsum() for kind in (TP, FP))
    return -negated, 2 * tp / np.maximum(tp + fp + sum(one.count for one in classes), 1)


def recall_levels(metric: Metric) -> NDArray[np.float64]:
    """Return the recalls at which a metric samples precision: 11 for VOC07, and 101 otherwise."""
    # Division, because 3 * 0.1 exceeds 3 / 10 and would deny a recall that was reached.
    return np.arange(11) / 10 if metric == "voc07" else np.linspace(0, 1, 101)


def precision_at_recalls(
    tp: NDArray[Any], fp: NDArray[Any], counts: NDArray[Any] | int, levels: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return (curves, R) interpolated precision: the highest at each recall level or beyond.

    `tp` and `fp` are (curves, D) cumulative sums, and `counts` the number of ground-truth boxes.
    """
    precision = np.pad(tp / np.maximum(tp + fp, np.finfo(float).tiny), ((0, 0), (0, 1)))
    best_from_here = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    reached = np.array([recall.searchsorted(levels) for recall in tp / np.reshape(counts, (-1, 1))])
    return np.take_along_axis(best_from_here, reached, axis=1)
