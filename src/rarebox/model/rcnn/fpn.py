"""The feature pyramid. B: images. L: levels, from P2 to P6. T: cells of all levels. D: channels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rarebox.model.device import mixed_precision
from rarebox.model.rcnn.resnet import FrozenNormResNet
from rarebox.model.rcnn.winograd import Conv3x3

CHANNELS = 256
STRIDES = (4, 8, 16, 32, 64)
STAGE_SIZE = 0.25  # the root mean square at which the pyramid takes in each stage

Layer = TypeVar("Layer", bound=nn.Conv2d | nn.Linear)


def on_device(numbers: Sequence[int], device: torch.device) -> Tensor:
    """Return the numbers as a tensor. `torch.tensor` would wait for the device, and fix an exported graph's sizes."""
    return torch.cat([torch.full((1,), number, dtype=torch.long, device=device) for number in numbers])


def c2_xavier_fill(layer: Layer) -> Layer:
    """Return the layer, initialised as Detectron2 does its pyramid and its region trunk."""
    assert layer.bias is not None
    nn.init.kaiming_uniform_(layer.weight, a=1)
    nn.init.zeros_(layer.bias)
    return layer


@dataclass(frozen=True)
class Pyramid:
    """All levels as one table, so that regions and anchors of any level and any image are read in one go."""

    cells: Tensor  # (B, T, D), level by level and row by row
    grids: list[tuple[int, int]]  # each level's height and width

    @classmethod
    def of(cls, maps: Sequence[Tensor]) -> "Pyramid":
        cells = torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in maps], dim=1)
        return cls(cells, [(level.shape[2], level.shape[3]) for level in maps])

    @property
    def counts(self) -> list[int]:
        return [height * width for height, width in self.grids]

    def maps(self) -> list[Tensor]:
        """Undo `of`."""
        parts = zip(self.cells.split(self.counts, dim=1), self.grids, strict=True)
        return [part.unflatten(1, grid).permute(0, 3, 1, 2) for part, grid in parts]

    def layout(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return each level's (L,) first cell, height and width."""
        heights, widths = zip(*self.grids, strict=True)
        firsts, device = [0, *accumulate(self.counts[:-1])], self.cells.device
        return on_device(firsts, device), on_device(heights, device), on_device(widths, device)

    def image_starts(self) -> Tensor:
        """Return the (B,) row at which each image starts in `cells.flatten(0, 1)`."""
        return torch.arange(self.cells.shape[0], device=self.cells.device) * self.cells.shape[1]


class GradientDecoupledLayer(nn.Module):
    """DeFRCN's layer between the backbone and one of its readers: affine by channel, with a scaled gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(CHANNELS)), nn.Parameter(torch.zeros(CHANNELS))
        self.gradient_scale = 1.0

    def forward(self, pyramid: Pyramid) -> Pyramid:
        cells = pyramid.cells
        if cells.requires_grad:
            cells = cells.detach().lerp(cells, self.gradient_scale)
        return replace(pyramid, cells=torch.addcmul(self.bias, cells, self.weight))


def _clouds(side: int) -> Tensor:
    """Return (1, side, side, 3) pixels, always the same, with as much detail at every scale, like a photograph."""
    generator = torch.Generator().manual_seed(0)
    octaves = [torch.randn(1, 4, side >> octave, side >> octave, generator=generator) for octave in range(6)]
    noise = torch.stack([F.interpolate(octave, size=(side, side), mode="bilinear") for octave in octaves]).sum(dim=0)
    return (118 + 30 * noise[:, :1] + 10 * noise[:, 1:]).clamp(0, 255).permute(0, 2, 3, 1).contiguous()


class ResNetFPN(nn.Module):
    gains: Tensor

    def __init__(self, resnet: FrozenNormResNet) -> None:
        super().__init__()
        self.resnet = resnet
        self.laterals = nn.ModuleList(c2_xavier_fill(nn.Conv2d(width, CHANNELS, 1)) for width in resnet.widths)
        self.outputs = nn.ModuleList(c2_xavier_fill(Conv3x3(CHANNELS)) for _ in resnet.widths)
        self.register_buffer("gains", torch.ones(len(resnet.widths)))

    @torch.no_grad()
    def calibrate(self) -> None:
        """Bring each stage's output to one size. Those of timm's a1 weights are so large that SGD at 0.02 diverges."""
        sizes = torch.stack([maps.square().mean().sqrt() for maps in self.resnet(_clouds(192))])
        self.gains.copy_(STAGE_SIZE / sizes.clamp(min=0.01))

    def levels(self, stages: Sequence[Tensor]) -> list[Tensor]:
        """Return P2 to P6 from the ResNet's four maps."""
        laterals: Iterable[tuple[Any, Tensor, Tensor]] = zip(self.laterals, self.gains, stages, strict=True)
        merged = [F.conv2d(maps, lateral.weight * gain, lateral.bias) for lateral, gain, maps in laterals]
        for finer in (2, 1, 0):
            merged[finer] = merged[finer] + F.interpolate(merged[finer + 1], size=merged[finer].shape[2:])
        levels = [output(maps) for output, maps in zip(self.outputs, merged, strict=True)]
        return [*levels, F.max_pool2d(levels[-1], 1, stride=2)]

    def forward(self, pixels: Tensor) -> Pyramid:
        """Take (B, H, W, 3) pixels of any height and width."""
        with mixed_precision(pixels.device):
            return Pyramid.of(self.levels(self.resnet(pixels)))
