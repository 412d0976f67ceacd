"""RoI pooling on a frozen backbone, by matrix products. B: images. K: RoIs. L: blocks. D: their dimensions."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rarebox.config.architecture import ViTArchitecture
from rarebox.model.vit.projection import FixedProjection

CENTRE_SCALE = 0.1  # of a box's sides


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
    """Pools a box's core and centre in each block but the first, and the box's contrast with its surroundings."""

    def __init__(self, feature_dim: int, patch: int, spec: ViTArchitecture) -> None:
        super().__init__()
        self.patch, self.spec = patch, spec
        self.whitening = FixedProjection(feature_dim, spec.roi_dim)

    def means(self, features: Tensor, boxes: Tensor) -> Tensor:
        """Return (B, K, L × D) for (B, h, w, L, D) features and (B, K, 4) boxes."""
        grid, boxes, flat = features.shape[1:3], boxes / self.patch, features.float().flatten(1, 2)
        in_core, at_centre = (mean_weights(boxes, grid, scale) for scale in (self.spec.core_scale, CENTRE_SCALE))
        core = (in_core + self.spec.centre_share * (at_centre - in_core)) @ flat[:, :, 1:].flatten(2)
        context = mean_weights(boxes, grid, self.spec.context_scale)
        contrast = (context - mean_weights(boxes, grid, 1.0)) @ flat[:, :, -1]
        return torch.cat([core, contrast], dim=-1)

    def whitened(self, means: Tensor) -> Tensor:
        """Return the output of `means` whitened within classes, and scaled to a mean square of 1."""
        return F.normalize(self.whitening(means), dim=-1) * self.whitening.out_dim**0.5

    def forward(self, features: Tensor, boxes: Tensor) -> Tensor:
        """Return the whitened features of (B, K, 4) boxes."""
        return self.whitened(self.means(features, boxes))
