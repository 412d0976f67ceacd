"""FCOS-style target assignment, and the quality focal, GIoU and Laplace losses. P: cells or patches. G: objects."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rarebox.model.box_ops import box_wh, generalised_iou, iou
from rarebox.model.device import mixed_precision
from rarebox.model.vit.dense_proposer import DenseProposer, cell_centres

IGNORE_PROBE_SCORE = 0.15  # from which a patch may be an unmarked object, and is ignored
MAX_IGNORED_FRACTION = 0.4  # of the cells outside the boxes
NEAR = 1.5  # half-sides from an object's centre
POSITIVE_WEIGHT = 16.0
TOKEN_DROPOUT = 0.1


class Assignment(NamedTuple):
    """The ground-truth box of each place on a grid."""

    gt_index: Tensor  # (P,) the object of each place
    inside: Tensor  # (P,) whether the place is in that object's box
    off_centre: Tensor  # (P,) its squared distance from that box's centre, in half-sides
    nearest: Tensor  # (P,) how many half-sides it is from the nearest box's centre

    def centre_weights(self, sharpness: float) -> Tensor:
        """Return (P,) weights that fall off from each object's centre and sum to 1 on each object."""
        weights = self.inside * (-sharpness * self.off_centre).exp()
        return weights / (self.object_sum(weights) + 1e-6)

    def object_sum(self, values: Tensor) -> Tensor:
        """Return, for each place, the sum of (P,) values over the places of its object."""
        return values.new_zeros(int(self.gt_index.max()) + 1).index_add(0, self.gt_index, values)[self.gt_index]


def _with_dummy(boxes: Tensor) -> Tensor:
    """Return the boxes, or one far off the view if there are none."""
    return boxes if len(boxes) else boxes.new_tensor([[-999.0, -999.0, -998.0, -998.0]])


def assign(boxes: Tensor, rows: int, columns: int, stride: float) -> Assignment:
    """Assign each place on a grid to a box that holds it, preferring small boxes and near centres."""
    boxes, places = _with_dummy(boxes), cell_centres(rows, columns, stride, boxes.device).flatten(0, 1)
    halves = (box_wh(boxes) / 2).clamp(min=0.55 * stride)  # so that the smallest box still holds a place
    across, down = (((places[:, i, None] - (boxes[:, i] + boxes[:, i + 2]) / 2) / halves[:, i]).abs() for i in (0, 1))
    reach, off_centre = torch.maximum(across, down), across.square() + down.square()
    gt_index = ((off_centre + 0.25) * halves.prod(dim=1).sqrt() + 1e6 * (reach > 1)).argmin(dim=1, keepdim=True)
    return Assignment(
        gt_index[:, 0], reach.gather(1, gt_index)[:, 0] <= 1, off_centre.gather(1, gt_index)[:, 0], reach.amin(1)
    )


def object_sums(features: Tensor, boxes: Tensor, labels: Tensor, classes: int, patch: int) -> Tensor:
    """Return (C, D + 1): by class, the sum of each object's mean of (h, w, D) features, and the number of objects."""
    sums = torch.zeros(classes, features.shape[2] + 1, device=features.device)
    if len(labels):
        places = assign(boxes, features.shape[0], features.shape[1], patch)
        with_ones = F.pad(features.flatten(0, 1).float(), (0, 1), value=1.0)
        sums.index_add_(0, labels[places.gt_index], with_ones * places.centre_weights(2.0)[:, None])
    return sums


