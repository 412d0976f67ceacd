"""The region proposal network, in fixed shapes.

B: images. T: cells of all levels. A: anchors, three a cell. S: chosen anchors. M: a level's best. K: proposals.
"""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import nms

from rarebox.model.box_ops import apply_deltas, area, batched_gather, pairwise_iou
from rarebox.model.device import mixed_precision
from rarebox.model.nms import nms_keep_mask
from rarebox.model.rcnn.fpn import CHANNELS, STRIDES, GradientDecoupledLayer, Pyramid, on_device
from rarebox.model.rcnn.winograd import Conv3x3

ANCHOR_SIDE = 8  # in strides: 32 pixels on P2 and 512 on P6
RATIOS = (0.5, 1.0, 2.0)  # of height to width
DELTA_WEIGHTS = (1.0, 1.0)
PROPOSALS = 1000
BEST_IN_TRAINING, BEST_IN_TESTING = 2000, 1000  # of each level, before NMS
PROPOSAL_IOU = 0.7
ABSENT = -1e4  # the logit of padding


def anchors_of(pyramid: Pyramid) -> Tensor:
    """Return (A, 4) anchors, centred on the top left corner of their cells."""
    device, levels = pyramid.cells.device, []
    for (height, width), stride in zip(pyramid.grids, STRIDES, strict=True):
        x, y = (torch.arange(count, device=device) * float(stride) for count in (width, height))
        x, y = x[None, :].expand(height, -1), y[:, None].expand(-1, width)
        halves = [(ANCHOR_SIDE * stride / 2 / ratio**0.5, ANCHOR_SIDE * stride / 2 * ratio**0.5) for ratio in RATIOS]
        sides = [side for across, down in halves for side in (x - across, y - down, x + across, y + down)]
        levels.append(torch.stack(sides, dim=-1).reshape(-1, 4))
    return torch.cat(levels)


def neighbourhoods(pyramid: Pyramid, cells: Tensor) -> Tensor:
    """Return the (B, S, 9, channels) inputs of a zero-padded 3×3 convolution at (B, S) cells."""
    firsts, heights, widths = pyramid.layout()
    level = (cells[..., None] >= firsts[1:]).sum(dim=-1, keepdim=True)
    place, height, width = cells[..., None] - firsts[level], heights[level], widths[level]
    tap = torch.arange(9, device=cells.device)
    y, x = place // width + tap // 3 - 1, place % width + tap % 3 - 1
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    rows = pyramid.image_starts()[:, None, None] + firsts[level] + (y * width + x) * inside
    return F.embedding(rows, pyramid.cells.flatten(0, 1)).float() * inside[..., None]


def _kept_by_loop(boxes: Tensor, logits: Tensor) -> Tensor:
    kept = torch.zeros_like(logits, dtype=torch.bool)
    for own_boxes, own_logits, own_kept in zip(boxes, logits, kept, strict=True):
        real = (own_logits > ABSENT).nonzero()[:, 0]
        own_kept[real[nms(own_boxes[real], own_logits[real], PROPOSAL_IOU)]] = True
    return kept


