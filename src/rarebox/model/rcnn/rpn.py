"""Faster R-CNN's region proposal network (RPN), in fixed shapes.

B: images. A: anchors of all levels. S: sampled anchors. M: a level's best anchors. K: proposals.
"""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import nms

from rarebox.config.architecture import RCNNArchitecture
from rarebox.model.box_ops import apply_deltas, area, batched_gather, pairwise_iou
from rarebox.model.device import mixed_precision
from rarebox.model.interfaces import Proposals
from rarebox.model.nms import nms_keep_mask
from rarebox.model.rcnn.fpn import STRIDES, GradientDecoupledLayer, Pyramid, on_device

DELTA_WEIGHTS = (1.0, 1.0)
PRE_NMS_TOPK_TRAIN, PRE_NMS_TOPK_TEST = 2000, 1000  # of each level, before NMS
PADDING_LOGIT = -1e4


def anchors_of(pyramid: Pyramid, spec: RCNNArchitecture) -> Tensor:
    """Return (A, 4) anchors, centred on the top left corner of their cells."""
    device, levels = pyramid.cells.device, []
    for (height, width), stride in zip(pyramid.grids, STRIDES, strict=True):
        x, y = (torch.arange(count, device=device) * float(stride) for count in (width, height))
        x, y = x[None, :].expand(height, -1), y[:, None].expand(-1, width)
        half = spec.anchor_side * stride / 2
        halves = [(half / ratio**0.5, half * ratio**0.5) for ratio in spec.anchor_ratios]
        sides = [side for across, down in halves for side in (x - across, y - down, x + across, y + down)]
        levels.append(torch.stack(sides, dim=-1).reshape(-1, 4))
    return torch.cat(levels)


def im2col_at(pyramid: Pyramid, cells: Tensor) -> Tensor:
    """Return the (B, S, 9, channels) inputs of a zero-padded 3×3 convolution at (B, S) cells: im2col at those alone."""
    firsts, heights, widths = pyramid.layout()
    level = (cells[..., None] >= firsts[1:]).sum(dim=-1, keepdim=True)
    place, height, width = cells[..., None] - firsts[level], heights[level], widths[level]
    tap = torch.arange(9, device=cells.device)
    y, x = place // width + tap // 3 - 1, place % width + tap % 3 - 1
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    rows = pyramid.image_starts()[:, None, None] + firsts[level] + (y * width + x) * inside
    return F.embedding(rows, pyramid.cells.flatten(0, 1)).float() * inside[..., None]


def _kept_by_loop(boxes: Tensor, logits: Tensor, iou: float) -> Tensor:
    kept = torch.zeros_like(logits, dtype=torch.bool)
    for own_boxes, own_logits, own_kept in zip(boxes, logits, kept, strict=True):
        real = (own_logits > PADDING_LOGIT).nonzero()[:, 0]
        own_kept[real[nms(own_boxes[real], own_logits[real], iou)]] = True
    return kept


