"""True and false positives, and the curves that follow. G: ground-truth boxes. D: detections. R: recall levels."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rarebox.config.choices import Metric
from rarebox.evaluation.per_class import EvalInputs, box_areas

TP, FP, IGNORED = 1, 0, -1
MATCH_IOU = 0.5  # for F1, precision and recall, and the lowest of any metric
PAIRS_AT_ONCE = 250_000


def _iou(dt: NDArray[np.float64], gt: NDArray[np.float64], crowd: NDArray[np.bool_] | bool) -> NDArray[np.float64]:
    sides = (np.minimum(dt[..., 2:], gt[..., 2:]) - np.maximum(dt[..., :2], gt[..., :2])).clip(min=0)
    shared, own = sides[..., 0] * sides[..., 1], box_areas(dt)
    return shared / np.where(crowd, own, own + box_areas(gt) - shared).clip(min=np.finfo(float).tiny)


def box_iou(
    dt: NDArray[np.float64], gt: NDArray[np.float64], crowd: NDArray[np.bool_] | bool = False
) -> NDArray[np.float64]:
    """Return (D, G) IoUs. Against a crowd it is the fraction of the detection that lies inside."""
    return _iou(dt[:, None], gt, crowd)


class Overlaps(NamedTuple):
    """Pairs of a detection and a ground-truth box in one image, by detection and then by falling IoU."""

    dt: NDArray[np.int64]
    gt: NDArray[np.int64]
    iou: NDArray[np.float64]

    def where(self, mask: NDArray[np.bool_]) -> "Overlaps":
        """Return some of the pairs."""
        return Overlaps(self.dt[mask], self.gt[mask], self.iou[mask])


def _in_order(dt: NDArray[np.int64], gt: NDArray[np.int64], iou: NDArray[np.float64]) -> Overlaps:
    order = np.lexsort((-iou, dt))
    return Overlaps(dt[order], gt[order], iou[order])


def find_overlaps(boxes: EvalInputs, metric: Metric) -> Overlaps:
    """Return the pairs of IoU 0.5 or more, over all images at once. No other pair can match."""
    first = np.searchsorted(boxes.gt_images, boxes.dt_images)
    counts = np.searchsorted(boxes.gt_images, boxes.dt_images, side="right") - first
    chunks = []
    for rows in np.split(np.arange(len(counts)), np.flatnonzero(np.diff(counts.cumsum() // PAIRS_AT_ONCE)) + 1):
        dt = np.repeat(rows, counts[rows])
        gt = np.arange(len(dt)) + np.repeat(first[rows] + counts[rows] - counts[rows].cumsum(), counts[rows])
        meet = (boxes.dt[dt, 0] < boxes.gt[gt, 2]) & (boxes.gt[gt, 0] < boxes.dt[dt, 2])  # a cheap first sieve
        dt, gt = dt[meet], gt[meet]
        iou = _iou(boxes.dt[dt], boxes.gt[gt], boxes.gt_crowd[gt] & (metric != "voc07"))
        chunks.append(Overlaps(dt, gt, iou).where(iou >= MATCH_IOU))
    return _in_order(*map(np.concatenate, zip(*chunks, strict=True)))


def match_overlaps(overlaps: Overlaps, detections: int) -> NDArray[np.int64]:
    """Return (D,) the index of the best free box that each detection takes in turn, or -1. This is COCO's rule."""
    owners: dict[int, int] = {}
    last = -1
    for dt, gt in zip(overlaps.dt.tolist(), overlaps.gt.tolist(), strict=True):
        if dt != last and gt not in owners:
            owners[gt] = last = dt
    taken = np.full(detections, -1)
    taken[list(owners.values())] = list(owners)
    return taken


def greedy_match(ious: NDArray[np.float64], threshold: float) -> NDArray[np.int64]:
    """As `match_overlaps`, for the (D, G) IoUs of one image."""
    dt, gt = np.nonzero(ious >= threshold)
    return match_overlaps(_in_order(dt, gt, ious[dt, gt]), len(ious))


