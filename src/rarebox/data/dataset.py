"""Labelled images as the rest of the package sees them. B: boxes of one image."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

NOVEL_MAX_BOXES = 30


def is_novel(box_count: int) -> bool:
    """Return whether a class with this many training boxes is novel (few-shot). One with none is not trained."""
    return 0 < box_count <= NOVEL_MAX_BOXES


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """One image and its boxes, in float xyxy pixels on the upright image."""

    path: Path
    name: str  # relative to its source, with forward slashes
    size_wh: tuple[int, int]
    boxes: NDArray[np.float64]  # (B, 4)
    labels: tuple[str, ...]  # (B,) class names
    crowd: NDArray[np.bool_]  # (B,)
    difficult: NDArray[np.bool_]  # (B,)
    # The classes that this image's sources label. Objects of any other class may be in it, unmarked.
    labelled: frozenset[str]
    id: int | str | None = None  # the source file's own, where it has one
    digest: str | None = None  # of the file's bytes, where the image was opened
    areas: NDArray[np.float64] | None = None  # (B,) as a COCO file declares them
    absent: frozenset[str] | None = None  # LVIS: classes verified not to be there
    not_exhaustive: frozenset[str] = frozenset()  # LVIS: classes of which only some objects are marked

    @property
    def ignored(self) -> NDArray[np.bool_]:
        """(B,) boxes that training takes as neither object nor background."""
        return self.crowd | self.difficult

    def objects(self) -> Iterator[tuple[str, list[float], bool, bool]]:
        """Yield each box's class, xyxy, crowd flag and difficult flag as plain Python values."""
        return zip(self.labels, self.boxes.tolist(), self.crowd.tolist(), self.difficult.tolist(), strict=True)

    def select(self, rows: Sequence[int] | NDArray[np.integer] | NDArray[np.bool_]) -> "Sample":
        """Return the sample with only some of its boxes, given as row indices or as a (B,) mask."""
        kept = np.arange(len(self.labels))[list(rows)]
        arrays = {name: getattr(self, name) for name in ("boxes", "crowd", "difficult", "areas")}
        selected = {name: array[kept] for name, array in arrays.items() if array is not None}
        return replace(self, labels=tuple(self.labels[row] for row in kept), **selected)


@dataclass(frozen=True, slots=True)
class Problem:
    """A repair or an oddity found while reading."""

    kind: str
    file: str
    message: str
    lost: tuple[str, ...] = ()  # the class of each box that was left out
    fatal: bool = False  # whether it stops training and evaluation


@dataclass(frozen=True)
class Dataset:
    """Any number of sources, merged by class name."""

    samples: list[Sample]
    classes: tuple[str, ...]
    problems: list[Problem] = field(default_factory=list)
    category_ids: dict[str, int | str] = field(default_factory=dict)  # the source's own, where it has them
    frequencies: dict[str, str] = field(default_factory=dict)  # LVIS: "r", "c" or "f" by class

    def box_counts(self) -> dict[str, int]:
        """Return how many boxes of each class training can learn from."""
        counts = Counter(label for sample in self.samples for label in compress(sample.labels, ~sample.ignored))
        return {name: counts[name] for name in self.classes}
