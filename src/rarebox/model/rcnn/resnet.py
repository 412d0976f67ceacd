"""A timm ResNet as a detector uses it: batch norm frozen and folded away, the stem and the first stage fixed."""

from itertools import pairwise
from typing import Any, Self, cast

import torch
from timm.models.resnet import ResNet
from torch import Tensor, nn
from torch.nn import functional as F

from rarebox.errors import RareboxError
from rarebox.model.pretrained import Normalise

STRIDES = (4, 8, 16, 32)
MAX_FILTER_NORM = 4.0


class FoldedConv(nn.Module):
    """A convolution and the frozen batch norm after it, in one pass over the activations.

    Behind a norm, a filter's length has no effect on the output, but SGD turns a filter ten times as long a hundred
    times as slowly. timm's a1 weights have filters so long that they would hardly learn, and dead ones so short that
    one step would blow them up. Both are brought within bounds, and the fixed scale makes up for it.
    """

    scale: Tensor
    shift: Tensor

    def __init__(self, conv: nn.Conv2d, norm: Any) -> None:
        super().__init__()
        self.options: tuple[Any, ...] = conv.stride, conv.padding, conv.dilation, conv.groups
        with torch.no_grad():
            scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
            mean = norm.running_mean if conv.bias is None else norm.running_mean - conv.bias
            lengths = torch.linalg.vector_norm(conv.weight, dim=(1, 2, 3), keepdim=True).clamp(min=1e-12)
            stretch = lengths.clamp(min=lengths.median()).clamp(max=MAX_FILTER_NORM) / lengths
            self.weight = nn.Parameter(conv.weight * stretch)
            self.register_buffer("scale", scale[:, None, None, None] / stretch)
            self.register_buffer("shift", norm.bias - mean * scale)

    def forward(self, maps: Tensor) -> Tensor:
        """Convolve with the norm folded into the weights."""
        return F.conv2d(maps, self.weight * self.scale, self.shift, *self.options)


def fold_norms(network: nn.Module) -> None:
    """Merge each plain batch norm into the convolution that it directly follows."""
    for parent in list(network.modules()):
        for (name, before), (norm_name, norm) in pairwise(list(parent.named_children())):
            owner = parent
            if isinstance(before, nn.Sequential) and len(before):  # a deep stem's last norm stands outside it
                owner, (name, before) = before, list(before.named_children())[-1]
            if type(before) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(owner, name, FoldedConv(before, norm))
                setattr(parent, norm_name, nn.Identity())


class FrozenNormResNet(nn.Module):
    """The four stages of a timm ResNet, with frozen batch norm."""

    def __init__(self, network: nn.Module, description: dict[str, Any]) -> None:
        super().__init__()
        if not isinstance(network, ResNet):
            raise RareboxError(
                f"backbone {description['name']}: the paper preset needs a timm ResNet, such as resnet50.a1_in1k."
            )
        fold_norms(network)
        self.normalise = Normalise(description)
        self.stem = nn.Sequential(network.conv1, network.bn1, network.act1, network.maxpool)
        self.stages = nn.ModuleList(network.get_submodule(f"layer{number}") for number in (1, 2, 3, 4))
        self.widths = [cast(int, stage["num_chs"]) for stage in network.feature_info[-4:]]
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, so that a norm which could not be folded keeps its statistics."""
        return super().train(False)

    def freeze_early_layers(self) -> None:
        """Take out of training what never learns: the stem, the first stage and any batch norm that is left."""
        norms = (module for module in self.modules() if isinstance(module, nn.BatchNorm2d))
        for module in (self.stem, self.stages[0], *norms):
            module.requires_grad_(False)

    def activations_per_pixel(self) -> float:
        """Return about how many values the backward pass needs for each pixel of the image."""
        return sum(
            weight.shape[0] / stride**2
            for stage, stride in zip(self.stages[1:], STRIDES[1:], strict=True)
            for weight in stage.parameters()
        )

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Return the four stages' maps of (B, H, W, 3) pixels. They keep the pixels' channels-last layout."""
        maps = [self.stem(self.normalise(pixels))]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]
