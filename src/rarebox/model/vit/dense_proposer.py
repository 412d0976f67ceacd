"""The class-agnostic proposer of the frozen presets.

Each patch is cut into 2×2 cells. A cell predicts its object's box, how well that box fits and how sure each side is.
B: images. h, w: patches down and across. T: a token's width. K: proposals.
"""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rarebox.model.box_ops import batched_gather, clip_boxes, pairwise_iou
from rarebox.model.device import mixed_precision
from rarebox.model.nms import nms_keep_mask

TOKEN_WIDTH = 384
TRUNK_WIDTH = 96
CELL_WIDTH = 32
DILATIONS = (1, 2, 4, 1)
PEAKS = 300
VOTERS = 1500
SAME_OBJECT_IOU = 0.6


class DenseOutput(NamedTuple):
    logits: Tensor  # (B, 2h, 2w) of the box's IoU with its object
    boxes: Tensor  # (B, 2h, 2w, 4)
    log_errors: Tensor  # (B, 2h, 2w, 4) expected of each side, in box sizes


class FixedProjection(nn.Module):
    """A fixed affine map, fitted in closed form."""

    mean: Tensor
    matrix: Tensor

    def __init__(self, width: int, narrower: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("matrix", torch.zeros(width, min(width, narrower)))

    @property
    def width(self) -> int:
        return self.matrix.shape[1]

    @property
    def is_fitted(self) -> bool:
        return bool(self.matrix.any())

    def forward(self, features: Tensor) -> Tensor:
        return (features.float() - self.mean) @ self.matrix


def cell_centres(rows: int, columns: int, stride: float, device: torch.device) -> Tensor:
    """Return the (rows, columns, 2) x and y of a grid's cells."""
    x, y = ((torch.arange(count, device=device) + 0.5) * stride for count in (columns, rows))
    return torch.stack([x[None, :].expand(rows, -1), y[:, None].expand(-1, columns)], dim=-1)


def _over_channels(layer: nn.Module, maps: Tensor) -> Tensor:
    return layer(maps.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class DenseProposer(nn.Module):
    def __init__(self, feature_width: int, patch: int) -> None:
        super().__init__()
        self.patch = patch
        self.reduction = FixedProjection(feature_width, TOKEN_WIDTH)
        self.entry = nn.Linear(self.reduction.width, TRUNK_WIDTH)
        self.norms = nn.ModuleList(nn.LayerNorm(TRUNK_WIDTH) for _ in range(len(DILATIONS) + 1))
        self.mixers = nn.ModuleList(nn.Conv2d(TRUNK_WIDTH, TRUNK_WIDTH, 3, padding=d, dilation=d) for d in DILATIONS)
        self.split = nn.Linear(TRUNK_WIDTH, 4 * CELL_WIDTH)
        self.fine = nn.Conv2d(CELL_WIDTH, CELL_WIDTH, 3, padding=1)
        self.objectness = nn.Linear(CELL_WIDTH, 1)
        self.sides = nn.Linear(CELL_WIDTH, 8)
        self.tuned_objectness: nn.Linear | None = None
        with torch.no_grad():
            self.objectness.weight.normal_(std=0.01)
            self.objectness.bias.fill_(-3.0)
            self.sides.weight.normal_(std=0.01)
            self.sides.bias.copy_(torch.tensor([1.0] * 4 + [-1.5] * 4))

    def copy_objectness(self) -> nn.Module:
        """Add and return Retentive R-CNN's second objectness layer. From now on the larger score counts."""
        self.tuned_objectness = copy.deepcopy(self.objectness)
        return self.tuned_objectness

    def tunable_copy(self) -> "DenseProposer":
        """Return a copy that reads this one's tokens, with one objectness layer."""
        twin = copy.deepcopy(self)
        twin.reduction, twin.tuned_objectness = FixedProjection(0, 0), None
        return twin

    def tokens(self, features: Tensor) -> Tensor:
        """Return the narrower (B, h, w, T) tokens that the proposer reads, from (B, h, w, L, D) features."""
        with mixed_precision(features.device):
            return self.reduction(features.flatten(-2)).float()

    def forward(self, tokens: Tensor, present: Tensor | float = 1.0) -> DenseOutput:
        """`present` is (B, 1, h, w), and 0 where a batch is padded."""
        maps = self.entry(tokens).permute(0, 3, 1, 2)
        for norm, mixer in zip(self.norms, self.mixers, strict=False):
            maps = maps + mixer(F.gelu(_over_channels(norm, maps)) * present)
        maps = F.pixel_shuffle(_over_channels(self.split, _over_channels(self.norms[-1], maps)), 2)
        features = F.gelu(maps + self.fine(F.gelu(maps))).permute(0, 2, 3, 1)

        logits = self.objectness(features)
        if self.tuned_objectness is not None:
            tuned = self.tuned_objectness(features)
            logits = tuned if self.training else torch.maximum(logits, tuned)
        log_reach, log_errors = self.sides(features).float().split(4, dim=-1)
        reach = (log_reach.clamp(max=6).exp() - 0.5) * self.patch
        centres = cell_centres(features.shape[1], features.shape[2], self.patch / 2, features.device)
        boxes = torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], dim=-1)
        return DenseOutput(logits[..., 0].float(), boxes, log_errors.clamp(-5, 2))

    def find(
        self, features: Tensor, size_hw: tuple[int, int], count: int, finder: nn.Module | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return (B, K, 4) boxes and their (B, K) objectness. The proposals of a finder follow the first `count`."""
        tokens = self.tokens(features)
        boxes, objectness = self.propose(self(tokens), count)
        if finder is None:
            return boxes, objectness
        more_boxes, more = self.propose(finder(tokens), count)
        return torch.cat([boxes, more_boxes], dim=1), torch.cat([objectness, more], dim=1)

    def propose(self, cells: DenseOutput, count: int) -> tuple[Tensor, Tensor]:
        """Return (B, K, 4) boxes, best first, and their (B, K) objectness, from the peaks of the cells' logits."""
        _, rows, columns = cells.logits.shape
        scores = cells.logits.sigmoid()
        is_peak = scores >= F.max_pool2d(scores[:, None], 3, stride=1, padding=1)[:, 0]
        boxes = clip_boxes(cells.boxes, columns * self.patch // 2, rows * self.patch // 2)
        table = torch.cat([boxes, (-2 * cells.log_errors).exp(), scores[..., None]], dim=-1).flatten(1, 2)
        # Empty rows let the smallest image fill the fixed counts.
        most_peaks, voters = max(PEAKS, 2 * count), max(VOTERS, 5 * count)
        table, ranks = F.pad(table, (0, 0, 0, voters)), (scores * torch.where(is_peak, 1.0, 0.01)).flatten(1)
        scores, peaks = F.pad(ranks, (0, voters)).topk(most_peaks)
        boxes = batched_gather(table, peaks)[..., :4]

        # A cell knows the sides near it far better than the others, so all cells on an object vote, side by side.
        votes, precisions, trust = batched_gather(table, table[..., 8].topk(voters).indices).split(4, dim=-1)
        say = (pairwise_iou(boxes, votes) - SAME_OBJECT_IOU).clamp(min=0) * trust.transpose(1, 2)
        boxes = (say @ (precisions * votes) + 1e-6 * boxes) / (say @ precisions + 1e-6)

        scores, kept = (scores * nms_keep_mask(pairwise_iou(boxes, boxes) > SAME_OBJECT_IOU)).topk(count)
        return batched_gather(boxes, kept), scores
