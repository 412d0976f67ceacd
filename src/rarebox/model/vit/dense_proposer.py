"""The anchor-free, class-agnostic proposer of the frozen presets, in the manner of FCOS.

Each patch is cut into 2×2 cells. A cell predicts its object's box, that box's IoU, and the error of each side.
B: images. h, w: patches down and across. L: blocks. D: their dimensions. T: a token's dimensions. K: proposals.
"""

import copy
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rarebox.config.architecture import ViTArchitecture
from rarebox.model.box_ops import batched_gather, clip_boxes, pairwise_iou
from rarebox.model.cuda_graphs import read_count
from rarebox.model.device import mixed_precision
from rarebox.model.interfaces import Proposals
from rarebox.model.nms import nms_keep_mask
from rarebox.model.vit.projection import FixedProjection

LIKELY_OBJECT = 0.1  # the objectness from which a peak needs room among the proposals. No threshold is set lower.


class DenseOutput(NamedTuple):
    """What the proposer predicts in every cell."""

    logits: Tensor  # (B, 2h, 2w) of the box's IoU with its object
    boxes: Tensor  # (B, 2h, 2w, 4)
    log_errors: Tensor  # (B, 2h, 2w, 4) expected of each side, in box sizes


def cell_centres(rows: int, columns: int, stride: float, device: torch.device) -> Tensor:
    """Return the (rows, columns, 2) x and y of a grid's cells."""
    x, y = ((torch.arange(count, device=device) + 0.5) * stride for count in (columns, rows))
    return torch.stack([x[None, :].expand(rows, -1), y[:, None].expand(-1, columns)], dim=-1)


def _is_peak(maps: Tensor) -> Tensor:
    return maps >= F.max_pool2d(maps[:, None], 3, stride=1, padding=1)[:, 0]


