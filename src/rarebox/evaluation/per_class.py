"""Ground truth (gt) and detections (dt), regrouped by class. G: ground-truth boxes. D: detections."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rarebox.config.choices import Metric
from rarebox.data.dataset import Dataset, Sample
from rarebox.detections import Detections

COCO_MAX_DETECTIONS = 100  # of one class in an image
LVIS_MAX_DETECTIONS = 300  # in an image


@dataclass(frozen=True)
class ClassEvalInputs:
    """One class over all images. Images are numbered in the order that breaks ties between equal scores."""

    gt_images: NDArray[np.int64]  # (G,) ascending
    gt: NDArray[np.float64]  # (G, 4)
    areas: NDArray[np.float64]  # (G,)
    gt_ignore: NDArray[np.bool_]  # (G,) neither matched nor missed
    dt_images: NDArray[np.int64]  # (D,) ascending
    dt: NDArray[np.float64]  # (D, 4) best first within an image
    scores: NDArray[np.float64]  # (D,)
    dt_ignore: NDArray[np.bool_]  # (D,) not a false positive if it matches nothing

    @property
    def count(self) -> int:
        """The number of ground-truth boxes that are not ignored."""
        return int((~self.gt_ignore).sum())


def gt_ignore_mask(sample: Sample, metric: Metric) -> NDArray[np.bool_]:
    """Return a (G,) mask of the boxes that the metric ignores: crowds, and under VOC07 also difficult ones."""
    return sample.ignored if metric == "voc07" else sample.crowd


def evaluated_detections(sample: Sample, detections: Detections, metric: Metric) -> Detections:
    """Return, best first, the detections that the metric scores: those of classes that this image labels."""
    best = detections.best(LVIS_MAX_DETECTIONS if metric == "lvis" else None)
    known = sample.labelled.union(sample.labels)
    return best[[row for row, label in enumerate(best.labels) if label in known]]


def box_areas(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the (N,) areas of (N, 4) xyxy boxes."""
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)


def _rows_by_class(labels: Sequence[Sequence[str]], classes: Sequence[str]) -> list[NDArray[np.int64]]:
    numbers = {name: number for number, name in enumerate(classes)}
    flat = np.array([numbers.get(label, len(classes)) for of_image in labels for label in of_image], dtype=np.int64)
    return np.split(np.argsort(flat, kind="stable"), np.bincount(flat, minlength=len(classes)).cumsum())[: len(classes)]


def pair_by_class(dataset: Dataset, detections: Sequence[Detections], metric: Metric) -> dict[str, ClassEvalInputs]:
    """Regroup by class the dataset and its detections, of which there is one for each sample."""
    pairs = list(zip(dataset.samples, detections, strict=True))
    if not pairs:
        return {}
    if all(isinstance(sample.id, int) for sample in dataset.samples):
        pairs.sort(key=lambda pair: pair[0].id or 0)  # the order in which pycocotools breaks ties
    samples = [sample for sample, _ in pairs]
    kept = [evaluated_detections(sample, dt, metric) for sample, dt in pairs]

    gt_columns: tuple[NDArray[Any], ...] = (
        np.repeat(np.arange(len(samples)), [len(s.labels) for s in samples]),
        np.concatenate([s.boxes for s in samples]),
        np.concatenate([box_areas(s.boxes) if s.areas is None else s.areas for s in samples]),
        np.concatenate([gt_ignore_mask(s, metric) for s in samples]),
    )
    dt_ignore = [
        metric == "lvis" and label in sample.not_exhaustive
        for sample, dt in zip(samples, kept, strict=True)
        for label in dt.labels
    ]
    dt_columns: tuple[NDArray[Any], ...] = (
        np.repeat(np.arange(len(samples)), [len(dt) for dt in kept]),
        np.concatenate([dt.boxes for dt in kept]),
        np.concatenate([dt.scores for dt in kept]),
        np.array(dt_ignore, dtype=bool),
    )
    gt_rows = _rows_by_class([s.labels for s in samples], dataset.classes)
    dt_rows = _rows_by_class([dt.labels for dt in kept], dataset.classes)

    by_class = {}
    for name, gt, dt in zip(dataset.classes, gt_rows, dt_rows, strict=True):
        if metric == "coco":
            images = dt_columns[0][dt]
            dt = dt[np.arange(len(images)) - np.searchsorted(images, images) < COCO_MAX_DETECTIONS]
        by_class[name] = ClassEvalInputs(*(c[gt] for c in gt_columns), *(c[dt] for c in dt_columns))
    return by_class
