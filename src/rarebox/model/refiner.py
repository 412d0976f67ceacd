"""The box refiner: a small CNN that takes a second look at the pixels of each detection, and moves its four sides.

Each side is the expectation of a softmax over the crop's columns or rows (soft-argmax), with a Gaussian prior at the
present side. N: boxes. S: a crop's side in pixels. C: classes.
"""

from typing import Any, cast

import torch
from timm.models.resnet import ResNet
from torch import Tensor, nn
from torch.nn import functional as F

from rarebox.config.architecture import RefinerArchitecture
from rarebox.errors import RareboxError
from rarebox.model.device import mixed_precision
from rarebox.model.pretrained import Normalise

STRIDE = 4
LOGIT_GAIN = 8.0  # a side's evidence is a mean over a whole column or row, which starts out small


class BoxRefiner(nn.Module):
    """A ResNet's stem and the first blocks of two stages, a top-down merge, and two residual convolutions.

    All classes share these. Each class adds its own weights to the last linear layer, which is all that `add` trains.
    """

    def __init__(self, resnet: nn.Module, description: dict[str, Any], spec: RefinerArchitecture, classes: int) -> None:
        super().__init__()
        if not isinstance(resnet, ResNet):
            raise RareboxError(
                f"refiner {description['name']}: must be a timm ResNet, such as resnet18.a1_in1k, or none."
            )
        self.spec, self.normalise, dim, cells = spec, Normalise(description), spec.dim, spec.crop_side // STRIDE
        self.stem = nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool)
        self.stages = nn.ModuleList(
            cast(nn.Sequential, stage)[: spec.blocks] for stage in (resnet.layer1, resnet.layer2)
        )
        widths = [cast(int, stage["num_chs"]) for stage in resnet.feature_info[-4:-2]]
        self.laterals = nn.ModuleList(nn.Sequential(nn.BatchNorm2d(n), nn.Conv2d(n, dim, 1)) for n in widths)
        self.positions = nn.Parameter(0.3 * torch.randn(1, dim, cells, cells))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(dim), nn.ReLU(), nn.Conv2d(dim, dim, 3, padding=d, dilation=d)) for d in (2, 1)
        )
        self.sides = nn.Parameter(torch.zeros(4, dim))
        self.class_sides = nn.Parameter(torch.zeros(4, classes, dim))

    def select_classes(self, earlier: list[int]) -> None:
        """Give each class the weights of the class that had that index before, or none of its own for -1."""
        self.class_sides = nn.Parameter(F.pad(self.class_sides, (0, 0, 0, 1))[:, earlier], requires_grad=False)

    def _profiles(self, crops: Tensor) -> Tensor:
        """Return (N, 4, S / 4, dim): for each side, the mean features of the crop's columns or rows."""
        with mixed_precision(crops.device):
            fine = self.stages[0](self.stem(self.normalise(crops)))
            coarse = F.interpolate(self.laterals[1](self.stages[1](fine)), scale_factor=2.0, mode="bilinear")
            maps = self.laterals[0](fine) + coarse + self.positions
            for block in self.blocks:
                maps = maps + block(maps)
        maps = maps.float().relu()
        return torch.stack([maps.mean(dim=2), maps.mean(dim=3)] * 2, dim=1).transpose(2, 3)

    def forward(self, crops: Tensor, classes: Tensor) -> Tensor:
        """Return `shifts` with the small ones shrunk, so that a box which is tight already stays so."""
        shifts = self.shifts(crops, classes)
        return shifts * shifts.abs() / (shifts.abs() + self.spec.halved_shift)

    def shifts(self, crops: Tensor, classes: Tensor) -> Tensor:
        """Return the (N, 4) shifts of the sides, in box sizes, for (N, S, S, 3) pixels. Without evidence they are 0."""
        profiles, weights = (
            self._profiles(crops),
            self.sides + self.class_sides.index_select(1, classes).transpose(0, 1),
        )
        logits, cells = LOGIT_GAIN * (profiles * weights[:, :, None]).sum(dim=-1), profiles.shape[2]
        places = ((torch.arange(cells, device=profiles.device) + 0.5) / cells - 0.5) * self.spec.context
        offsets = torch.stack([places + 0.5] * 2 + [places - 0.5] * 2)
        prior = -0.5 * (offsets / self.spec.prior_sigma).square()
        return (((logits + prior).softmax(dim=-1) - prior.softmax(dim=-1)) * offsets).sum(dim=-1)
