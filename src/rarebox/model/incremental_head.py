"""The second RoI head, which `add` trains beside the first without changing it.

B: images. K: RoIs. T: classes that `train` knew. C: all classes. N: logits, with background last.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rarebox.model.roi_head import Classifier, RoIHead, mlp_trunk

NO_VETO = -20.0  # a logit


class IncrementalOutput(NamedTuple):
    """The scores of the added classes, and what they leave of the trained head's."""

    scores: Tensor  # (B, K, C)
    deltas: Tensor  # (B, K, 1, 4)
    base_score_scale: Tensor  # (B, K, T)


class IncrementalHead(nn.Module):
    """A small head with a simplex ETF over all classes, which is built anew whenever one is added.

    Only the classes to which `add` gave boxes get scores from it. Those scale down the scores of the trained head,
    whose softmax never gains a logit. A linear veto for each trained class scales down that class's false positives.
    """

    centre: Tensor
    columns: Tensor  # (N, C) 1 where a logit gives an added class's score
    veto_all: Tensor  # (N,) 1 for a logit that scales down every trained class, which only migrated models have

    def __init__(
        self, dim: int, hidden_dim: int, trained: int, classes: int, added: Sequence[int], extra_logits: int = 0
    ) -> None:
        super().__init__()
        self.head = RoIHead(
            mlp_trunk(dim, hidden_dim), hidden_dim, Classifier(hidden_dim, classes + extra_logits, "etf")
        )
        self.veto = nn.Linear(dim, trained)
        self.reset_vetoes(trained)
        self.register_buffer("centre", torch.zeros(dim))
        self.register_buffer("columns", torch.zeros(classes + extra_logits + 1, classes))
        self.register_buffer("veto_all", torch.zeros(len(self.columns)))
        self.columns[list(added), list(added)] = 1

    def reset_vetoes(self, trained: int) -> None:
        """Give each of that many trained classes a veto that never applies."""
        self.veto.weight = nn.Parameter(torch.zeros(trained, self.veto.in_features), requires_grad=False)
        self.veto.bias = nn.Parameter(torch.full((trained,), NO_VETO), requires_grad=False)

    def normalise(self, embeddings: Tensor) -> Tensor:
        """Return RoI embeddings centred, and scaled to a mean square of 1."""
        return F.normalize(embeddings.float() - self.centre, dim=-1) * self.centre.shape[0] ** 0.5

    def forward(self, embeddings: Tensor) -> IncrementalOutput:
        """Take the (B, K, D) output of `RoIHead.embed`."""
        inputs = self.normalise(embeddings)
        output = self.head(inputs)
        probabilities = output.logits.softmax(dim=-1)
        scores = probabilities @ self.columns
        # Cubed, so that a class learned from five boxes takes from a common one only when it is sure.
        left = (1 - scores.sum(dim=-1, keepdim=True) ** 3 - probabilities @ self.veto_all[:, None]).clamp(min=0)
        return IncrementalOutput(scores, output.deltas, left * (-self.veto(inputs)).sigmoid())
