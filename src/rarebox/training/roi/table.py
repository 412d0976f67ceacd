"""A table of pooled RoI features with their labels. R: RoIs. C: classes, which is also the label of background."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from rarebox.model.box_ops import box_wh, encode_deltas, pairwise_ioa, pairwise_iou
from rarebox.training.augment.views import TargetEncoder, Targets, View
from rarebox.training.engine import distributed
from rarebox.training.roi.completeness import Completeness

OBJECT_IOU = 0.5
BACKGROUND_IOU = 0.35
FAR_IOU, FAR_IOA = 0.3, 0.7
JITTER = 0.09  # of a box's sides
JITTERED_COPIES, RARE_JITTERED_COPIES = 2, 6
NOT_REJECTED = -1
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
    rejected: Tensor  # (R,) a class that it is known not to be, or NOT_REJECTED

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
        """Return at most about that many rows, at random. Only the largest classes lose any."""
        return self if len(self) <= max_rows else self[balanced_subsample(self.labels, max_rows, generator)]


def balanced_subsample(groups: Tensor, max_rows: int, generator: torch.Generator) -> Tensor:
    """Return the indices of up to `max_rows` random rows, as evenly shared among the groups as their sizes allow."""
    shuffled = torch.randperm(len(groups), generator=generator)
    ordered, order = groups.cpu()[shuffled].sort(stable=True)
    place_in_group = torch.arange(len(groups)) - torch.searchsorted(ordered, ordered)
    return shuffled[order][place_in_group.sort(stable=True).indices[:max_rows]].sort().values.to(groups.device)


def jittered_copies(encoder: TargetEncoder) -> Tensor:
    """Return how many jittered copies a box of each of the (C,) classes gets."""
    rarities = torch.tensor([*encoder.rarity.values()])
    return (JITTERED_COPIES + rarities * (RARE_JITTERED_COPIES - JITTERED_COPIES)).round().long()


def with_gt_boxes(
    proposals: Tensor, objectness: Tensor, targets: Targets, copies: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return the proposals, then the labelled and rejected boxes and jittered copies, and the objectness of all."""
    given, labels = torch.cat([targets.boxes, targets.rejected]), torch.cat([targets.labels, targets.rejected_labels])
    jittered = given.repeat_interleave(copies[labels], dim=0)
    noise = torch.randn(jittered.shape, generator=generator).to(jittered.device)
    boxes = torch.cat([proposals, given, jittered + JITTER * noise * box_wh(jittered).repeat(1, 2)])
    return boxes, torch.cat([objectness, objectness.new_full((len(boxes) - len(proposals),), -1)])


def best_match(boxes: Tensor, gt: Tensor, labels: Tensor, default: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each box's highest IoU, the ground-truth box of that IoU, and its label or, if too low, `default`."""
    gt, labels = F.pad(gt, (0, 0, 0, 1)), F.pad(labels, (0, 1))
    iou, nearest = pairwise_iou(boxes, gt).max(dim=1)
    return iou, gt[nearest], torch.where(iou >= OBJECT_IOU, labels[nearest], default)


def largest_ioa(boxes: Tensor, others: Tensor) -> Tensor:
    """Return the largest fraction of each box that lies inside one of the others, which may be none."""
    return pairwise_ioa(boxes, F.pad(others, (0, 0, 0, 1))).amax(dim=1)


def label_rois(
    features: Tensor, boxes: Tensor, objectness: Tensor, targets: Targets, classes: int, view: View, index: int
) -> RoITable:
    """Match RoIs to the ground truth of view number `index`, and drop those that are neither object nor background."""
    gt_iou, gt, labels = best_match(boxes, targets.boxes, targets.labels, classes)
    is_object = labels < classes
    rejected = best_match(boxes, targets.rejected, targets.rejected_labels, NOT_REJECTED)[2]
    rejected = torch.where(rejected == labels, NOT_REJECTED, rejected)
    far_from_gt = (gt_iou < FAR_IOU) & (largest_ioa(boxes, targets.boxes) < FAR_IOA)
    clear = (gt_iou < BACKGROUND_IOU) & (largest_ioa(boxes, targets.ignored) < 0.5) & (objectness > 0)
    deltas, origin = (
        encode_deltas(boxes, gt) * is_object[:, None],
        (torch.full_like(labels, index), view.image_ids(boxes)),
    )
    table = RoITable(features.half(), labels, gt_iou, deltas, objectness, far_from_gt, *origin, rejected)
    return table[is_object | clear | (rejected != NOT_REJECTED)]


@dataclass(frozen=True)
class RoIFeatures:
    """The RoIs of all of a dataset's views, and how completely those views are marked."""

    table: RoITable
    completeness: Completeness

    def reliable(self) -> RoITable:
        """Return the table without the far background of views in which most objects may be unmarked."""
        weights = self.completeness.background_weights.to(self.table.view.device)[self.table.view]
        kept = torch.rand(len(weights), generator=torch.Generator().manual_seed(0)).to(weights.device) < weights
        return self.table[kept | ~self.table.far_from_gt | (self.table.rejected != NOT_REJECTED)]
