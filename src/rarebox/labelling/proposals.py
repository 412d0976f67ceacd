"""Which of a model's detections are worth showing, and which labelled images are worth learning from."""

from collections.abc import Collection, Mapping
from itertools import chain, zip_longest

import numpy as np

from rarebox.detections import Detections
from rarebox.evaluation.matching import box_iou
from rarebox.labelling.annotation import Annotation, xyxy_array

SAME_OBJECT_IOU, DUPLICATE_IOU = 0.5, 0.6
LABELLED_IOU = 0.4  # lower, because a loose box on an object that has its label is the commonest false proposal


def unanswered(found: Detections, annotation: Annotation | None, classes: Collection[str]) -> Detections:
    """Return the detections of those classes that no label covers and that the person has not rejected.

    `found` is best first, and only the best is kept for each object. So rejecting one class brings up the next.
    """
    own = annotation or Annotation((0, 0))
    wanted = set(() if own.complete else classes) - own.complete_for
    found = found[np.array([label in wanted for label in found.labels], dtype=bool)]
    is_crowd = np.array([box.crowd for box in own.boxes], dtype=bool)
    labelled = box_iou(found.boxes, xyxy_array(own.boxes), is_crowd) >= LABELLED_IOU
    same_class = np.array(found.labels, dtype=object)[:, None] == np.array(
        [b.label for b in own.rejected], dtype=object
    )
    rejected = same_class & (box_iou(found.boxes, xyxy_array(own.rejected)) >= SAME_OBJECT_IOU)
    found = found[~labelled.any(axis=1) & ~rejected.any(axis=1)]
    duplicates = np.triu(box_iou(found.boxes, found.boxes) > DUPLICATE_IOU, 1)
    return found[np.flatnonzero(~duplicates.any(axis=0))]


def balanced_recent(annotations: Mapping[str, Annotation], limit: int) -> dict[str, Annotation]:
    """Return up to `limit` of the annotations, which are given oldest first: the latest of each class in turn."""
    by_class: dict[str | None, list[str]] = {}
    for id, own in reversed([*annotations.items()]):
        for name in dict.fromkeys(box.label for box in own.boxes) or [None]:
            by_class.setdefault(name, []).append(id)
    in_turn = dict.fromkeys(filter(None, chain.from_iterable(zip_longest(*by_class.values()))))
    return {id: annotations[id] for id in [*in_turn][:limit]}
