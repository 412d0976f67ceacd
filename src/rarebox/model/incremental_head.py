"""What `add` learns. It stands beside the trained head, which it never changes.

B: images. K: regions. T: classes that `train` knew. A: classes to which `add` gave boxes. C: all classes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rarebox.model.roi_head import Classifier, RoIHead

HIDDEN_WIDTH = 256


def small_trunk(width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, HIDDEN_WIDTH), nn.ReLU())


class IncrementalOutput(NamedTuple):
    scores: Tensor  # (B, K, C)
    deltas: Tensor  # (B, K, 1, 4)
    left: Tensor  # (B, K, 1) the factor on the trained head's scores


class IncrementalHead(nn.Module):
    """A second head whose ETF is made anew, one size larger, whenever a class comes. So centres never run out.

    Its outcomes are the T trained classes, the A added ones, a corrected false alarm of the trained head, a region
    said to be no added class, and background. Only the added classes and the false alarm take effect, by scaling down
    the scores of the trained head, whose softmax never gains a logit.
    """

    centre: Tensor
    columns: Tensor

    def __init__(self, width: int, trained: int, added: Sequence[int], finder: nn.Module | None) -> None:
        super().__init__()
        self.trained, self.classes = trained, max([trained, *(number + 1 for number in added)])
        classifier = Classifier(HIDDEN_WIDTH, trained + len(added) + 2, "etf")
        self.head = RoIHead(small_trunk(width), HIDDEN_WIDTH, classifier)
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("columns", torch.eye(self.classes)[list(added)])
        # The proposer learned that unmarked objects are background, so added classes get a proposer of their own.
        self.finder = finder

    def inputs(self, described: Tensor) -> Tensor:
        return F.normalize(described.float() - self.centre, dim=-1) * self.centre.shape[0] ** 0.5

    def forward(self, described: Tensor) -> IncrementalOutput:
        output = self.head(self.inputs(described))
        beliefs = output.logits.softmax(dim=-1)
        added, false_alarm = beliefs[..., self.trained : -3], beliefs[..., -3:-2]
        # Cubed, so that a class learned from five boxes takes from a common one only when it is sure.
        left = 1 - added.sum(dim=-1, keepdim=True) ** 3 - false_alarm
        return IncrementalOutput(added @ self.columns, output.deltas, left.clamp(min=0))
