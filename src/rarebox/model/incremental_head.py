"""The second RoI head, which `add` trains beside the first without changing it.

B: images. K: RoIs. T: classes that `train` knew. A: classes to which `add` gave boxes. C: all classes.
Logit layout: [T trained classes, A added classes, hard negative, not an added class, background].
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rarebox.model.roi_head import Classifier, RoIHead, mlp_trunk

# The last three logits, counted from the end so that they keep their labels as classes are added.
HARD_NEGATIVE = -3  # a false positive of the trained head
NOT_ADDED_CLASS = -2
BACKGROUND = -1
EXTRA_LOGITS = 3


class IncrementalOutput(NamedTuple):
    """The scores of the added classes, and what they leave of the trained head's."""

    scores: Tensor  # (B, K, C)
    deltas: Tensor  # (B, K, 1, 4)
    base_score_scale: Tensor  # (B, K, 1)


class IncrementalHead(nn.Module):
    """A small head with a simplex ETF over all classes, which is built anew whenever one is added.

    Only its probabilities for the added classes and for hard negatives take effect. They scale down the scores of the
    trained head, whose softmax never gains a logit.
    """

    centre: Tensor
    columns: Tensor

    def __init__(self, dim: int, hidden_dim: int, trained: int, added: Sequence[int]) -> None:
        super().__init__()
        self.trained, self.classes = trained, max([trained, *(number + 1 for number in added)])
        classifier = Classifier(hidden_dim, trained + len(added) + EXTRA_LOGITS - 1, "etf")
        self.head = RoIHead(mlp_trunk(dim, hidden_dim), hidden_dim, classifier)
        self.register_buffer("centre", torch.zeros(dim))
        self.register_buffer("columns", torch.eye(self.classes)[list(added)])

    def normalise(self, embeddings: Tensor) -> Tensor:
        """Return RoI embeddings centred, and scaled to a mean square of 1."""
        return F.normalize(embeddings.float() - self.centre, dim=-1) * self.centre.shape[0] ** 0.5

    def forward(self, embeddings: Tensor) -> IncrementalOutput:
        """Take the (B, K, D) output of `RoIHead.embed`."""
        output = self.head(self.normalise(embeddings))
        probabilities = output.logits.softmax(dim=-1)
        added, hard_negative = probabilities[..., self.trained : HARD_NEGATIVE], probabilities[..., HARD_NEGATIVE, None]
        # Cubed, so that a class learned from five boxes takes from a common one only when it is sure.
        scale = 1 - added.sum(dim=-1, keepdim=True) ** 3 - hard_negative
        return IncrementalOutput(added @ self.columns, output.deltas, scale.clamp(min=0))