class RPN(nn.Module):
    """A 3×3 convolution on every FPN level, then objectness and box deltas for each anchor."""

    def __init__(self, spec: RCNNArchitecture, *, decoupled: bool = False) -> None:
        super().__init__()
        self.spec, self.cell_anchors, channels = spec, len(spec.anchor_ratios), spec.fpn_channels
        self.entry = GradientDecoupledLayer(channels) if decoupled else nn.Identity()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)
        self.objectness = nn.Linear(channels, self.cell_anchors)
        self.deltas = nn.Linear(channels, 4 * self.cell_anchors)
        self.tuned_objectness: nn.Linear | None = None
        for layer in (self.conv, self.objectness, self.deltas):
            assert layer.bias is not None
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.zeros_(layer.bias)

    def add_tuned_objectness(self) -> nn.Module:
        """Add and return a second objectness layer. It alone learns, and the larger of the two scores counts."""
        self.tuned_objectness = copy.deepcopy(self.objectness)
        return self.tuned_objectness

    def forward_dense(self, pyramid: Pyramid) -> tuple[Tensor, Tensor]:
        """Return the (B, A) logits and (B, A, 4) deltas of all anchors."""
        logits, deltas = [], []
        with mixed_precision(pyramid.cells.device):
            for maps in self.entry(pyramid).maps():
                hidden = self.conv(maps).relu_().permute(0, 2, 3, 1).flatten(1, 2)
                own = self.objectness(hidden)
                logits.append(own if self.tuned_objectness is None else own.maximum(self.tuned_objectness(hidden)))
                deltas.append(self.deltas(hidden))
        return torch.cat(logits, dim=1).flatten(1).float(), torch.cat(deltas, dim=1).view(own.shape[0], -1, 4).float()

    def forward_at_anchors(self, pyramid: Pyramid, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (B, S) logits and (B, S, 4) deltas of the anchors with those (B, S) numbers.

        The loss reads a few hundred anchors of a quarter million, so this spares the backward pass all the others.
        """
        inputs = im2col_at(self.entry(pyramid), anchors // self.cell_anchors).flatten(2)
        hidden = F.linear(inputs, self.conv.weight.permute(0, 2, 3, 1).flatten(1), self.conv.bias).relu()
        logits = (self.tuned_objectness or self.objectness)(hidden)
        by_ratio = torch.cat([logits[..., None], self.deltas(hidden).unflatten(-1, (-1, 4))], dim=-1)
        chosen = by_ratio.take_along_dim((anchors % self.cell_anchors)[..., None, None], dim=2)[:, :, 0]
        return chosen[..., 0], chosen[..., 1:]

    def _kept(self, boxes: Tensor, logits: Tensor) -> Tensor:
        """Return what NMS keeps of (B, M) boxes, best first."""
        if self.training and boxes.device.type == "cpu":  # no device to wait for, and far quicker than a table of pairs
            return _kept_by_loop(boxes, logits, self.spec.proposal_nms_iou)
        return nms_keep_mask(pairwise_iou(boxes, boxes) > self.spec.proposal_nms_iou) > 0

    @torch.no_grad()
    def top_proposals(self, pyramid: Pyramid, sizes_wh: Tensor) -> tuple[Tensor, Tensor]:
        """Return (B, K, 4) boxes inside images of (B, 2) sizes, best first, and their (B, K) logits."""
        best, limits = PRE_NMS_TOPK_TRAIN if self.training else PRE_NMS_TOPK_TEST, sizes_wh.repeat(1, 2)[:, None]
        counts, all_boxes, all_logits = [self.cell_anchors * cells for cells in pyramid.counts], [], []
        by_level = (
            part.split(counts, dim=1) for part in (*self.forward_dense(pyramid), anchors_of(pyramid, self.spec)[None])
        )
        for logits, deltas, anchors in zip(*by_level, strict=True):
            # Padding lets the smallest level fill the fixed count.
            logits, chosen = F.pad(logits, (0, best), value=PADDING_LOGIT).topk(best)
            chosen = chosen.clamp(max=anchors.shape[1] - 1)
            boxes = (
                apply_deltas(anchors[0][chosen], batched_gather(deltas, chosen), DELTA_WEIGHTS)
                .clamp(min=0)
                .minimum(limits)
            )
            logits = torch.where(area(boxes) > 0, logits, PADDING_LOGIT)
            all_boxes.append(boxes)
            all_logits.append(torch.where(self._kept(boxes, logits), logits, PADDING_LOGIT))
        logits, chosen = torch.cat(all_logits, dim=1).topk(self.spec.proposals)
        return torch.where(
            logits[..., None] > PADDING_LOGIT, batched_gather(torch.cat(all_boxes, dim=1), chosen), 0.0
        ), logits

    def propose(self, features: Pyramid, size_hw: tuple[int, int], min_count: int, max_count: int) -> Proposals:
        """Return all its proposals, with factors of 1, or 0 for padding: the paper's scores are the head's alone."""
        boxes, logits = self.top_proposals(features, on_device(size_hw[::-1], features.cells.device)[None].float())
        return Proposals(boxes, (logits > PADDING_LOGIT).float(), self.spec.proposals)

    def reset_novel_proposer(self, wanted: bool) -> None:
        """Do nothing: among a thousand proposals, an RPN finds added classes as it is."""
