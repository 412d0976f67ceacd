"""Error analysis at the reporting thresholds: confusions, misses and false positives."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rarebox.config.choices import Metric
from rarebox.data.dataset import Dataset, Sample
from rarebox.detections import Detection, Detections
from rarebox.evaluation.matching import MATCH_IOU, box_iou, f1_curve, greedy_match
from rarebox.evaluation.per_class import ClassEvalInputs, evaluated_detections, gt_ignore_mask


@dataclass(frozen=True, slots=True)
class Match:
    """A ground-truth box and the detection on it. A miss has no detection, and a false positive no `gt_row`."""

    sample: Sample
    gt_row: int | None  # the row in the sample
    detection: Detection | None

    @property
    def labels(self) -> tuple[str | None, str | None]:
        """The ground-truth class and the detected class."""
        return (
            None if self.gt_row is None else self.sample.labels[self.gt_row],
            None if self.detection is None else self.detection.label,
        )


def _match_image(sample: Sample, dt: Detections, metric: Metric) -> Iterator[Match]:
    gt_ignore = gt_ignore_mask(sample, metric)
    ious = box_iou(dt.boxes, sample.boxes, sample.crowd)
    same_class = np.array(dt.labels, dtype=object)[:, None] == np.array(sample.labels, dtype=object)
    taken = greedy_match(ious * (same_class & ~gt_ignore), MATCH_IOU)
    dt_ignore = ((ious >= MATCH_IOU) & same_class & gt_ignore).any(axis=1)
    dt_ignore |= np.array([metric == "lvis" and label in sample.not_exhaustive for label in dt.labels], dtype=bool)
    # Only what is left over counts as a confusion, so that a wrong box cannot rob a right one of its match.
    unmatched = ~gt_ignore & ~np.isin(np.arange(len(gt_ignore)), taken)
    taken = np.maximum(taken, greedy_match(ious * np.outer((taken < 0) & ~dt_ignore, unmatched), MATCH_IOU))
    for detection, row, is_ignored in zip(dt, taken.tolist(), dt_ignore, strict=True):
        if row >= 0 or not is_ignored:
            yield Match(sample, row if row >= 0 else None, detection)
    yield from (Match(sample, row, None) for row in np.setdiff1d(np.flatnonzero(unmatched), taken).tolist())


def match_all(
    dataset: Dataset, detections: Sequence[Detections], metric: Metric, min_score: float | Mapping[str, float]
) -> list[Match]:
    """Match the detections that reach `min_score` with the ground truth at IoU 0.5, within a class first."""
    return [
        match
        for sample, dt in zip(dataset.samples, detections, strict=True)
        for match in _match_image(sample, evaluated_detections(sample, dt, metric).filter(min_score=min_score), metric)
    ]


def best_f1_score(classes: Collection[ClassEvalInputs], metric: Metric) -> float:
    """Return the single threshold that gives the classes their best pooled F1, or 0 if there is no detection."""
    scores, f1 = f1_curve(classes, metric)
    return float(scores[f1.argmax()]) if len(scores) else 0.0


def _interleave_classes(matches: list[Match], side: int) -> list[Match]:
    """Reorder a ranking so that the classes take turns. Otherwise the commonest class would fill a gallery."""
    seen: Counter[str | None] = Counter()
    turns = []
    for match in matches:
        seen[match.labels[side]] += 1
        turns.append(seen[match.labels[side]])
    return [matches[row] for row in np.argsort(turns, kind="stable")]


def worst_misses(matches: Iterable[Match]) -> list[Match]:
    """Rank the ground-truth boxes that were missed or misclassified, the largest in its image first."""

    def relative_area(match: Match) -> float:
        x0, y0, x1, y1 = match.sample.boxes[match.gt_row].ravel()
        return float((x1 - x0) * (y1 - y0) / np.prod(match.sample.size_wh))

    missed = [match for match in matches if match.gt_row is not None and len(set(match.labels)) > 1]
    return _interleave_classes(sorted(missed, key=relative_area, reverse=True), side=0)


def worst_false_positives(matches: Iterable[Match]) -> list[Match]:
    """Rank the detections that match no box of their class, the highest score first."""
    scored = [(m.detection.score, m) for m in matches if m.detection is not None and len(set(m.labels)) > 1]
    return _interleave_classes([match for _, match in sorted(scored, key=lambda pair: -pair[0])], side=1)
