"""Each class's boxes, and the running precision and recall of its proposals."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rarebox.evaluation.matching import box_iou, greedy_match
from rarebox.labelling.annotation import Box, xyxy_array
from rarebox.labelling.store import ProjectStore

MATCH_IOU = 0.5
WINDOW = 20  # images


@dataclass(frozen=True)
class ClassStatistics:
    """One class's figures. The last four are over the latest complete images in which it was proposed or present."""

    name: str
    boxes: int
    images: int
    measured_images: int
    proposed: int  # before the person corrected anything in the image
    correct: int  # of those, the ones that match a box in the finished labels
    actual: int  # boxes in the finished labels

    @property
    def precision(self) -> float | None:
        """The share of proposals that were right."""
        return self.correct / self.proposed if self.proposed else None

    @property
    def recall(self) -> float | None:
        """The share of objects that were proposed."""
        return self.correct / self.actual if self.actual else None


def is_match(proposed: NDArray[np.float64], actual: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return which of one class's (P, 4) proposals, given best first, each match a different one of the boxes."""
    return greedy_match(box_iou(proposed, actual), MATCH_IOU) >= 0


def count_matches(proposed: Sequence[Box], actual: Sequence[Box]) -> int:
    """Return how many of one class's proposals are right."""
    return int(is_match(xyxy_array(proposed), xyxy_array(actual)).sum())


def class_statistics(store: ProjectStore) -> list[ClassStatistics]:
    """Return the figures of every class. Evaluation is prequential: an image is scored before it is learned from."""
    project, annotations, images = store.project, store.annotations, store.images
    boxes = Counter(box.label for own in annotations.values() for box in own.boxes)
    with_class = Counter(name for own in annotations.values() for name in {box.label for box in own.boxes})
    complete = {images[id].name: own for id, own in annotations.items() if own.complete and id in images}
    tallies: dict[str, list[tuple[int, int, int]]] = {name: [] for name in project.classes}
    for image, first in reversed(project.first_proposals.items()):
        if image not in complete:
            continue
        for name in {box.label for box in (*first, *complete[image].boxes)} & tallies.keys():
            if len(tallies[name]) < WINDOW:
                proposed, actual = ([box for box in own if box.label == name] for own in (first, complete[image].boxes))
                tallies[name].append((len(proposed), count_matches(proposed, actual), len(actual)))
    return [
        ClassStatistics(name, boxes[name], with_class[name], len(rows), *map(sum, zip((0, 0, 0), *rows, strict=True)))
        for name, rows in tallies.items()
    ]
