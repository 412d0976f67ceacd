"""The replay buffer: what a model keeps of its training for `add`. It holds boxes and features, and never pixels.

Everything in it is keyed by `image_id`, so that an image's labels can be replaced or removed.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rarebox.data.dataset import Sample
from rarebox.model.incremental_head import BACKGROUND
from rarebox.training.augment.views import image_id
from rarebox.training.roi.table import RoITable, balanced_subsample

MAX_OBJECTS, MAX_NEAR_NEGATIVES, MAX_FAR_NEGATIVES = 5000, 2000, 3000  # RoIs
MAX_EXEMPLARS = 48  # or one of each added class, if that is more


class LabelStore(NamedTuple):
    """Every box that a model has learned from. G: boxes."""

    image: Tensor  # (G,) the `image_id`
    labels: Tensor  # (G,) indices of the model's classes
    boxes: Tensor  # (G, 4) on the image

    @classmethod
    def of(cls, samples: Sequence[Sample], classes: Sequence[str]) -> "LabelStore":
        """Return the samples' boxes, without the crowd and difficult ones."""
        index, used = {name: n for n, name in enumerate(classes)}, [s.select(~s.ignored) for s in samples]
        return cls(
            torch.tensor([key for s in used for key in [image_id(s)] * len(s.labels)], dtype=torch.long),
            torch.tensor([index[name] for s in used for name in s.labels], dtype=torch.long),
            torch.from_numpy(np.concatenate([np.zeros((0, 4)), *(s.boxes for s in used)])).float(),
        )


class Exemplar(NamedTuple):
    """A view that was given to `add`, as the proposer reads it. One without boxes corrects false positives."""

    tokens: Tensor  # (h, w, T) in half precision
    boxes: Tensor  # (G, 4)
    labels: Tensor  # (G,) in the incremental head's logit layout
    ignored: Tensor  # (I, 4)
    images: Tensor  # the `image_id` of each crop in it


def main_classes(exemplars: Sequence[Exemplar]) -> Tensor:
    """Return each exemplar's commonest label, or BACKGROUND."""
    return torch.tensor([e.labels.mode().values if len(e.labels) else BACKGROUND for e in exemplars], dtype=torch.long)


@dataclass(frozen=True)
class ReplayBuffer:
    """RoI embeddings for the incremental head, labelled in its logit layout, and exemplars for the novel proposer."""

    rois: RoITable
    labels: LabelStore
    exemplars: Sequence[Exemplar] = ()

    def tensors(self) -> dict[str, Tensor]:
        """Return the buffer as the tensors of its file."""
        parts = {"rois": vars(self.rois), "labels": self.labels._asdict()}
        parts |= {f"exemplar{index}": exemplar._asdict() for index, exemplar in enumerate(self.exemplars)}
        return {f"{part}.{name}": column for part, columns in parts.items() for name, column in columns.items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "ReplayBuffer":
        """Undo `tensors`."""
        parts: dict[str, dict[str, Tensor]] = {}
        for key, column in tensors.items():
            part, name = key.split(".")
            parts.setdefault(part, {})[name] = column
        rois, labels = RoITable(**parts.pop("rois")), LabelStore(**parts.pop("labels"))
        return cls(rois, labels, [Exemplar(**parts[f"exemplar{index}"]) for index in range(len(parts))])

    def box_counts(self, classes: Sequence[str]) -> dict[str, int]:
        """Return the number of boxes of each of the model's classes."""
        return dict(zip(classes, torch.bincount(self.labels.labels, minlength=len(classes)).tolist(), strict=True))

    def without(self, images: Collection[int]) -> "ReplayBuffer":
        """Return the buffer without anything that came from the images with those ids."""
        ids = torch.tensor(list(images), dtype=torch.long)
        labels = LabelStore(*(column[~torch.isin(self.labels.image, ids)] for column in self.labels))
        exemplars = [exemplar for exemplar in self.exemplars if not torch.isin(exemplar.images, ids).any()]
        return ReplayBuffer(self.rois[~torch.isin(self.rois.image, ids)], labels, exemplars)

    def bounded(self) -> "ReplayBuffer":
        """Keep rare classes whole, a balanced sample of the others, and the most object-like background."""
        table, generator = self.rois.to("cpu"), torch.Generator().manual_seed(0)
        is_background = table.labels == BACKGROUND
        kept = [table[~is_background][balanced_subsample(table.labels[~is_background], MAX_OBJECTS, generator)]]
        for rows, max_rows in ((~table.far_from_gt, MAX_NEAR_NEGATIVES), (table.far_from_gt, MAX_FAR_NEGATIVES)):
            part = table[is_background & rows]
            priority = part.objectness.square() / torch.empty(len(part)).exponential_(generator=generator)
            kept.append(part[priority.topk(min(max_rows, len(part))).indices])
        rois, groups = RoITable.concat(kept), main_classes(self.exemplars)
        chosen = balanced_subsample(groups, max(MAX_EXEMPLARS, len(groups.unique())), generator).tolist()
        return ReplayBuffer(replace(rois, view=0 * rois.view), self.labels, [self.exemplars[n] for n in chosen])


def relabelled(table: RoITable, label_map: Tensor) -> RoITable:
    """Return the table with each label looked up in the map."""
    return replace(table, labels=label_map.to(table.labels.device)[table.labels])
