"""The region head. R: regions. C: classes. N: classes plus background, which comes last."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rarebox.config.settings import Centres
from rarebox.geometry.centres import iterative_etf, simplex_etf
from rarebox.geometry.statistics import cosines

COSINE_SCALE = 20.0
UNKNOWN_LOGIT = -1e4


class HeadOutput(NamedTuple):
    logits: Tensor  # (R, N), without margins
    deltas: Tensor  # (R, 1 or C, 4)
    projected: Tensor  # (R, D)


class Projector(nn.Module):
    """x + Mx. It frees x from the positive corner that a ReLU leaves it in, and widens it if the centres need that."""

    def __init__(self, width: int, wider: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.01 * torch.randn(wider, width))

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x, (0, self.weight.shape[0] - self.weight.shape[1])) + F.linear(x, self.weight)


class Classifier(nn.Module):
    """A projector and class centres. Fixed centres are buffers, so no optimiser can move them."""

    fixed: Tensor
    unknown: Tensor

    def __init__(
        self, width: int, classes: int, kind: Centres, *, backgrounds: int = 1, learned_background: bool = False
    ) -> None:
        super().__init__()
        self.classes, self.kind = classes, kind
        count = classes + backgrounds
        wider = max(width, -(-count // 256) * 256) if count > width else width
        self.projector = nn.Identity() if kind in ("linear", "cosine") else Projector(width, wider)
        fixed = 0 if kind not in ("etf", "iterative") else classes if learned_background else count
        if fixed < 2:
            centres = torch.eye(fixed, width if kind in ("linear", "cosine") else wider)
        elif kind == "iterative":
            centres = F.pad(iterative_etf(fixed, fixed - 1), (0, wider - fixed + 1))
        else:
            centres = simplex_etf(fixed, wider)
        self.register_buffer("fixed", centres)
        self.learned = nn.Parameter(0.01 * torch.randn(count - fixed, centres.shape[1]))
        self.bias = nn.Parameter(torch.zeros(count)) if kind == "linear" else None
        # Classes that no stage has shown yet, as the novel ones are to a base detector.
        self.register_buffer("unknown", torch.zeros(classes + 1, dtype=torch.bool))

    @property
    def centres(self) -> Tensor:
        return torch.cat([self.fixed, F.normalize(self.learned) if self.kind == "online" else self.learned])

    def one_background(self, by_centre: Tensor) -> Tensor:
        """Return (R, N) values from one for each centre: of several backgrounds, the largest counts."""
        return torch.cat([by_centre[..., : self.classes], by_centre[..., self.classes :].amax(-1, keepdim=True)], -1)

    def forward(self, projected: Tensor) -> Tensor:
        if self.kind == "cosine":
            logits = COSINE_SCALE * cosines(projected, self.centres)
        else:
            logits = F.linear(projected, self.centres, self.bias)
        return self.one_background(logits.float()).masked_fill(self.unknown, UNKNOWN_LOGIT)


class RoIHead(nn.Module):
    """Pooled features to class logits and box deltas. Box regression reads the feature before it is projected."""

    def __init__(
        self,
        trunk: nn.Sequential,
        width: int,
        classifier: Classifier,
        *,
        boxes_by_class: bool = False,
        embed_layers: int = 0,
        shared_feature: bool = False,
        sigmoid: bool = False,
    ) -> None:
        super().__init__()
        self.trunk, self.width, self.classifier = trunk, width, classifier
        self.shared_feature, self.sigmoid = shared_feature, sigmoid
        self.embed_layers = embed_layers
        self.dropout = nn.Dropout(0.0)
        reads = classifier.fixed.shape[1] if shared_feature else width
        self.box = nn.Linear(reads, 4 * (classifier.classes if boxes_by_class else 1))
        nn.init.normal_(self.box.weight, std=0.001)
        nn.init.zeros_(self.box.bias)

    def forward(self, features: Tensor) -> HeadOutput:
        x = self.trunk(features)
        projected = self.classifier.projector(self.dropout(x))
        deltas = self.box(projected if self.shared_feature else x).float().unflatten(-1, (-1, 4))
        return HeadOutput(self.classifier(projected), deltas, projected)

    def describe(self, features: Tensor) -> Tensor:
        """Return a short vector for each region, which is what a model remembers of it."""
        return self.trunk[: self.embed_layers](features).float()

    def project(self, described: Tensor) -> Tensor:
        return self.classifier.projector(self.trunk[self.embed_layers :](described))

    def probabilities(self, logits: Tensor) -> Tensor:
        """Return (R, C) scores. No margin applies here."""
        return (logits.sigmoid() if self.sigmoid else logits.softmax(dim=-1))[..., :-1]
