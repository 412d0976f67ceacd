"""The report's figures, arranged for its template."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rarebox.evaluation.bootstrap import Intervals
from rarebox.evaluation.matching import recall_levels
from rarebox.evaluation.metrics import THRESHOLDS_OF, Metrics
from rarebox.evaluation.operating_point import CURVE_SCORES

MAX_CLASSES_PLOTTED = 40


@dataclass(frozen=True)
class Estimate:
    """A metric with its 95% interval."""

    value: float
    low: float
    high: float


def estimates(scores: Metrics, intervals: Intervals, classes: list[str]) -> dict[str, Estimate]:
    """Return AP, AP50 and AP75 of the classes with their intervals, or nothing if none was measured."""
    return {
        key: Estimate(value, *intervals.around(value, classes, key))
        for key, value in scores.mean(classes).items()
        if value is not None
    }


def curve_points(scores: Metrics, classes: list[str], key: str) -> str:
    """Return the classes' mean precision-recall curve as SVG points in a square of 100."""
    curves = [scores.precision[name][THRESHOLDS_OF[key]] for name in classes if name in scores.precision]
    if not curves:
        return ""
    precision: NDArray[np.float64] = np.mean(curves, axis=(0, 1))
    points = zip(100 * recall_levels(scores.metric), 100 - 100 * precision, strict=True)
    return " ".join(f"{x:.0f},{y:.1f}" for x, y in points)


def f1_points(scores: Metrics, classes: list[str]) -> str:
    """Return the classes' F1 against the threshold as SVG points in a square of 100."""
    curve = (scores.operating and scores.operating.f1_by_score(classes)) or []
    return " ".join(f"{100 * score:.0f},{100 - f1:.1f}" for score, f1 in zip(CURVE_SCORES, curve, strict=False))


def plotted_classes(scores: Metrics) -> list[str]:
    """Return the measured classes, novel first. Where they are too many to plot, the weakest stay."""
    novel = scores.novel or frozenset()
    weakest = sorted(scores.precision, key=lambda name: (name not in novel, scores.precision[name][0].mean()))
    kept = set(weakest[:MAX_CLASSES_PLOTTED])
    return sorted((name for name in scores.precision if name in kept), key=lambda name: name not in novel)


@dataclass(frozen=True)
class Confusion:
    """A confusion matrix."""

    names: list[str]
    has_others: bool  # whether a row and a column for all remaining classes follow the named ones
    counts: list[list[int]]  # the true class by row, the one found by column; the last of each is "none"


def confusion(pairs: Counter[tuple[str | None, str | None]], classes: list[str]) -> Confusion:
    """Arrange counts by true and detected class. Of too many classes, those in most mistakes keep their names."""
    mistakes: Counter[str | None] = Counter()
    for (true, found), count in pairs.items():
        mistakes.update({true: count, found: count} if true != found else {})
    kept = set(sorted(classes, key=lambda name: -mistakes[name])[:MAX_CLASSES_PLOTTED])
    names = [name for name in classes if name in kept]
    places: dict[str | None, int] = {name: place for place, name in enumerate(names)}
    has_others = any(name is not None and name not in kept for pair in pairs for name in pair)
    places[None] = len(names) + has_others
    counts = np.zeros((places[None] + 1,) * 2, dtype=int)
    for (true, found), count in pairs.items():
        counts[places.get(true, len(names)), places.get(found, len(names))] += count
    return Confusion(names, has_others, counts.tolist())
