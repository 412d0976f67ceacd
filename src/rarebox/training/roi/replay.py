"""The replay buffer: what a model keeps of its training for `add`. It holds boxes and features, and never pixels.

Everything in it is keyed by `image_id`, so that an image's labels can be replaced or removed.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rarebox.training.roi.exemplars import Exemplar
from rarebox.training.roi.label_store import LabelStore
from rarebox.training.roi.table import NOT_REJECTED, RoITable, balanced_subsample

BACKGROUND = -1  # its label here, which stays the same as classes are added
MAX_OBJECTS, MAX_NEAR_NEGATIVES, MAX_FAR_NEGATIVES, MAX_REJECTED = 5000, 2000, 3000, 2000  # RoIs
MAX_EXEMPLARS = 40  # from `train`, and as many again from `add`, or one of each added class if that is more


@dataclass(frozen=True)
class ReplayBuffer:
    """All of a model's labels, a sample of its RoI embeddings, and a few whole views."""

    rois: RoITable
    labels: LabelStore
    exemplars: Sequence[Exemplar] = ()

    def tensors(self) -> dict[str, Tensor]:
        """Return the buffer as the tensors of its file."""
        parts = {"rois": vars(self.rois), "labels": self.labels._asdict()}
        parts |= {f"exemplar{index}": exemplar._asdict() for index, exemplar in enumerate(self.exemplars)}
        return {f"{part}.{name}": column.clone() for part, columns in parts.items() for name, column in columns.items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "ReplayBuffer":
        """Undo `tensors`."""
        parts: dict[str, dict[str, Tensor]] = {}
        for key, column in tensors.items():
            part, name = key.split(".")
            parts.setdefault(part, {})[name] = column
        rois, labels = RoITable(**parts.pop("rois")), LabelStore(**parts.pop("labels"))
        return cls(rois, labels, [Exemplar(**parts[f"exemplar{index}"]) for index in range(len(parts))])

    def without(self, images: Collection[int], *, keep_mosaics: bool = False) -> "ReplayBuffer":
        """Return the buffer without anything that came from the images with those ids."""
        ids = torch.tensor(list(images), dtype=torch.long)
        exemplars = [
            e for e in self.exemplars if (keep_mosaics and len(e.images) > 1) or not torch.isin(e.images, ids).any()
        ]
        rois = self.rois[~torch.isin(self.rois.image, ids)]
        return ReplayBuffer(rois, self.labels.of_images(images, invert=True), exemplars)

    def bounded(self, added: Sequence[int] = ()) -> "ReplayBuffer":
        """Keep rare classes whole, a balanced sample of the others, and the most object-like background.

        The exemplars of the `added` classes have a budget of their own.
        """
        table, generator = self.rois.to("cpu"), torch.Generator().manual_seed(0)
        is_object, is_rejected = table.labels != BACKGROUND, table.rejected != NOT_REJECTED
        objects, rejected, background = (
            table[is_object],
            table[is_rejected & ~is_object],
            table[~is_object & ~is_rejected],
        )
        kept = [
            objects[balanced_subsample(objects.labels, MAX_OBJECTS, generator)],
            rejected[balanced_subsample(rejected.rejected, MAX_REJECTED, generator)],
        ]
        for rows, max_rows in (
            (~background.far_from_gt, MAX_NEAR_NEGATIVES),
            (background.far_from_gt, MAX_FAR_NEGATIVES),
        ):
            priority = background.objectness[rows].square() / torch.empty(int(rows.sum())).exponential_(
                generator=generator
            )
            kept.append(background[rows][priority.topk(min(max_rows, len(priority))).indices])
        rois, groups, chosen = RoITable.concat(kept), main_classes(self.exemplars, added), []
        for rows in (groups >= 0).nonzero()[:, 0], (groups < 0).nonzero()[:, 0]:
            chosen += rows[balanced_subsample(groups[rows], max(MAX_EXEMPLARS, len(added)), generator)].tolist()
        return ReplayBuffer(replace(rois, view=0 * rois.view), self.labels, [self.exemplars[n] for n in sorted(chosen)])


def main_class(labels: Tensor, added: Sequence[int]) -> int:
    """Return the commonest of the added classes among the labels, or -1 if there is none."""
    labels = labels[torch.isin(labels, torch.tensor(list(added), dtype=torch.long))]
    return int(labels.mode().values) if len(labels) else -1


def main_classes(exemplars: Sequence[Exemplar], added: Sequence[int]) -> Tensor:
    """Return each exemplar's `main_class`."""
    return torch.tensor([main_class(exemplar.labels, added) for exemplar in exemplars], dtype=torch.long)


def for_replay(table: RoITable, classes: int) -> RoITable:
    """Return a table whose background is labelled `classes` with that label changed to BACKGROUND, on the CPU."""
    return replace(table, labels=table.labels.masked_fill(table.labels == classes, BACKGROUND)).to("cpu")
