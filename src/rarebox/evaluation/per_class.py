"""The truth and the detections of each class that a metric counts. G: true boxes. D: detections."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rarebox.data.dataset import Dataset, Sample
from rarebox.detections import Detections

Metric = Literal["coco", "voc07", "lvis"]

COCO_MOST_OF_A_CLASS = 100
LVIS_MOST_IN_AN_IMAGE = 300


@dataclass(frozen=True)
class ClassEvalInputs:
    """One class over all images. Images are numbered in the order that breaks ties between equal scores."""

    truth_images: NDArray[np.int64]  # (G,) rising
    truth: NDArray[np.float64]  # (G, 4)
    areas: NDArray[np.float64]  # (G,)
    ignored: NDArray[np.bool_]  # (G,) neither a hit nor a miss
    found_images: NDArray[np.int64]  # (D,) rising
    found: NDArray[np.float64]  # (D, 4) best first within an image
    scores: NDArray[np.float64]  # (D,)
    excused: NDArray[np.bool_]  # (D,) no false alarm if it matches nothing

    @property
    def count(self) -> int:
        """The number of boxes there are to find."""
        return int((~self.ignored).sum())


def ignored_truth(sample: Sample, metric: Metric) -> NDArray[np.bool_]:
    """Return the true boxes that the metric leaves out. COCO and LVIS know nothing of `difficult`."""
    return sample.ignored if metric == "voc07" else sample.crowd


def counted(sample: Sample, detections: Detections, metric: Metric) -> Detections:
    """Return, best first, the detections that the metric judges in this image."""
    best = detections.best(LVIS_MOST_IN_AN_IMAGE if metric == "lvis" else None)
    known = sample.labelled.union(sample.labels)
    return best[[row for row, label in enumerate(best.labels) if label in known]]


def box_areas(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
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
    judged = [counted(sample, found, metric) for sample, found in pairs]

    truth_columns: tuple[NDArray[Any], ...] = (
        np.repeat(np.arange(len(samples)), [len(s.labels) for s in samples]),
        np.concatenate([s.boxes for s in samples]),
        np.concatenate([box_areas(s.boxes) if s.areas is None else s.areas for s in samples]),
        np.concatenate([ignored_truth(s, metric) for s in samples]),
    )
    excused = [
        metric == "lvis" and label in sample.not_exhaustive
        for sample, found in zip(samples, judged, strict=True)
        for label in found.labels
    ]
    found_columns: tuple[NDArray[Any], ...] = (
        np.repeat(np.arange(len(samples)), [len(found) for found in judged]),
        np.concatenate([found.boxes for found in judged]),
        np.concatenate([found.scores for found in judged]),
        np.array(excused, dtype=bool),
    )
    truth_rows = _rows_by_class([s.labels for s in samples], dataset.classes)
    found_rows = _rows_by_class([found.labels for found in judged], dataset.classes)

    by_class = {}
    for name, true, found in zip(dataset.classes, truth_rows, found_rows, strict=True):
        if metric == "coco":
            images = found_columns[0][found]
            found = found[np.arange(len(images)) - np.searchsorted(images, images) < COCO_MOST_OF_A_CLASS]
        by_class[name] = ClassEvalInputs(*(c[true] for c in truth_columns), *(c[found] for c in found_columns))
    return by_class
