"""The RoI head: DiGeo's projector and class centres, and box regression.

R: RoIs. D: feature dimensions. C: classes. N: classes plus background, which comes last.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rarebox.config.settings import Centres
from rarebox.geometry.centres import iterative_etf, simplex_etf
from rarebox.geometry.statistics import cosines

COSINE_SCALE = 20.0
UNSEEN_LOGIT = -1e4


class HeadOutput(NamedTuple):
    """What the head makes of each RoI."""

    logits: Tensor  # (R, N), without margins
    deltas: Tensor  # (R, 1 or C, 4)
    projected: Tensor  # (R, D)


def mlp_trunk(dim: int, hidden_dim: int) -> nn.Sequential:
    """Return the one hidden layer of a head on frozen features."""
    return nn.Sequential(nn.Linear(dim, hidden_dim), nn.ReLU())


class Projector(nn.Module):
    """The residual map x + Mx. It lets features that a ReLU made positive point any way, in `out_dim` dimensions."""

    def __init__(self, dim: int, out_dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.01 * torch.randn(out_dim, dim))

    def forward(self, x: Tensor) -> Tensor:
        """Return (R, out_dim) for (R, dim)."""
        return F.pad(x, (0, self.weight.shape[0] - self.weight.shape[1])) + F.linear(x, self.weight)


class Classifier(nn.Module):
    """A projector and class centres: a fixed simplex ETF, or learned weights. Fixed centres are buffers."""

    fixed: Tensor
    unseen_mask: Tensor  # (N,) classes that no stage has trained yet, as the novel ones are in a base detector

    def __init__(
        self, dim: int, classes: int, kind: Centres, *, backgrounds: int = 1, learned_background: bool = False
    ) -> None:
        super().__init__()
        self.classes, self.kind = classes, kind
        count = classes + backgrounds
        out_dim = max(dim, -(-count // 256) * 256) if count > dim else dim
        self.projector = nn.Identity() if kind in ("linear", "cosine") else Projector(dim, out_dim)
        fixed = 0 if kind not in ("etf", "iterative") else classes if learned_background else count
        if fixed < 2:
            centres = torch.eye(fixed, dim if kind in ("linear", "cosine") else out_dim)
        elif kind == "iterative":
            centres = F.pad(iterative_etf(fixed, fixed - 1), (0, out_dim - fixed + 1))
        else:
            centres = simplex_etf(fixed, out_dim)
        self.register_buffer("fixed", centres)
        self.learned = nn.Parameter(0.01 * torch.randn(count - fixed, centres.shape[1]))
        self.bias = nn.Parameter(torch.zeros(count)) if kind == "linear" else None
        self.register_buffer("unseen_mask", torch.zeros(classes + 1, dtype=torch.bool))

    @property
    def centres(self) -> Tensor:
        """The centre of each class, and then those of background."""
        return torch.cat([self.fixed, F.normalize(self.learned) if self.kind == "online" else self.learned])

    def merge_backgrounds(self, by_centre: Tensor) -> Tensor:
        """Return (R, N) values from one for each centre: of several backgrounds, the largest counts."""
        return torch.cat([by_centre[..., : self.classes], by_centre[..., self.classes :].amax(-1, keepdim=True)], -1)

    def forward(self, projected: Tensor) -> Tensor:
        """Return the (R, N) logits of projected features."""
        if self.kind == "cosine":
            logits = COSINE_SCALE * cosines(projected, self.centres)
        else:
            logits = F.linear(projected, self.centres, self.bias)
        return self.merge_backgrounds(logits.float()).masked_fill(self.unseen_mask, UNSEEN_LOGIT)


class RoIHead(nn.Module):
    """Pooled features to class logits and box deltas. Box regression reads the feature before it is projected."""

    def __init__(
        self,
        trunk: nn.Sequential,
        dim: int,
        classifier: Classifier,
        *,
        boxes_by_class: bool = False,
        embed_layers: int = 0,
        shared_feature: bool = False,
        sigmoid: bool = False,
    ) -> None:
        super().__init__()
        self.trunk, self.classifier, self.embed_layers = trunk, classifier, embed_layers
        self.shared_feature, self.sigmoid = shared_feature, sigmoid
        self.embed_dim: int = dim if embed_layers else next(trunk.parameters()).shape[1]
        box_dim = classifier.fixed.shape[1] if shared_feature else dim
        self.box = nn.Linear(box_dim, 4 * (classifier.classes if boxes_by_class else 1))
        nn.init.normal_(self.box.weight, std=0.001)
        nn.init.zeros_(self.box.bias)

    def forward(self, features: Tensor, dropout: float = 0.0, generator: torch.Generator | None = None) -> HeadOutput:
        """Take pooled features. `dropout` applies before the classifier alone, as in DeFRCN."""
        x = self.trunk(features)
        kept = x * torch.empty_like(x).bernoulli_(1 - dropout, generator=generator) / (1 - dropout) if dropout else x
        projected = self.classifier.projector(kept)
        deltas = self.box(projected if self.shared_feature else x).float().unflatten(-1, (-1, 4))
        return HeadOutput(self.classifier(projected), deltas, projected)

    def embed(self, features: Tensor) -> Tensor:
        """Return the short vector for each RoI that the replay buffer stores: the trunk's first `embed_layers`."""
        return self.trunk[: self.embed_layers](features).float()

    def project(self, embeddings: Tensor) -> Tensor:
        """Return the classifier's input for the output of `embed`."""
        return self.classifier.projector(self.trunk[self.embed_layers :](embeddings))

    def probabilities(self, logits: Tensor) -> Tensor:
        """Return (R, C) scores. No margin applies here."""
        return (logits.sigmoid() if self.sigmoid else logits.softmax(dim=-1))[..., :-1]
