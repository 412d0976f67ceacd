"""What a dataset holds, class by class."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from itertools import chain, combinations
from typing import Any, Literal

import numpy as np

from rarebox.data.dataset import Dataset, Problem, is_novel
from rarebox.data.few_shot import identity


@dataclass(frozen=True)
class ClassSummary:
    """The counts and box sizes of one class."""

    boxes: int
    images: int
    ignored: int  # of its boxes, those marked crowd or difficult, from which training does not learn
    novel: bool
    smallest: float  # this and the next two: the square root of a box's area, in pixels
    median: float
    largest: float


@dataclass(frozen=True)
class Finding:
    """A likely mistake in the labels, as a model sees it."""

    kind: Literal["wrong-class", "missing-box", "loose-box"]
    image: str  # its path
    label: str | None  # this and the box as the data has them, or None if it has none
    box: list[float] | None
    suggested_label: str
    suggested_box: list[float]
    score: float  # from 0 to 1, for ranking


@dataclass(frozen=True)
class Summary:
    """What training would see. `summary["classes"]` and the like give the JSON form."""

    images: int
    classes: dict[str, ClassSummary]
    problems: list[Problem]
    findings: list[Finding] = field(default_factory=list)  # most likely first, if a model was given

    def to_dict(self) -> dict[str, Any]:
        """Return the report as `check --json` prints it."""
        return asdict(self) | {"problems": [asdict(p) | {"lost": list(p.lost)} for p in self.problems]}

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]


def summarise_classes(dataset: Dataset) -> dict[str, ClassSummary]:
    """Return the counts and box sizes of each class."""
    samples = dataset.samples
    if not dataset.classes:
        return {}
    index_of = {name: index for index, name in enumerate(dataset.classes)}
    labels = np.fromiter(map(index_of.__getitem__, chain.from_iterable(s.labels for s in samples)), np.intp)
    image_indices = np.repeat(np.arange(len(samples)), [len(s.labels) for s in samples])
    boxes = np.concatenate([s.boxes for s in samples])
    sides = np.sqrt(np.prod(boxes[:, 2:] - boxes[:, :2], axis=1))
    ignored = np.concatenate([s.ignored for s in samples])
    groups = np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])
    summaries = {}
    for name, rows in zip(dataset.classes, groups, strict=True):
        unused, images = int(ignored[rows].sum()), len(np.unique(image_indices[rows]))
        sizes = np.percentile(sides[rows], [0, 50, 100]).round(1).tolist()
        summaries[name] = ClassSummary(len(rows), images, unused, is_novel(max(len(rows) - unused, 1)), *sizes)
    return summaries


def shared_images(splits: Mapping[str, Dataset]) -> list[Problem]:
    """Return a problem for each image whose bytes are in two splits."""
    paths = {split: {identity(s): s.path for s in dataset.samples} for split, dataset in splits.items()}
    return [
        Problem("shared-image", str(path), f"is in the {other} split, and in the {one} split as {paths[one][key]}.")
        for one, other in combinations(paths, 2)
        for key, path in paths[other].items()
        if key in paths[one]
    ]
