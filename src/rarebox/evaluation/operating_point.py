"""What a user of the thresholds gets: precision, recall, F1 and the error of counts. Boxes match from IoU 0.5.

Every detection counts here, whatever limit the AP metric sets.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from rarebox.evaluation.matching import FP, TP, Ranking, pooled_f1, rank
from rarebox.evaluation.per_class import EvalInputs, PairedDataset

CURVE_SCORES = np.arange(1, 20) / 20
KEYS = ("precision", "recall", "F1", "count_error", "threshold", "best_F1", "best_threshold")


class _Tally(NamedTuple):
    ranking: Ranking
    tp: int
    fp: int
    count_error: float | None


class _Curve(NamedTuple):
    best_f1: float
    best_threshold: float | None
    f1_by_score: list[float]


def _percent(part: float, whole: float = 1) -> float:
    return round(100 * float(part) / whole, 6)


class OperatingPoints:
    """Results by class and by group. Without `thresholds`, as for a detections file, every detection is reported."""

    def __init__(
        self, paired: PairedDataset, by_class: Mapping[str, EvalInputs], thresholds: Mapping[str, float] | None
    ) -> None:
        self.thresholds, self._tallies = dict(thresholds or {}), {}
        self._curves: dict[tuple[str, ...], _Curve] = {}
        for label, name in enumerate(paired.names):
            if name in by_class and (boxes := by_class[name]).count:
                ranking, images = rank(boxes, paired.metric), len(paired.samples)
                is_reported = ranking.scores >= self.thresholds.get(name, -np.inf)
                is_tp, is_fp = (is_reported & (ranking.flags[0] == kind) for kind in (TP, FP))
                found = np.bincount(ranking.images[is_tp | is_fp], minlength=images)
                true = np.bincount(boxes.gt_images[~boxes.gt_ignore], minlength=images)
                errors = np.abs(found - true)[paired.is_exhaustive[:, label]]
                count_error = float(errors.mean()) if len(errors) else None
                self._tallies[name] = _Tally(ranking, int(is_tp.sum()), int(is_fp.sum()), count_error)

    def _measured(self, classes: Iterable[str]) -> tuple[str, ...]:
        return tuple(name for name in classes if name in self._tallies)

    def _curve(self, names: tuple[str, ...]) -> _Curve:
        if names not in self._curves:
            scores, f1 = pooled_f1([self._tallies[name].ranking for name in names])
            sampled = np.append(0, f1)[np.searchsorted(-scores, -CURVE_SCORES, side="right")]
            best = float(scores[f1.argmax()]) if f1.any() else None
            self._curves[names] = _Curve(_percent(f1.max(initial=0)), best, [_percent(value) for value in sampled])
        return self._curves[names]

    def summary(self, classes: Iterable[str]) -> dict[str, float | None]:
        """Return the values of `KEYS`. Several classes pool their boxes, and their count errors are averaged."""
        if not (names := self._measured(classes)):
            return dict.fromkeys(KEYS)
        tallies, curve = [self._tallies[name] for name in names], self._curve(names)
        tp, fp = sum(one.tp for one in tallies), sum(one.fp for one in tallies)
        true = sum(one.ranking.gt_count for one in tallies)
        errors = [one.count_error for one in tallies if one.count_error is not None]
        thresholds = {self.thresholds.get(name) for name in names}
        return {
            "precision": _percent(tp, tp + fp) if tp + fp else None,
            "recall": _percent(tp, true),
            "F1": _percent(2 * tp, tp + fp + true),
            "count_error": round(float(np.mean(errors)), 6) if errors else None,
            "threshold": thresholds.pop() if len(thresholds) == 1 else None,
            "best_F1": curve.best_f1,
            "best_threshold": curve.best_threshold,
        }

    def f1_by_score(self, classes: Iterable[str]) -> list[float] | None:
        """Return the classes' pooled F1 in percent with each of `CURVE_SCORES` as their threshold."""
        return self._curve(names).f1_by_score if (names := self._measured(classes)) else None
