"""The box refiner: a small CNN that takes a second look at the pixels of each detection, and moves its four sides.

Each side is the expectation of a softmax over the crop's columns or rows (soft-argmax), with a Gaussian prior at the
present side. N: boxes. S: a crop's side in pixels. C: classes.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rarebox.config.architecture import RefinerArchitecture
from rarebox.model.device import mixed_precision
from rarebox.model.rcnn.resnet import FrozenNormResNet

STRIDE = 4
LOGIT_GAIN = 8.0  # a side's evidence is a mean over a whole column or row, which starts out small


class BoxRefiner(nn.Module):
    """The stem and first two stages of a ResNet, a top-down merge, and two residual convolutions.

    All classes share these. Each class adds its own weights to the last linear layer, which is all that `add` trains.
    """

    def __init__(self, resnet: FrozenNormResNet, spec: RefinerArchitecture, classes: int) -> None:
        super().__init__()
        resnet.stages, dim, cells = resnet.stages[:2], spec.dim, spec.crop_side // STRIDE
        self.resnet, self.spec = resnet, spec
        self.laterals = nn.ModuleList(
            nn.Sequential(nn.GroupNorm(1, width), nn.Conv2d(width, dim * up**2, 1), nn.PixelShuffle(up))
            for width, up in zip(resnet.widths, (1, 2), strict=False)
        )
        self.positions = nn.Parameter(0.3 * torch.randn(1, dim, cells, cells))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.GroupNorm(1, dim), nn.ReLU(), nn.Conv2d(dim, dim, 3, padding=d, dilation=d))
            for d in (2, 1)
        )
        self.sides = nn.Parameter(torch.zeros(4, dim))
        self.class_sides = nn.Parameter(torch.zeros(4, classes, dim))

    def select_classes(self, earlier: list[int]) -> None:
        """Give each class the weights of the class that had that index before, or none of its own for -1."""
        self.class_sides = nn.Parameter(F.pad(self.class_sides, (0, 0, 0, 1))[:, earlier], requires_grad=False)

    def _profiles(self, crops: Tensor) -> Tensor:
        """Return (N, 4, S / 4, dim): for each side, the mean features of the crop's columns or rows."""
        with mixed_precision(crops.device):
            fine, coarse = (layer(maps) for layer, maps in zip(self.laterals, self.resnet(crops), strict=True))
            maps = fine + coarse + self.positions
            for block in self.blocks:
                maps = maps + block(maps)
        maps = maps.float().relu()
        return torch.stack([maps.mean(dim=2), maps.mean(dim=3)] * 2, dim=1).transpose(2, 3)

    def forward(self, crops: Tensor, classes: Tensor) -> Tensor:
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
