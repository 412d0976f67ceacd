"""Ground truth (gt) and detections (dt) as flat arrays, whole and by class.

G: ground-truth boxes. D: detections. C: classes.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rarebox.config.choices import Metric
from rarebox.data.dataset import Dataset, Sample
from rarebox.detections import Detections

MAX_DETECTIONS = {"coco": 100, "lvis": 300}  # COCO's is of one class in an image, and LVIS's of all


@dataclass(frozen=True)
class EvalInputs:
    """Boxes over all images, of one class or of several. Images and classes are given by index."""

    gt_images: NDArray[np.int64]  # (G,) ascending
    gt_labels: NDArray[np.int64]  # (G,)
    gt: NDArray[np.float64]  # (G, 4)
    gt_areas: NDArray[np.float64]  # (G,)
    gt_crowd: NDArray[np.bool_]  # (G,)
    gt_ignore: NDArray[np.bool_]  # (G,) neither matched nor missed
    dt_images: NDArray[np.int64]  # (D,) ascending
    dt_labels: NDArray[np.int64]  # (D,)
    dt: NDArray[np.float64]  # (D, 4) best first within an image
    dt_scores: NDArray[np.float64]  # (D,)
    dt_ignore: NDArray[np.bool_]  # (D,) not a false positive if it matches nothing
    dt_within_cap: NDArray[np.bool_]  # (D,) within the metric's limit of detections

    @property
    def count(self) -> int:
        """The number of ground-truth boxes that are not ignored."""
        return int((~self.gt_ignore).sum())

    def select(self, gt: NDArray[Any] | slice = slice(None), dt: NDArray[Any] | slice = slice(None)) -> "EvalInputs":
        """Return some rows of the ground truth and of the detections."""
        return EvalInputs(*(getattr(self, f.name)[gt if f.name.startswith("gt") else dt] for f in fields(self)))


@dataclass(frozen=True)
class PairedDataset:
    """A dataset with the detections that a metric may score: those of classes that the image labels."""

    metric: Metric
    samples: list[Sample]  # in the order that breaks ties between equal scores
    names: list[str]  # (C,) the dataset's classes, then any that it labels without having a box
    boxes: EvalInputs
    is_exhaustive: NDArray[np.bool_]  # (images, C) whether all the class's objects in the image are marked

    def by_class(self, *, capped: bool = True) -> dict[str, EvalInputs]:
        """Split the boxes by class, for the classes that have ground truth. `capped` applies the metric's limit."""
        boxes = self.boxes.select(dt=self.boxes.dt_within_cap) if capped else self.boxes
        gt_rows, dt_rows = (_rows_by_label(labels, len(self.names)) for labels in (boxes.gt_labels, boxes.dt_labels))
        return {
            name: boxes.select(gt, dt) for name, gt, dt in zip(self.names, gt_rows, dt_rows, strict=True) if len(gt)
        }

    def reaching(self, thresholds: Mapping[str, float]) -> EvalInputs:
        """Return all ground truth, and the detections that reach their class's threshold or have none."""
        by_label = np.array([thresholds.get(name, -np.inf) for name in self.names])
        return self.boxes.select(dt=self.boxes.dt_scores >= by_label[self.boxes.dt_labels])


def box_areas(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the areas of xyxy boxes, which lie along the last axis."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def rank_in_group(groups: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return for each row how many earlier rows have the same group."""
    order, ranks = np.argsort(groups, kind="stable"), np.empty_like(groups)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


def _rows_by_label(labels: NDArray[np.int64], classes: int) -> list[NDArray[np.int64]]:
    return np.split(np.argsort(labels, kind="stable"), np.bincount(labels, minlength=classes).cumsum())[:classes]


def _membership(sets: Sequence[frozenset[str]], index: Mapping[str, int]) -> NDArray[np.bool_]:
    """Return (sets, C + 1) whether each has each class. The last column, of unknown classes, is false."""
    distinct = {one: row for row, one in enumerate(dict.fromkeys(sets))}
    table = np.zeros((len(distinct), len(index) + 1), dtype=bool)
    for one, row in distinct.items():
        table[row, [index[name] for name in one if name in index]] = True
    return table[[distinct[one] for one in sets]]


def pair(dataset: Dataset, detections: Sequence[Detections], metric: Metric) -> PairedDataset:
    """Flatten a dataset and its detections, of which there is one `Detections` for each sample."""
    pairs = list(zip(dataset.samples, detections, strict=True))
    if all(isinstance(sample.id, int) for sample in dataset.samples):
        pairs.sort(key=lambda pair: pair[0].id or 0)  # the order in which pycocotools breaks ties
    samples, found = [sample for sample, _ in pairs], [one for _, one in pairs]
    others = set().union(*{sample.labelled for sample in samples}, *(sample.labels for sample in samples))
    names = [*dataset.classes, *sorted(others.difference(dataset.classes))]
    index = {name: number for number, name in enumerate(names)}

    def images_and_labels(labels: list[tuple[str, ...]]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        flat = np.array([index.get(name, len(names)) for of_image in labels for name in of_image], dtype=np.int64)
        return np.repeat(np.arange(len(labels)), [len(of_image) for of_image in labels]), flat

    def joined(arrays: Iterable[NDArray[Any]], *shape: int, dtype: type = float) -> NDArray[Any]:
        return np.concatenate([np.zeros((0, *shape), dtype), *arrays])

    gt_images, gt_labels = images_and_labels([sample.labels for sample in samples])
    is_scored = _membership([sample.labelled for sample in samples], index)
    is_scored[gt_images, gt_labels] = True
    is_partial = _membership([sample.not_exhaustive for sample in samples], index)

    dt_images, dt_labels = images_and_labels([one.labels for one in found])
    scores = joined(one.scores for one in found)
    order = np.lexsort((-scores, dt_images))
    dt_images, dt_labels = dt_images[order], dt_labels[order]
    ranks = rank_in_group(dt_images if metric == "lvis" else dt_images * (len(names) + 1) + dt_labels)
    crowd = joined((sample.crowd for sample in samples), dtype=bool)
    boxes = EvalInputs(
        gt_images=gt_images,
        gt_labels=gt_labels,
        gt=joined((sample.boxes for sample in samples), 4),
        gt_areas=joined(box_areas(sample.boxes) if sample.areas is None else sample.areas for sample in samples),
        gt_crowd=crowd,
        # COCO and LVIS know nothing of `difficult`.
        gt_ignore=joined((sample.ignored for sample in samples), dtype=bool) if metric == "voc07" else crowd,
        dt_images=dt_images,
        dt_labels=dt_labels,
        dt=joined((one.boxes for one in found), 4)[order],
        dt_scores=scores[order],
        dt_ignore=is_partial[dt_images, dt_labels] & (metric == "lvis"),
        dt_within_cap=ranks < MAX_DETECTIONS.get(metric, np.inf),
    )
    is_exhaustive = (is_scored & ~is_partial)[:, :-1]
    return PairedDataset(metric, samples, names, boxes.select(dt=is_scored[dt_images, dt_labels]), is_exhaustive)


def pair_by_class(
    dataset: Dataset, detections: Sequence[Detections], metric: Metric, *, capped: bool = True
) -> dict[str, EvalInputs]:
    """Return the ground truth and detections of each class. `capped` applies the metric's limit of detections."""
    return pair(dataset, detections, metric).by_class(capped=capped)
