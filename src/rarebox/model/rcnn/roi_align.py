"""RoIAlign over a pyramid, as one weighted look-up in its table of cells.

B: images. K: RoIs. D: channels. S: cells that a bin reads along one axis.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rarebox.config.architecture import RCNNArchitecture
from rarebox.model.box_ops import area
from rarebox.model.rcnn.fpn import STRIDES, GradientDecoupledLayer, Pyramid, on_device

SAMPLES = 2  # a bin, along each axis
LEVEL_SIDES = (112, 224, 448)  # from which an RoI reads P3, P4 and P5


def levels_of(boxes: Tensor) -> Tensor:
    """Return the (B, K) level that each box reads, with 0 for P2."""
    return torch.stack([area(boxes) >= side**2 for side in LEVEL_SIDES]).long().sum(dim=0)


def _along(low: Tensor, high: Tensor, count: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    """Return the (B, K, bins, S) cells and weights of each bin on one axis, from (B, K) ends and counts in cells."""
    steps = (torch.arange(bins * SAMPLES, device=low.device) + 0.5) / (bins * SAMPLES)
    places = low[..., None] + (high - low)[..., None] * steps - 0.5
    before = places.floor()
    cells = torch.stack([before, before + 1], dim=-1).long().clamp(min=0).minimum(count[..., None, None] - 1)
    weights = torch.stack([before + 1 - places, places - before], dim=-1) / SAMPLES
    shape = (*low.shape, bins, 2 * SAMPLES)
    return cells.reshape(shape), weights.reshape(shape)


def _weighted_sums(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    if not torch.compiler.is_exporting():
        return F.embedding_bag(rows, table, per_sample_weights=weights, mode="sum")
    # ONNX has no such operator, and the exporter's stand-in loops over the bins.
    sums = F.embedding(rows[:, 0], table) * weights[:, :1]
    for term in range(1, rows.shape[1]):
        sums = sums + F.embedding(rows[:, term], table) * weights[:, term, None]
    return sums


def roi_align(pyramid: Pyramid, boxes: Tensor, levels: Tensor, bins: int) -> Tensor:
    """Return (B, K, bins × bins × D) for (B, K, 4) boxes. Beyond a map's edge, the edge repeats."""
    first, height, width = (column[levels] for column in pyramid.layout())
    x0, y0, x1, y1 = (boxes / on_device(STRIDES, boxes.device)[levels][..., None]).unbind(-1)
    (rows, down), (columns, across) = _along(y0, y1, height, bins), _along(x0, x1, width, bins)
    rows = rows * width[..., None, None] + (first + pyramid.image_starts()[:, None])[..., None, None]
    cells = rows[:, :, :, None, :, None] + columns[:, :, None, :, None, :]
    weights = down[:, :, :, None, :, None] * across[:, :, None, :, None, :]
    terms = (2 * SAMPLES) ** 2
    sums = _weighted_sums(pyramid.cells.flatten(0, 1).float(), cells.reshape(-1, terms), weights.reshape(-1, terms))
    return sums.reshape(*levels.shape, -1)


class MultiScaleRoIAlign(nn.Module):
    """RoIAlign on the FPN level that suits each box's size."""

    def __init__(self, spec: RCNNArchitecture, *, decoupled: bool = False) -> None:
        super().__init__()
        self.bins = spec.roi_bins
        self.entry = GradientDecoupledLayer(spec.fpn_channels) if decoupled else nn.Identity()

    def forward(self, pyramid: Pyramid, boxes: Tensor, levels: Tensor | None = None) -> Tensor:
        """Return the pooled features of (B, K, 4) boxes. `levels` overrules the level of each."""
        return roi_align(self.entry(pyramid), boxes, levels_of(boxes) if levels is None else levels, self.bins)
