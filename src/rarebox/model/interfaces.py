"""The three parts of a detector that come before its RoI head. B: images. K: RoIs. D: feature dimensions.

The backbone's features may have any form that the proposer and the pooler of the same architecture read.
"""

from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn


class Proposals(NamedTuple):
    """The RoIs of a batch."""

    boxes: Tensor  # (B, K, 4)
    objectness: Tensor  # (B, K) factors for their scores
    own: int  # how many, from the first, are for every class. The others are for added classes alone.


class Backbone(Protocol):
    """Turns pixels into features."""

    size_multiple: int  # an input's height and width must be multiples of this

    def __call__(self, pixels: Tensor) -> Any:
        """Return the features of (B, H, W, 3) pixels from 0 to 255."""


class Proposer(Protocol):
    """Finds boxes that may hold an object of any class."""

    def propose(self, features: Any, size_hw: tuple[int, int], min_count: int, max_count: int) -> Proposals:
        """Return at least `min_count` proposals, and up to `max_count` if an image is crowded."""

    def add_tuned_objectness(self) -> nn.Module:
        """Add and return Retentive R-CNN's second objectness layer. In prediction the larger of the two counts."""

    def reset_novel_proposer(self, wanted: bool) -> None:
        """Start afresh, or drop, the copy of itself that this proposer tunes for added classes, if it has one."""


class Pooler(Protocol):
    """Turns boxes into feature vectors."""

    def __call__(self, features: Any, boxes: Tensor) -> Tensor:
        """Return the (B, K, D) input of the RoI head for (B, K, 4) boxes."""
