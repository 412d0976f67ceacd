"""Regions pooled once, with what the labels say of each. R: regions. C: classes, and the label of background."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rarebox.model.box_ops import box_wh, encode_deltas, pairwise_ioa, pairwise_iou
from rarebox.training.augment.views import Targets
from rarebox.training.engine import distributed

OBJECT_IOU = 0.5
BACKGROUND_IOU = 0.35
APART_IOU, APART_INSIDE = 0.3, 0.7
JITTER = 0.09  # of a box's sides
JITTERED_COPIES = {"base": 2, "novel": 6}
MOST_ROWS = 100_000


@dataclass(frozen=True)
class RoITable:
    features: Tensor  # (R, D) in half precision
    labels: Tensor  # (R,)
    overlap: Tensor  # (R,) IoU with the nearest labelled box
    deltas: Tensor  # (R, 4) to that box
    objectness: Tensor  # (R,) of a proposal, and -1 for a labelled box or a jittered copy of one
    apart: Tensor  # (R,) true away from every labelled box, where an unmarked object could be
    view: Tensor  # (R,) the number of its view

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor) -> "RoITable":
        return RoITable(**{name: column[rows] for name, column in vars(self).items()})

    def to(self, device: torch.device | str) -> "RoITable":
        return RoITable(**{name: column.to(device) for name, column in vars(self).items()})

    @staticmethod
    def joined(tables: Sequence["RoITable"]) -> "RoITable":
        return RoITable(**{name: torch.cat([getattr(t, name) for t in tables]) for name in vars(tables[0])})

    def gathered(self) -> "RoITable":
        """Return every process's rows, on the CPU."""
        return RoITable(**{name: distributed.gather(column) for name, column in vars(self).items()})

    def capped(self, most: int, generator: torch.Generator) -> "RoITable":
        """Return at most about that many rows, at random. Only the largest classes lose any."""
        return self if len(self) <= most else self[balanced_subsample(self.labels, most, generator)]


def balanced_subsample(groups: Tensor, most: int, generator: torch.Generator) -> Tensor:
    """Return the indices of up to `most` rows, drawn so that every group has as equal a share as its size allows."""
    shuffled = torch.randperm(len(groups), generator=generator)
    ordered, order = groups.cpu()[shuffled].sort(stable=True)
    place_in_group = torch.arange(len(groups)) - torch.searchsorted(ordered, ordered)
    return shuffled[order][place_in_group.sort(stable=True).indices[:most]].sort().values.to(groups.device)


def with_labelled_boxes(
    proposals: Tensor, objectness: Tensor, marks: Targets, is_novel: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return the proposals followed by the labelled boxes and jittered copies of them, and the objectness of all."""
    copies = torch.where(is_novel[marks.labels], JITTERED_COPIES["novel"], JITTERED_COPIES["base"])
    jittered = marks.boxes.repeat_interleave(copies, dim=0)
    noise = torch.randn(jittered.shape, generator=generator).to(jittered.device)
    boxes = torch.cat([proposals, marks.boxes, jittered + JITTER * noise * box_wh(jittered).repeat(1, 2)])
    return boxes, torch.cat([objectness, objectness.new_full((len(boxes) - len(proposals),), -1)])


def label_regions(features: Tensor, boxes: Tensor, objectness: Tensor, marks: Targets, view: int) -> RoITable:
    """Return the regions that are clearly an object or clearly not a labelled one."""
    background, nothing = len(marks.open), boxes.new_zeros(1, 4)
    truth, ignored = torch.cat([marks.boxes, nothing]), torch.cat([marks.ignored, nothing])
    overlap, nearest = pairwise_iou(boxes, truth).max(dim=1)
    is_object = overlap >= OBJECT_IOU
    labels = torch.where(is_object, torch.cat([marks.labels, marks.labels.new_zeros(1)])[nearest], background)
    apart = (overlap < APART_IOU) & (pairwise_ioa(boxes, truth).amax(dim=1) < APART_INSIDE)
    clear = (overlap < BACKGROUND_IOU) & (pairwise_ioa(boxes, ignored).amax(dim=1) < 0.5) & (objectness > 0)
    deltas = encode_deltas(boxes, truth[nearest]) * is_object[:, None]
    table = RoITable(features.half(), labels, overlap, deltas, objectness, apart, torch.full_like(labels, view))
    return table[is_object | clear]


@dataclass(frozen=True)
class RoIFeatures:
    """The regions of a dataset's views. V: views."""

    table: RoITable
    not_exhaustive: Tensor  # (V, C) classes that may be there, unmarked

    def known(self, is_novel: Tensor, *, other_background: bool = False) -> RoITable:
        """Return the table without what lies apart from the boxes in `partially_labelled_views`."""
        untrusted = partially_labelled_views(self.not_exhaustive, is_novel, other_background=other_background)
        return self.table[~(self.table.apart & untrusted.to(self.table.view.device)[self.table.view])]


def partially_labelled_views(not_exhaustive: Tensor, is_novel: Tensor, *, other_background: bool = False) -> Tensor:
    """Return (V,) flags of the views whose background is best left alone, because common classes are unmarked in it.

    That takes other background to learn from. Where each source labels its own classes there is none, and only what
    looks like an object is left out.
    """
    common_are_open = (not_exhaustive & ~is_novel).any(dim=1)
    return common_are_open & (other_background or bool(common_are_open.float().mean() < 0.75))
