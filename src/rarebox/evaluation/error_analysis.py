"""Error analysis at the reporting thresholds: confusions, misses and false positives."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rarebox.data.dataset import Sample
from rarebox.detections import Detection
from rarebox.evaluation.matching import find_overlaps, match_overlaps
from rarebox.evaluation.per_class import PairedDataset, box_areas, rank_in_group

NONE = -1


@dataclass(frozen=True, slots=True)
class Mistake:
    """A miss, which has no detection; a false positive, which has no `gt_row`; or a box taken for another class."""

    sample: Sample
    gt_row: int | None  # the row in the sample
    detection: Detection | None

    @property
    def labels(self) -> tuple[str | None, str | None]:
        """The ground-truth class and the detected class."""
        return (
            None if self.gt_row is None else self.sample.labels[self.gt_row],
            None if self.detection is None else self.detection.label,
        )


class ErrorAnalysis:
    """The detections that reach their thresholds, matched with the ground truth at IoU 0.5, within a class first."""

    def __init__(self, paired: PairedDataset, thresholds: Mapping[str, float]) -> None:
        self._paired, self._boxes = paired, (boxes := paired.reaching(thresholds))
        overlaps, detections = find_overlaps(boxes, paired.metric), len(boxes.dt)
        same_class, on_ignored = (
            boxes.dt_labels[overlaps.dt] == boxes.gt_labels[overlaps.gt],
            boxes.gt_ignore[overlaps.gt],
        )
        taken = match_overlaps(overlaps.where(same_class & ~on_ignored), detections)
        dt_ignore = boxes.dt_ignore.copy()
        dt_ignore[overlaps.dt[same_class & on_ignored]] = True
        # Only what is left over counts as a confusion, so that a wrong box cannot rob a right one of its match.
        is_left = ((taken < 0) & ~dt_ignore)[overlaps.dt] & ~on_ignored & ~np.isin(overlaps.gt, taken)
        taken = np.maximum(taken, match_overlaps(overlaps.where(is_left), detections))
        counted, missed = (
            np.flatnonzero((taken >= 0) | ~dt_ignore),
            np.setdiff1d(np.flatnonzero(~boxes.gt_ignore), taken),
        )
        # One row for each match, miss and false positive.
        self._gt, self._dt = np.append(taken[counted], missed), np.append(counted, np.full(len(missed), NONE))
        self._true, self._found = np.append(boxes.gt_labels, NONE)[self._gt], np.append(boxes.dt_labels, NONE)[self._dt]

    def label_pairs(self) -> Counter[tuple[str | None, str | None]]:
        """Count each pair of a ground-truth class and a detected class. None stands for no box."""
        names = [*self._paired.names, None]
        pairs = Counter(zip(self._true.tolist(), self._found.tolist(), strict=True))
        return Counter({(names[true], names[found]): count for (true, found), count in pairs.items()})

    def worst_misses(self) -> tuple[int, Iterator[Mistake]]:
        """Count the boxes that were missed or misclassified, and list them, the largest in its image first."""
        rows = np.flatnonzero((self._gt != NONE) & (self._true != self._found))
        image_areas = np.array([width * height for width, height in (s.size_wh for s in self._paired.samples)])
        fractions = box_areas(self._boxes.gt) / image_areas[self._boxes.gt_images]
        return len(rows), self._in_turns(rows[np.argsort(-fractions[self._gt[rows]], kind="stable")], self._true)

    def worst_false_positives(self) -> tuple[int, Iterator[Mistake]]:
        """Count the detections that match no box of their class, and list them, the highest score first."""
        rows = np.flatnonzero((self._dt != NONE) & (self._true != self._found))
        scores = self._boxes.dt_scores[self._dt[rows]]
        return len(rows), self._in_turns(rows[np.argsort(-scores, kind="stable")], self._found)

    def _in_turns(self, ranked: NDArray[np.int64], labels: NDArray[np.int64]) -> Iterator[Mistake]:
        """Yield a ranking so that the classes take turns. Otherwise the commonest class would fill a gallery."""
        boxes, samples = self._boxes, self._paired.samples
        first_rows = np.searchsorted(boxes.gt_images, np.arange(len(samples))).tolist()
        for row in ranked[np.argsort(rank_in_group(labels[ranked]), kind="stable")]:
            gt, dt, detection = int(self._gt[row]), int(self._dt[row]), None
            if dt != NONE:
                label = self._paired.names[boxes.dt_labels[dt]]
                detection = Detection(tuple(boxes.dt[dt].tolist()), float(boxes.dt_scores[dt]), label)
            image = boxes.dt_images[dt] if gt == NONE else boxes.gt_images[gt]
            yield Mistake(samples[image], None if gt == NONE else gt - first_rows[image], detection)
