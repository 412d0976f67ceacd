"""Region features from a frozen backbone, by matrix products. B: images. K: regions. L: blocks. D: their width."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rarebox.model.vit.dense_proposer import FixedProjection

CORE = 0.7  # of a box's sides
SURROUNDINGS = 1.5
REGION_WIDTH = 512


def _along(low: Tensor, high: Tensor, count: int) -> Tensor:
    """Return (B, K, count) weights that average a linearly interpolated row of patches from low to high."""
    centres = torch.arange(count, device=low.device) + 0.5

    def tent_integral(position: Tensor) -> Tensor:
        offset = (position[..., None] - centres).clamp(-1, 1)
        return offset - offset * offset.abs() / 2

    weights = (tent_integral(high + 0.01) - tent_integral(low)).clamp(min=0) + 1e-9
    return weights / weights.sum(dim=-1, keepdim=True)


def mean_weights(boxes: Tensor, grid: torch.Size, scale: float) -> Tensor:
    """Return (B, K, rows × columns) weights that average over each box, in patches, scaled about its centre."""
    centres, halves = (boxes[..., :2] + boxes[..., 2:]) / 2, (boxes[..., 2:] - boxes[..., :2]) * (scale / 2)
    low, high = centres - halves, centres + halves
    down, across = _along(low[..., 1], high[..., 1], grid[0]), _along(low[..., 0], high[..., 0], grid[1])
    return (down[..., :, None] * across[..., None, :]).flatten(-2)


class MeanRoIPooler(nn.Module):
    """Describes a box by the mean of its core in each later block, and by how its surroundings differ from it."""

    def __init__(self, feature_width: int, patch: int) -> None:
        super().__init__()
        self.patch = patch
        self.whitening = FixedProjection(feature_width, REGION_WIDTH)

    def means(self, features: Tensor, boxes: Tensor) -> Tensor:
        """Return (B, K, L × D) for (B, h, w, L, D) features and (B, K, 4) boxes."""
        grid, boxes, flat = features.shape[1:3], boxes / self.patch, features.float().flatten(1, 2)
        core = mean_weights(boxes, grid, CORE) @ flat[:, :, 1:].flatten(2)
        contrast = (mean_weights(boxes, grid, SURROUNDINGS) - mean_weights(boxes, grid, 1.0)) @ flat[:, :, -1]
        return torch.cat([core, contrast], dim=-1)

    def whitened(self, means: Tensor) -> Tensor:
        """Return features in which a class spreads about equally every way, with a mean square of 1."""
        return F.normalize(self.whitening(means), dim=-1) * self.whitening.width**0.5

    def forward(self, features: Tensor, boxes: Tensor) -> Tensor:
        return self.whitened(self.means(features, boxes))
