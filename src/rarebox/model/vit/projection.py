"""A linear layer that is fitted in closed form, by PCA or whitening, and never by gradients."""

import torch
from torch import Tensor, nn


class FixedProjection(nn.Module):
    """The affine map (x − mean) @ matrix, to at most `out_dim` dimensions."""

    mean: Tensor
    matrix: Tensor

    def __init__(self, dim: int, out_dim: int) -> None:
        super().__init__()
        self.out_dim = min(dim, out_dim)
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("matrix", torch.zeros(dim, self.out_dim))

    @property
    def is_fitted(self) -> bool:
        """Whether the map has been set."""
        return bool(self.matrix.any())

    def forward(self, features: Tensor) -> Tensor:
        """Map the last dimension."""
        return (features.float() - self.mean) @ self.matrix