def _over_channels(layer: nn.Module, maps: Tensor) -> Tensor:
    return layer(maps.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class DenseProposer(nn.Module):
    """Dilated residual convolutions on PCA-reduced patch features, then a pixel shuffle to the cells."""

    def __init__(self, feature_dim: int, patch: int, spec: ViTArchitecture) -> None:
        super().__init__()
        self.patch, self.spec = patch, spec
        dim, cell_dim = spec.proposer_dim, spec.cell_dim
        self.projection = FixedProjection(feature_dim, spec.token_dim)
        self.entry = nn.Linear(self.projection.out_dim, dim)
        self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in range(len(spec.dilations) + 1))
        self.mixers = nn.ModuleList(nn.Conv2d(dim, dim, 3, padding=d, dilation=d) for d in spec.dilations)
        self.split = nn.Linear(dim, 4 * cell_dim)
        self.fine = nn.Conv2d(cell_dim, cell_dim, 3, padding=1)
        self.objectness = nn.Linear(cell_dim, 1)
        self.sides = nn.Linear(cell_dim, 8)
        self.tuned_objectness: nn.Linear | None = None
        self.novel: DenseProposer | None = None  # a copy that `add` tunes, and that reads this one's tokens
        with torch.no_grad():
            self.objectness.weight.normal_(std=0.01)
            self.objectness.bias.fill_(-3.0)
            self.sides.weight.normal_(std=0.01)
            self.sides.bias.copy_(torch.tensor([1.0] * 4 + [-1.5] * 4))

    def add_tuned_objectness(self) -> nn.Module:
        """Add and return Retentive R-CNN's second objectness layer."""
        self.tuned_objectness = copy.deepcopy(self.objectness)
        return self.tuned_objectness

    def reset_novel_proposer(self, wanted: bool) -> None:
        """Make `novel` a fresh copy of this proposer, or None."""
        self.novel = None
        if wanted:
            novel = copy.deepcopy(self)
            novel.projection, novel.tuned_objectness = FixedProjection(0, 0), None
            self.novel = novel

    def tokens(self, features: Tensor) -> Tensor:
        """Return the (B, h, w, T) tokens that the proposer reads, from (B, h, w, L, D) features."""
        with mixed_precision(features.device):
            return self.projection(features.flatten(-2)).float()

    def forward(self, tokens: Tensor, present: Tensor | float = 1.0) -> DenseOutput:
        """Predict in every cell. `present` is (B, 1, h, w), and 0 where a batch is padded."""
        maps = self.entry(tokens).permute(0, 3, 1, 2)
        for norm, mixer in zip(self.norms, self.mixers, strict=False):
            maps = maps + mixer(F.gelu(_over_channels(norm, maps)) * present)
        maps = F.pixel_shuffle(_over_channels(self.split, _over_channels(self.norms[-1], maps)), 2)
        features = F.gelu(maps + self.fine(F.gelu(maps))).permute(0, 2, 3, 1)

        logits = self.objectness(features)
        if self.tuned_objectness is not None:
            tuned = self.tuned_objectness(features)
            logits = tuned if self.training else torch.maximum(logits, tuned)
        log_distances, log_errors = self.sides(features).float().split(4, dim=-1)
        distances = (log_distances.clamp(max=6).exp() - 0.5) * self.patch
        centres = cell_centres(features.shape[1], features.shape[2], self.patch / 2, features.device)
        boxes = torch.cat([centres - distances[..., :2], centres + distances[..., 2:]], dim=-1)
        return DenseOutput(logits[..., 0].float(), boxes, log_errors.clamp(-5, 2))

    def propose(self, features: Tensor, size_hw: tuple[int, int], min_count: int, max_count: int) -> Proposals:
        """Return this proposer's boxes, and then as many of the novel proposer's. A crowded image gets more."""
        tokens, count = self.tokens(features), min_count
        outputs = [network(tokens) for network in (self, self.novel) if network is not None]
        if max_count > min_count:
            peaks = torch.stack(
                [(_is_peak(o.logits) & (o.logits.sigmoid() > LIKELY_OBJECT)).sum(dim=(1, 2)) for o in outputs]
            )
            count = read_count((peaks.max() * 5 // 4).clamp(min_count, max_count), usual=min_count)
            torch._check(count >= min_count)
            torch._check(count <= max_count)
        boxes, objectness = (
            torch.cat(parts, dim=1) for parts in zip(*(self.decode(o, count) for o in outputs), strict=True)
        )
        return Proposals(boxes, objectness, count)

    def decode(self, cells: DenseOutput, count: int) -> tuple[Tensor, Tensor]:
        """Return the (B, K, 4) boxes at the objectness peaks after variance voting and NMS, and their objectness."""
        _, rows, columns = cells.logits.shape
        scores, spec = cells.logits.sigmoid(), self.spec
        is_peak = _is_peak(scores)
        boxes = clip_boxes(cells.boxes, columns * self.patch // 2, rows * self.patch // 2)
        table = torch.cat([boxes, (-2 * cells.log_errors).exp(), scores[..., None]], dim=-1).flatten(1, 2)
        # Empty rows let the smallest image fill the fixed counts.
        peak_count, voters = (
            cast(int, torch.sym_max(*pair)) for pair in ((spec.min_peaks, 2 * count), (spec.min_voters, 5 * count))
        )
        if not torch.compiler.is_exporting():  # an empty row has no vote, and only costs time
            voters = min(voters, max(table.shape[1], peak_count))
        table, ranks = F.pad(table, (0, 0, 0, voters)), (scores * torch.where(is_peak, 1.0, 0.01)).flatten(1)
        scores, peaks = F.pad(ranks, (0, voters)).topk(peak_count)
        boxes = batched_gather(table, peaks)[..., :4]

        # A cell knows the sides near it far better than the others, so all cells on an object vote on each side.
        votes, precisions, voter_scores = batched_gather(table, table[..., 8].topk(voters).indices).split(4, dim=-1)
        weights = (pairwise_iou(boxes, votes) - spec.vote_iou).clamp(min=0) * voter_scores.transpose(1, 2)
        boxes = (weights @ (precisions * votes) + 1e-6 * boxes) / (weights @ precisions + 1e-6)

        scores, kept = (scores * nms_keep_mask(pairwise_iou(boxes, boxes) > spec.vote_iou)).topk(count)
        return batched_gather(boxes, kept), scores
