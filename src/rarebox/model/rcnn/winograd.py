"""3×3 convolutions on a CPU with a quarter of the multiplications: Winograd's F(4×4, 3×3).

cuDNN has this method, and torch's CPU kernels do not. B: images. T: tiles of 4×4 outputs. C, K: channels in and out.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

TILE, PATCH = 4, 6
FEWEST_PIXELS = 5  # for each channel: on smaller maps, transforming the kernels costs more than is saved

# Toom-Cook at the points 0, ±1, ±2 and infinity.
_INPUT = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_KERNEL = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
_OUTPUT = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))


def _both_ways(transform: tuple[tuple[float, ...], ...], squares: Tensor) -> Tensor:
    """Apply a transform down and across squares whose cells run along the first dimension."""
    matrix = squares.new_tensor(transform)
    return (torch.kron(matrix, matrix) @ squares.flatten(1)).unflatten(1, squares.shape[1:])


def winograd(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `conv2d(maps, weight, bias, padding=1)`, channels-last."""
    count, channels, height, width = maps.shape
    down, across = -(-height // TILE), -(-width // TILE)
    padded = F.pad(maps.permute(0, 2, 3, 1), (0, 0, 1, TILE * across + 1 - width, 1, TILE * down + 1 - height))
    # Patches are looked up by row, because the backward pass of `unfold` is several times slower.
    rows = torch.arange(padded.shape[:3].numel()).view(padded.shape[:3]).unfold(1, PATCH, TILE).unfold(2, PATCH, TILE)
    patches = F.embedding(rows.reshape(-1, PATCH**2).T, padded.reshape(-1, channels))  # (36, B × T, C)
    kernels = _both_ways(_KERNEL, weight.flatten(2).permute(2, 1, 0))  # (36, C, K)
    tiles = _both_ways(_OUTPUT, _both_ways(_INPUT, patches) @ kernels)  # (16, B × T, K)
    whole = tiles.view(TILE, TILE, count, down, across, -1).permute(2, 3, 0, 4, 1, 5).flatten(3, 4).flatten(1, 2)
    cropped = whole[:, :height, :width].permute(0, 3, 1, 2)
    return cropped.contiguous(memory_format=torch.channels_last) if bias is None else cropped + bias[:, None, None]


def conv3x3(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return a 3×3 convolution that keeps the size, by the quicker way."""
    plain = torch.compiler.is_exporting() or maps.device.type != "cpu" or torch.is_autocast_enabled("cpu")
    if plain or maps[:, 0].numel() < FEWEST_PIXELS * maps.shape[1]:
        return F.conv2d(maps, weight, bias, padding=1)
    return winograd(maps, weight, bias)


class Conv3x3(nn.Conv2d):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3, padding=1)

    def forward(self, maps: Tensor) -> Tensor:
        return conv3x3(maps, self.weight, self.bias)
