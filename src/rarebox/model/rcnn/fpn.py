"""The feature pyramid network (FPN). B: images. T: cells of all levels, from P2 to P6. D: channels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rarebox.model.device import mixed_precision
from rarebox.model.rcnn.resnet import FrozenNormResNet

STRIDES = (4, 8, 16, 32, 64)
STAGE_RMS = 0.25  # the root mean square at which the pyramid takes in each stage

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
    """All FPN levels as one table, so that RoIs and anchors of any level and any image are read in one go."""

    cells: Tensor  # (B, T, D), level by level and row by row
    grids: list[tuple[int, int]]  # each level's height and width

    @classmethod
    def of(cls, maps: Sequence[Tensor]) -> "Pyramid":
        """Return the table of (B, D, H, W) maps, finest first."""
        cells = torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in maps], dim=1)
        return cls(cells, [(level.shape[2], level.shape[3]) for level in maps])

    @property
    def counts(self) -> list[int]:
        """The number of cells in each level."""
        return [height * width for height, width in self.grids]

    def maps(self) -> list[Tensor]:
        """Return each level as a (B, D, H, W) map."""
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
    """DeFRCN's gradient decoupled layer: affine by channel, and it scales the gradient into the backbone."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(channels)), nn.Parameter(torch.zeros(channels))
        self.gradient_scale = 1.0

    def forward(self, pyramid: Pyramid) -> Pyramid:
        """Return the transformed pyramid."""
        cells = pyramid.cells
        if cells.requires_grad:
            cells = cells.detach().lerp(cells, self.gradient_scale)
        return replace(pyramid, cells=torch.addcmul(self.bias, cells, self.weight))


def _fractal_noise(side: int) -> Tensor:
    """Return (1, side, side, 3) pixels, always the same, with as much detail at every scale, like a photograph."""
    generator = torch.Generator().manual_seed(0)
    octaves = [torch.randn(1, 4, side >> octave, side >> octave, generator=generator) for octave in range(6)]
    noise = torch.stack([F.interpolate(octave, size=(side, side), mode="bilinear") for octave in octaves]).sum(dim=0)
    return (118 + 30 * noise[:, :1] + 10 * noise[:, 1:]).clamp(0, 255).permute(0, 2, 3, 1).contiguous()


class ResNetFPN(nn.Module):
    """A ResNet with a feature pyramid network on its four stages."""

    gains: Tensor
    size_multiple = 1

    def __init__(self, resnet: FrozenNormResNet, channels: int) -> None:
        super().__init__()
        self.resnet = resnet
        self.laterals = nn.ModuleList(c2_xavier_fill(nn.Conv2d(width, channels, 1)) for width in resnet.widths)
        self.outputs = nn.ModuleList(c2_xavier_fill(nn.Conv2d(channels, channels, 3, padding=1)) for _ in resnet.widths)
        self.register_buffer("gains", torch.ones(len(resnet.widths)))

    @torch.no_grad()
    def calibrate(self) -> None:
        """Bring each stage's output to one size. Those of timm's a1 weights are so large that SGD at 0.02 diverges."""
        sizes = torch.stack([maps.square().mean().sqrt() for maps in self.resnet(_fractal_noise(192))])
        self.gains.copy_(STAGE_RMS / sizes.clamp(min=0.01))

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
