"""Labelled images as the rest of the package sees them. B: boxes of one image."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

NOVEL_MAX_BOXES = 30
# People adjust the proposals that they accept, so a loose overlap counts as the same object.
ACCEPTED_IOU = 0.3

ClassBox = tuple[str, tuple[float, float, float, float]]  # a class name and xyxy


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
    # The classes that are stated or presumed to be fully marked. Objects of any other class may be here, unmarked.
    labelled: frozenset[str]
    id: int | str | None = None  # the source file's own, where it has one
    digest: str | None = None  # of the file's bytes, where the image was opened
    areas: NDArray[np.float64] | None = None  # (B,) as a COCO file declares them
    absent: frozenset[str] | None = None  # LVIS: classes verified not to be there
    not_exhaustive: frozenset[str] = frozenset()  # classes stated to be only partly marked; never in `labelled`
    complete: frozenset[str] = frozenset()  # the classes of `labelled` that are stated to be fully marked
    rejected: tuple[ClassBox, ...] = ()  # proposals that a person deleted or relabelled: each is not of that class
    proposed: tuple[ClassBox, ...] = ()  # for writers: the boxes that are a model's proposals

    @property
    def ignored(self) -> NDArray[np.bool_]:
        """(B,) boxes that training takes as neither object nor background."""
        return self.crowd | self.difficult

    def objects(self) -> Iterator[tuple[str, list[float], bool, bool]]:
        """Yield each box's class, xyxy, crowd flag and difficult flag as plain Python values."""
        return zip(self.labels, self.boxes.tolist(), self.crowd.tolist(), self.difficult.tolist(), strict=True)

    def select(self, rows: Sequence[int] | NDArray[np.integer] | NDArray[np.bool_]) -> "Sample":
        """Return the sample with only some of its boxes, given as row indices or as a (B,) mask.

        A class that was stated to be complete and loses an object becomes not exhaustive.
        """
        kept = np.arange(len(self.labels))[list(rows)]
        arrays = {name: getattr(self, name) for name in ("boxes", "crowd", "difficult", "areas")}
        columns = {name: array[kept] for name, array in arrays.items() if array is not None}
        sample = replace(self, labels=tuple(self.labels[row] for row in kept), **columns)
        if not self.complete and not self.proposed:
            return sample
        lost = self.complete.intersection(np.delete(np.array(self.labels, dtype=object), kept))
        withdrawn = sample.unmatched(self.proposed)  # or else they would be read back as rejected
        return replace(
            sample,
            labelled=self.labelled - lost,
            complete=self.complete - lost,
            not_exhaustive=self.not_exhaustive | lost,
            proposed=tuple(proposal for proposal in self.proposed if proposal not in withdrawn),
        )

    def unmatched(self, proposals: Iterable[ClassBox]) -> tuple[ClassBox, ...]:
        """Return, each once, the proposals that no box of their class overlaps by `ACCEPTED_IOU`."""
        labels, areas = np.array(self.labels, dtype=object), np.prod(self.boxes[:, 2:] - self.boxes[:, :2], axis=1)

        def is_matched(name: str, xyxy: Sequence[float]) -> bool:
            sides = np.minimum(self.boxes[:, 2:], xyxy[2:]) - np.maximum(self.boxes[:, :2], xyxy[:2])
            intersections = sides.clip(0).prod(axis=1)
            unions = areas + (xyxy[2] - xyxy[0]) * (xyxy[3] - xyxy[1]) - intersections
            return bool(((labels == name) & (intersections >= ACCEPTED_IOU * unions)).any())

        return tuple(proposal for proposal in dict.fromkeys(proposals) if not is_matched(*proposal))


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
