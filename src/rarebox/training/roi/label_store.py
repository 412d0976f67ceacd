"""Every label that a model has learned from, by image, so that it can be replaced, removed and counted."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rarebox.data.dataset import Sample
from rarebox.evaluation.matching import box_iou
from rarebox.training.augment.views import image_id

OBJECT, REJECTION, STATED_COMPLETE = range(3)  # the kinds of row. The last has an empty box.
SAME_OBJECT_IOU = 0.7  # from which a new box replaces an earlier one
SAME_BOX_PIXELS = 1.01  # formats round differently, and VOC counts from 1


class LabelStore(NamedTuple):
    """Columns with a row for each box, each rejection, and each class that is stated complete in an image. G: rows."""

    image: Tensor  # (G,) the `image_id`
    kind: Tensor  # (G,)
    labels: Tensor  # (G,) indices of the model's classes
    boxes: Tensor  # (G, 4) on the image

    @classmethod
    def of(cls, samples: Sequence[Sample], classes: Sequence[str]) -> "LabelStore":
        """Return the samples' labels of those classes, without the crowd and difficult boxes."""
        index, keys, boxes = {name: n for n, name in enumerate(classes)}, [], []
        for sample in samples:
            rows = [(OBJECT, name, box) for name, box, crowd, hard in sample.objects() if not crowd and not hard]
            rows += [(REJECTION, name, list(box)) for name, box in sample.rejected]
            rows += [(STATED_COMPLETE, name, [0.0] * 4) for name in sorted(sample.complete)]
            image = image_id(sample)
            keys += [(image, kind, index[name]) for kind, name, _ in rows if name in index]
            boxes += [box for _, name, box in rows if name in index]
        images, kinds, labels = torch.tensor(keys, dtype=torch.long).view(-1, 3).T.contiguous()
        return cls(images, kinds, labels, torch.tensor(boxes).view(-1, 4).float())

    def select(self, rows: Tensor) -> "LabelStore":
        """Return the rows that a mask or indices pick."""
        return LabelStore(*(column[rows] for column in self))

    def plus(self, other: "LabelStore") -> "LabelStore":
        """Return the rows of both."""
        return LabelStore(*map(torch.cat, zip(self, other, strict=True)))

    def of_images(self, images: Collection[int], *, invert: bool = False) -> "LabelStore":
        """Return the rows of the images with those ids, or of all others."""
        return self.select(torch.isin(self.image, torch.tensor(list(images), dtype=torch.long), invert=invert))

    def box_counts(self, classes: Sequence[str]) -> dict[str, int]:
        """Return the number of boxes of each of the model's classes."""
        counts = torch.bincount(self.labels[self.kind == OBJECT], minlength=len(classes))
        return dict(zip(classes, counts.tolist(), strict=True))

    def missing_from(self, other: "LabelStore") -> Tensor:
        """Return (G,) flags of the rows that the other does not have. Both are of one image."""
        same = (self.kind[:, None] == other.kind) & (self.labels[:, None] == other.labels)
        return ~(same & (torch.cdist(self.boxes, other.boxes, p=torch.inf) <= SAME_BOX_PIXELS)).any(dim=1)

    def merged_with(self, sample: Sample, classes: Sequence[str]) -> Sample:
        """Return the sample with the earlier labels of its image, other than those that it overrules.

        It overrules an earlier box by a box on the same object, by rejecting it, or by stating that its class is
        complete. It overrules an earlier rejection by a box of that class on the same object.
        """
        own = self.of_images([image_id(sample)])
        names, boxes = np.array([*classes], dtype=object)[own.labels.numpy()], own.boxes.double().numpy()
        is_object, is_rejection, is_complete = (own.kind.numpy() == kind for kind in range(3))

        def overlapped(labels: Sequence[str], others: np.ndarray, *, any_class: bool = False) -> np.ndarray:
            same_class = any_class | (names[:, None] == np.array(labels, dtype=object))
            return (same_class & (box_iou(boxes, others.reshape(-1, 4)) >= SAME_OBJECT_IOU)).any(axis=1)

        refused = overlapped([name for name, _ in sample.rejected], np.array([box for _, box in sample.rejected]))
        kept = is_object & ~overlapped(sample.labels, sample.boxes, any_class=True) & ~refused
        kept &= ~np.isin(names, list(sample.complete))
        rejections = is_rejection & ~refused & ~overlapped(sample.labels, sample.boxes)
        plain = np.zeros(kept.sum(), dtype=bool)
        complete = sample.complete | set(names[is_complete]).difference(sample.labels)
        labelled = sample.labelled | complete | (set(names[kept]) - sample.not_exhaustive)
        return replace(
            sample,
            boxes=np.concatenate([sample.boxes, boxes[kept]]),
            labels=(*sample.labels, *names[kept]),
            crowd=np.concatenate([sample.crowd, plain]),
            difficult=np.concatenate([sample.difficult, plain]),
            areas=None,
            labelled=labelled,
            complete=complete,
            not_exhaustive=sample.not_exhaustive - labelled,
            rejected=(*sample.rejected, *zip(names[rejections], map(tuple, boxes[rejections].tolist()), strict=True)),
        )
