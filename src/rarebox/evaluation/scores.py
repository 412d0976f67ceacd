"""Average precision by class and by group, in percent. T: IoU thresholds. R: recall levels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rarebox.evaluation.per_class import Metric

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
THRESHOLDS_OF = {"AP": slice(None), "AP50": slice(0, 1), "AP75": slice(5, 6)}
SIZES = ("APs", "APm", "APl")

APValues = dict[str, float | None]


def mean_percent(shares: Sequence[float]) -> float | None:
    return round(100 * float(np.mean(shares)), 6) if shares else None


def as_text(figure: float | None) -> str:
    return "–" if figure is None else f"{figure:.1f}"


@dataclass(frozen=True, eq=False, repr=False)
class Metrics:
    """An evaluation. `scores["novel"]["AP50"]` reads it as `to_dict` lays it out."""

    metric: Metric
    box_counts: dict[str, int]  # of every class, 0 where it was not measured
    precision: dict[str, NDArray[np.float64]]  # (T, R) of each measured class
    novel: frozenset[str] | None  # None where nothing says which classes are novel
    by_size: APValues = field(default_factory=dict)
    frequencies: dict[str, str] = field(default_factory=dict)  # LVIS: "r", "c" or "f" by class
    shared_images: list[str] | None = None  # those that the model was trained on; None without a model
    before: "Metrics | None" = None  # of the model that this one was compared with

    @property
    def groups(self) -> dict[str, list[str]]:
        """The classes that are base, those that are novel, and all."""
        known = [] if self.novel is None else list(self.box_counts)
        novel = self.novel or frozenset()
        return {
            "all": list(self.box_counts),
            "base": [name for name in known if name not in novel],
            "novel": [name for name in known if name in novel],
        }

    def mean(self, classes: Iterable[str]) -> APValues:
        """Return AP, AP50 and AP75 over those of the classes that were measured."""
        curves = [self.precision[name] for name in classes if name in self.precision]
        return {key: mean_percent([curve[rows].mean() for curve in curves]) for key, rows in THRESHOLDS_OF.items()}

    def to_dict(self) -> dict[str, Any]:
        """Return what `eval --json` prints, with None for what was not measured."""
        result: dict[str, Any] = {group: self.mean(classes) for group, classes in self.groups.items()}
        result["classes"] = {name: self.mean([name]) for name in self.box_counts}
        if self.by_size:
            result["sizes"] = self.by_size
        if self.frequencies:
            result["frequencies"] = {
                f"AP{group}": self.mean(name for name, own in self.frequencies.items() if own == group)["AP"]
                for group in "rcf"
            }
        if self.shared_images is not None:
            result["shared_images"] = len(self.shared_images)
        if self.before is not None:
            result["before"] = self.before.to_dict()
        return result

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def __repr__(self) -> str:
        parts = (
            f"{group} " + " ".join(f"{key}={as_text(figure)}" for key, figure in self.mean(classes).items())
            for group, classes in self.groups.items()
            if classes
        )
        return f"Scores({self.metric}: {'; '.join(parts)})"