def _match_flags(boxes: EvalInputs, overlaps: Overlaps, threshold: float, metric: Metric) -> NDArray[np.int8]:
    if metric == "voc07":  # a detection may claim only the box of highest IoU, which must exceed the threshold
        overlaps = overlaps.where((np.diff(overlaps.dt, prepend=-1) > 0) & (overlaps.iou > threshold))
    else:
        overlaps = overlaps.where(overlaps.iou >= threshold)
    flags, on_ignored = np.where(boxes.dt_ignore, IGNORED, FP).astype(np.int8), boxes.gt_ignore[overlaps.gt]
    flags[overlaps.dt[on_ignored]] = IGNORED
    flags[match_overlaps(overlaps.where(~on_ignored), len(flags)) >= 0] = TP
    return flags


class Ranking(NamedTuple):
    """One class's detections over all images, by falling score."""

    flags: NDArray[np.int8]  # (thresholds, D) TP, FP or IGNORED
    scores: NDArray[np.float64]  # (D,)
    images: NDArray[np.int64]  # (D,)
    gt_count: int  # the boxes that there are to find


def rank(boxes: EvalInputs, metric: Metric, thresholds: Collection[float] = (MATCH_IOU,)) -> Ranking:
    """Match one class's detections with its ground truth at each IoU threshold."""
    overlaps, order = find_overlaps(boxes, metric), np.argsort(-boxes.dt_scores, kind="stable")
    flags = np.array([_match_flags(boxes, overlaps, threshold, metric)[order] for threshold in thresholds])
    return Ranking(flags, boxes.dt_scores[order], boxes.dt_images[order], boxes.count)


def pooled_f1(rankings: Collection[Ranking]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the distinct scores, falling, and F1 over all the classes' boxes with each score as the threshold."""
    negated, step = np.unique(-np.concatenate([[], *(one.scores for one in rankings)]), return_inverse=True)
    flags = np.concatenate([[], *(one.flags[0] for one in rankings)])
    tp, fp = (np.bincount(step, flags == kind).cumsum() for kind in (TP, FP))
    return -negated, 2 * tp / np.maximum(tp + fp + sum(one.gt_count for one in rankings), 1)


def f1_curve(
    classes: Collection[EvalInputs], metric: Metric = "coco"
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Match the classes at IoU 0.5, and return their `pooled_f1`."""
    return pooled_f1([rank(one, metric) for one in classes])


def recall_levels(metric: Metric) -> NDArray[np.float64]:
    """Return the recalls at which a metric samples precision: 11 for VOC07, and 101 otherwise."""
    # Multiples of 0.1 in floating point, as in FsDet and detectron2. A recall of exactly 0.3, 0.6 or 0.7 falls short.
    return np.linspace(0, 1, 11 if metric == "voc07" else 101)


def interpolated_precision(tp: NDArray[Any], fp: NDArray[Any]) -> NDArray[np.float64]:
    """Return the highest precision from each rank on, given cumulative TP and FP counts along the last axis."""
    precision = tp / np.maximum(tp + fp, np.finfo(float).tiny)
    return np.maximum.accumulate(precision[..., ::-1], axis=-1)[..., ::-1]


def precision_at_recalls(ranking: Ranking, metric: Metric) -> NDArray[np.float64]:
    """Return (thresholds, R) interpolated precision at the metric's recall levels."""
    curves = []
    for flags in ranking.flags:
        at_tp = np.flatnonzero(flags == TP)  # precision peaks nowhere else
        tp = np.arange(1, len(at_tp) + 1)
        precision = np.append(interpolated_precision(tp, (flags == FP).cumsum()[at_tp]), 0)
        curves.append(precision[np.searchsorted(tp / ranking.gt_count, recall_levels(metric))])
    return np.array(curves)