def cell_targets(
    boxes: Tensor,
    weights: Tensor,
    ignored: Tensor,
    probe_score: Tensor,
    far_weight: float,
    patch: int,
    max_ignored: float = MAX_IGNORED_FRACTION,
) -> Tensor:
    """Return (2h, 2w, 7): the box, the weights of the box and of the objectness, and the fraction of IoU to predict.

    `weights` is (G, 3): factors on those last three for each box. `probe_score` is (h, w): how much each patch looks
    like a class that may be unmarked here. `far_weight` is that of background far from every box.
    """
    rows, columns = 2 * probe_score.shape[0], 2 * probe_score.shape[1]
    cells = assign(boxes, rows, columns, patch / 2)
    score = F.max_pool2d(F.interpolate(probe_score[None, None], scale_factor=2, mode="bilinear"), 3, 1, 1).flatten()
    # A class can colour its whole image, as a texture does, and some background must remain to learn from.
    limit = score.where(~cells.inside, torch.nan).cpu().nanquantile(1 - max_ignored)
    is_ignored = (score > limit.clamp(min=IGNORE_PROBE_SCORE)) | assign(ignored, rows, columns, patch / 2).inside
    background = (~cells.inside & ~is_ignored) * torch.where(cells.nearest < NEAR, 1.0, far_weight)
    # A large object counts for more than a small one, but far less than by its area.
    importance = (cells.object_sum(cells.inside.float()) / 16) ** 0.25
    on_objects = [
        cells.centre_weights(0.7) * importance,
        cells.centre_weights(1.5) * importance,
        cells.inside * (-0.3 * cells.off_centre).exp(),
    ]
    values = torch.stack(on_objects, dim=1) * F.pad(weights, (0, 0, 0, 1))[cells.gt_index]
    values[:, 1] += background / POSITIVE_WEIGHT
    return torch.cat([_with_dummy(boxes)[cells.gt_index], values], dim=1).view(rows, columns, 7)


def quality_focal_loss(logits: Tensor, qualities: Tensor) -> Tensor:
    """Return the quality focal loss: binary cross-entropy against soft targets, weighted by the squared error."""
    return F.binary_cross_entropy_with_logits(logits, qualities, reduction="none") * (logits.sigmoid() - qualities) ** 2


class ProposerBatch(NamedTuple):
    """The views of one training step, padded to one size. B: views. T: a token's dimensions."""

    tokens: Tensor  # (B, h, w, T)
    targets: Tensor  # (B, 2h, 2w, 7) from `cell_targets`
    present: Tensor  # (B, 1, h, w) 0 in the padding

    @classmethod
    def of(cls, views: Sequence[Mapping[str, Tensor]], min_hw: tuple[int, int] = (0, 0)) -> "ProposerBatch":
        """Stack views that each have "tokens" and "targets", on a grid of at least `min_hw` patches."""
        first = views[0]["tokens"]
        rows, columns = (max(min_hw[axis], *(view["tokens"].shape[axis] for view in views)) for axis in (0, 1))
        tokens = first.new_zeros(len(views), rows, columns, first.shape[2])
        targets = views[0]["targets"].new_zeros(len(views), 2 * rows, 2 * columns, 7)
        present = targets.new_zeros(len(views), 1, rows, columns)
        for number, view in enumerate(views):
            h, w, _ = view["tokens"].shape
            tokens[number, :h, :w], targets[number, : 2 * h, : 2 * w] = view["tokens"], view["targets"]
            present[number, :, :h, :w] = 1
        return cls(tokens, targets, present)


class ProposerCriterion(nn.Module):
    """The dense proposer's losses, with channel dropout on its input."""

    def __init__(self, proposer: DenseProposer, generator: torch.Generator) -> None:
        super().__init__()
        self.proposer, self.generator = proposer, generator

    def forward(self, batch: ProposerBatch) -> dict[str, Tensor]:
        """Return the losses by name."""
        tokens, targets, present = batch.tokens.float(), batch.targets, batch.present
        kept = torch.empty_like(tokens[:, :1, :1]).bernoulli_(1 - TOKEN_DROPOUT, generator=self.generator)
        with mixed_precision(tokens.device):
            cells = self.proposer(tokens * (kept / (1 - TOKEN_DROPOUT)), present)
        gt, (box_weights, weights, share) = targets[..., :4], targets[..., 4:].unbind(-1)
        objects = box_weights.sum().clamp(min=1)
        errors = (cells.boxes - gt).abs() / box_wh(gt).clamp(min=self.proposer.patch / 2).repeat(1, 1, 1, 2)
        laplace = (errors * (-cells.log_errors).exp() + cells.log_errors).mean(dim=-1)
        qualities = iou(cells.boxes.detach(), gt) * share
        return {
            "objectness": (quality_focal_loss(cells.logits, qualities) * weights).sum() / objects,
            "overlap": 2 * ((1 - generalised_iou(cells.boxes, gt)) * box_weights).sum() / objects,
            "sides": 0.2 * (laplace * box_weights).sum() / objects,
        }
