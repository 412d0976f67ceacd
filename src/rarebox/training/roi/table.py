"""A table of pooled RoI features with their labels. R: RoIs. C: classes, which is also the label of background."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rarebox.model.box_ops import box_wh, encode_deltas, pairwise_ioa, pairwise_iou
from rarebox.training.augment.views import Targets, View
from rarebox.training.engine import distributed

OBJECT_IOU = 0.5
BACKGROUND_IOU = 0.35
FAR_IOU, FAR_IOA = 0.3, 0.7
JITTER = 0.09  # of a box's sides
JITTERED_COPIES = {"base": 2, "novel": 6}
MAX_ROWS = 100_000


@dataclass(frozen=True)
class RoITable:
    """Columns with one row for each RoI. Indexing picks rows."""

    features: Tensor  # (R, D) in half precision
    labels: Tensor  # (R,)
    gt_iou: Tensor  # (R,) IoU with the nearest labelled box
    deltas: Tensor  # (R, 4) to that box
    objectness: Tensor  # (R,) of a proposal, and -1 for a labelled box or a jittered copy of one
    far_from_gt: Tensor  # (R,) true away from every labelled box, where an unmarked object could be
    view: Tensor  # (R,) the index of its view
    image: Tensor  # (R,) the `image_id` of its image

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor) -> "RoITable":
        return RoITable(**{name: column[rows] for name, column in vars(self).items()})

    def to(self, device: torch.device | str) -> "RoITable":
        """Return the table on that device."""
        return RoITable(**{name: column.to(device) for name, column in vars(self).items()})

    @staticmethod
    def concat(tables: Sequence["RoITable"]) -> "RoITable":
        """Return the rows of all the tables, in order."""
        return RoITable(**{name: torch.cat([getattr(t, name) for t in tables]) for name in vars(tables[0])})

    def gathered(self) -> "RoITable":
        """Return the rows of every process, on the CPU."""
        return RoITable(**{name: distributed.gather(column) for name, column in vars(self).items()})

    def capped(self, max_rows: int, generator: torch.Generator) -> "RoITable":
        """Return at max_rows about that many rows, at random. Only the largest classes lose any."""
        return self if len(self) <= max_rows else self[balanced_subsample(self.labels, max_rows, generator)]


def balanced_subsample(groups: Tensor, max_rows: int, generator: torch.Generator) -> Tensor:
    """Return the indices of up to `max_rows` random rows, as evenly shared among the groups as their sizes allow."""
    shuffled = torch.randperm(len(groups), generator=generator)
    ordered, order = groups.cpu()[shuffled].sort(stable=True)
    place_in_group = torch.arange(len(groups)) - torch.searchsorted(ordered, ordered)
    return shuffled[order][place_in_group.sort(stable=True).indices[:max_rows]].sort().values.to(groups.device)


def with_gt_boxes(
    proposals: Tensor, objectness: Tensor, targets: Targets, is_novel: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return the proposals, then the ground-truth boxes and jittered copies of those, and the objectness of all."""
    copies = torch.where(is_novel[targets.labels], JITTERED_COPIES["novel"], JITTERED_COPIES["base"])
    jittered = targets.boxes.repeat_interleave(copies, dim=0)
    noise = torch.randn(jittered.shape, generator=generator).to(jittered.device)
    boxes = torch.cat([proposals, targets.boxes, jittered + JITTER * noise * box_wh(jittered).repeat(1, 2)])
    return boxes, torch.cat([objectness, objectness.new_full((len(boxes) - len(proposals),), -1)])


def label_rois(
    features: Tensor, boxes: Tensor, objectness: Tensor, targets: Targets, view: View, index: int
) -> RoITable:
    """Match RoIs to the ground truth of view number `index`, and drop those that are neither object nor background."""
    background, nothing = len(targets.not_exhaustive), boxes.new_zeros(1, 4)
    gt, ignored = torch.cat([targets.boxes, nothing]), torch.cat([targets.ignored, nothing])
    gt_iou, nearest = pairwise_iou(boxes, gt).max(dim=1)
    is_object = gt_iou >= OBJECT_IOU
    labels = torch.where(is_object, torch.cat([targets.labels, targets.labels.new_zeros(1)])[nearest], background)
    far_from_gt = (gt_iou < FAR_IOU) & (pairwise_ioa(boxes, gt).amax(dim=1) < FAR_IOA)
    clear = (gt_iou < BACKGROUND_IOU) & (pairwise_ioa(boxes, ignored).amax(dim=1) < 0.5) & (objectness > 0)
    deltas = encode_deltas(boxes, gt[nearest]) * is_object[:, None]
    table = RoITable(
        features.half(),
        labels,
        gt_iou,
        deltas,
        objectness,
        far_from_gt,
        torch.full_like(labels, index),
        view.image_ids(boxes),
    )
    return table[is_object | clear]


@dataclass(frozen=True)
class RoIFeatures:
    """The RoIs of all of a dataset's views. V: views."""

    table: RoITable
    not_exhaustive: Tensor  # (V, C) classes that may be there, unmarked

    def reliable(self, is_novel: Tensor, *, other_background: bool = False) -> RoITable:
        """Return the table without the background RoIs of `partially_labelled_views` that are far from every box."""
        partial = partially_labelled_views(self.not_exhaustive, is_novel, other_background=other_background)
        return self.table[~(self.table.far_from_gt & partial.to(self.table.view.device)[self.table.view])]


def partially_labelled_views(not_exhaustive: Tensor, is_novel: Tensor, *, other_background: bool = False) -> Tensor:
    """Return (V,) flags of the views in which common classes are unmarked, so that their background is unreliable.

    None is flagged if that would leave no background to learn from, as when each source labels its own classes.
    """
    common_are_open = (not_exhaustive & ~is_novel).any(dim=1)
    return common_are_open & (other_background or bool(common_are_open.float().mean() < 0.75))
