"""What became of each true box and each detection, at the scores from which a class is reported."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rarebox.data.dataset import Dataset, Sample
from rarebox.detections import Detection, Detections
from rarebox.evaluation.matching import MATCH_IOU, box_iou, f1_curve, greedy_match
from rarebox.evaluation.per_class import ClassEvalInputs, Metric, counted, ignored_truth


@dataclass(frozen=True, slots=True)
class Match:
    """A true box and the detection on it. A miss has no detection, and a false alarm no truth."""

    sample: Sample
    truth: int | None  # the row in the sample
    detection: Detection | None

    @property
    def labels(self) -> tuple[str | None, str | None]:
        """The true class and the one found."""
        return (
            None if self.truth is None else self.sample.labels[self.truth],
            None if self.detection is None else self.detection.label,
        )


def _match_image(sample: Sample, found: Detections, metric: Metric) -> Iterator[Match]:
    ignored = ignored_truth(sample, metric)
    ious = box_iou(found.boxes, sample.boxes, sample.crowd)
    same_class = np.array(found.labels, dtype=object)[:, None] == np.array(sample.labels, dtype=object)
    taken = greedy_match(ious * (same_class & ~ignored), MATCH_IOU)
    excused = ((ious >= MATCH_IOU) & same_class & ignored).any(axis=1)
    excused |= np.array([metric == "lvis" and label in sample.not_exhaustive for label in found.labels], dtype=bool)
    # Only what is left over counts as a confusion, so that a wrong box cannot rob a right one of its truth.
    left = ~ignored & ~np.isin(np.arange(len(ignored)), taken)
    taken = np.maximum(taken, greedy_match(ious * np.outer((taken < 0) & ~excused, left), MATCH_IOU))
    for detection, row, is_excused in zip(found, taken.tolist(), excused, strict=True):
        if row >= 0 or not is_excused:
            yield Match(sample, row if row >= 0 else None, detection)
    yield from (Match(sample, row, None) for row in np.setdiff1d(np.flatnonzero(left), taken).tolist())


def match_all(
    dataset: Dataset, detections: Sequence[Detections], metric: Metric, min_score: float | Mapping[str, float]
) -> list[Match]:
    return [
        match
        for sample, found in zip(dataset.samples, detections, strict=True)
        for match in _match_image(sample, counted(sample, found, metric).filter(min_score=min_score), metric)
    ]


def best_f1_score(classes: Collection[ClassEvalInputs], metric: Metric) -> float:
    """Return the single threshold that gives the classes their best pooled F1, or 0 if there is no detection."""
    scores, f1 = f1_curve(classes, metric)
    return float(scores[f1.argmax()]) if len(scores) else 0.0


def _varied(matches: list[Match], side: int) -> list[Match]:
    """Reorder a ranking so that the classes take turns. Otherwise the commonest class would fill a gallery."""
    seen: Counter[str | None] = Counter()
    turns = []
    for match in matches:
        seen[match.labels[side]] += 1
        turns.append(seen[match.labels[side]])
    return [matches[row] for row in np.argsort(turns, kind="stable")]


def worst_misses(matches: Iterable[Match]) -> list[Match]:
    """Rank the true boxes that were not found under their own name: the larger in its image, the worse."""

    def share_of_image(match: Match) -> float:
        x0, y0, x1, y1 = match.sample.boxes[match.truth].ravel()
        return float((x1 - x0) * (y1 - y0) / np.prod(match.sample.size_wh))

    missed = [match for match in matches if match.truth is not None and len(set(match.labels)) > 1]
    return _varied(sorted(missed, key=share_of_image, reverse=True), side=0)


def worst_false_alarms(matches: Iterable[Match]) -> list[Match]:
    """Rank the detections that found nothing of their class: the surer, the worse."""
    scored = [(m.detection.score, m) for m in matches if m.detection is not None and len(set(m.labels)) > 1]
    return _varied([match for _, match in sorted(scored, key=lambda pair: -pair[0])], side=1)