class RPN(nn.Module):
    def __init__(self, *, decoupled: bool = False) -> None:
        super().__init__()
        self.entry = GradientDecoupledLayer() if decoupled else nn.Identity()
        self.conv = Conv3x3(CHANNELS)
        self.objectness = nn.Linear(CHANNELS, len(RATIOS))
        self.deltas = nn.Linear(CHANNELS, 4 * len(RATIOS))
        self.tuned_objectness: nn.Linear | None = None
        for layer in (self.conv, self.objectness, self.deltas):
            assert layer.bias is not None
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.zeros_(layer.bias)

    def copy_objectness(self) -> nn.Module:
        """Add and return a second objectness layer. It alone learns, and the larger of the two scores counts."""
        self.tuned_objectness = copy.deepcopy(self.objectness)
        return self.tuned_objectness

    def everywhere(self, pyramid: Pyramid) -> tuple[Tensor, Tensor]:
        """Return (B, A) logits and (B, A, 4) deltas."""
        logits, deltas = [], []
        with mixed_precision(pyramid.cells.device):
            for maps in self.entry(pyramid).maps():
                hidden = self.conv(maps).relu_().permute(0, 2, 3, 1).flatten(1, 2)
                own = self.objectness(hidden)
                logits.append(own if self.tuned_objectness is None else own.maximum(self.tuned_objectness(hidden)))
                deltas.append(self.deltas(hidden))
        return torch.cat(logits, dim=1).flatten(1).float(), torch.cat(deltas, dim=1).view(own.shape[0], -1, 4).float()

    def at(self, pyramid: Pyramid, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (B, S) logits and (B, S, 4) deltas of the anchors with those (B, S) numbers.

        The loss reads a few hundred anchors of a quarter million, so this spares the backward pass all the others.
        """
        inputs = neighbourhoods(self.entry(pyramid), anchors // len(RATIOS)).flatten(2)
        hidden = F.linear(inputs, self.conv.weight.permute(0, 2, 3, 1).flatten(1), self.conv.bias).relu()
        logits = (self.tuned_objectness or self.objectness)(hidden)
        by_ratio = torch.cat([logits[..., None], self.deltas(hidden).unflatten(-1, (-1, 4))], dim=-1)
        chosen = by_ratio.take_along_dim((anchors % len(RATIOS))[..., None, None], dim=2)[:, :, 0]
        return chosen[..., 0], chosen[..., 1:]

    def _kept(self, boxes: Tensor, logits: Tensor) -> Tensor:
        """Return what NMS keeps of (B, M) boxes, best first."""
        if self.training and boxes.device.type == "cpu":  # no device to wait for, and far quicker than a table of pairs
            return _kept_by_loop(boxes, logits)
        return nms_keep_mask(pairwise_iou(boxes, boxes) > PROPOSAL_IOU) > 0

    @torch.no_grad()
    def propose(self, pyramid: Pyramid, sizes_wh: Tensor, count: int = PROPOSALS) -> tuple[Tensor, Tensor]:
        """Return (B, K, 4) boxes inside images of (B, 2) sizes, best first, and their (B, K) logits."""
        best, limits = BEST_IN_TRAINING if self.training else BEST_IN_TESTING, sizes_wh.repeat(1, 2)[:, None]
        counts, all_boxes, all_logits = [len(RATIOS) * cells for cells in pyramid.counts], [], []
        by_level = (part.split(counts, dim=1) for part in (*self.everywhere(pyramid), anchors_of(pyramid)[None]))
        for logits, deltas, anchors in zip(*by_level, strict=True):
            # Padding lets the smallest level fill the fixed count.
            logits, chosen = F.pad(logits, (0, best), value=ABSENT).topk(best)
            chosen = chosen.clamp(max=anchors.shape[1] - 1)
            boxes = (
                apply_deltas(anchors[0][chosen], batched_gather(deltas, chosen), DELTA_WEIGHTS)
                .clamp(min=0)
                .minimum(limits)
            )
            logits = torch.where(area(boxes) > 0, logits, ABSENT)
            all_boxes.append(boxes)
            all_logits.append(torch.where(self._kept(boxes, logits), logits, ABSENT))
        logits, chosen = torch.cat(all_logits, dim=1).topk(count)
        return torch.where(logits[..., None] > ABSENT, batched_gather(torch.cat(all_boxes, dim=1), chosen), 0.0), logits

    def find(
        self, features: Pyramid, size_hw: tuple[int, int], count: int, finder: nn.Module | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return (B, K, 4) boxes, and factors of 1, or 0 for padding: the paper's scores are the head's alone."""
        boxes, logits = self.propose(features, on_device(size_hw[::-1], features.cells.device)[None].float(), count)
        return boxes, (logits > ABSENT).float()
