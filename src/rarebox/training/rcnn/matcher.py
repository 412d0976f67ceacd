"""Which anchors and regions a step teaches, for a whole batch at once and in fixed shapes.

B: images. K: candidates. G: objects. I: ignored boxes. S: drawn candidates. Empty boxes pad G and I.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rarebox.model.box_ops import pairwise_ioa, pairwise_iou

BOXES_AT_ONCE = 16  # a table of every anchor against thousands of boxes would not fit in memory
IGNORED_SHARE = 0.5


class Matches(NamedTuple):
    nearest: Tensor  # (B, K) the number of the object of highest IoU
    is_object: Tensor  # (B, K)
    is_background: Tensor  # (B, K)


def match(
    candidates: Tensor, objects: Tensor, ignored: Tensor, thresholds: tuple[float, float], *, closest: bool = False
) -> Matches:
    """Call (B or 1, K, 4) candidates background under the first IoU, and objects from the second.

    With `closest`, each object's best candidates count whatever their IoU. Nothing on an ignored box is background.
    """
    overlap = candidates.new_zeros(len(objects), candidates.shape[1])
    nearest = torch.zeros_like(overlap, dtype=torch.long)
    is_best, spared = torch.zeros_like(overlap, dtype=torch.bool), torch.zeros_like(overlap, dtype=torch.bool)
    for first in range(0, objects.shape[1], BOXES_AT_ONCE):
        table = pairwise_iou(objects[:, first : first + BOXES_AT_ONCE], candidates)
        highest, which = table.max(dim=1)
        nearest, overlap = torch.where(highest > overlap, first + which, nearest), overlap.maximum(highest)
        if closest:
            is_best |= (table >= table.amax(dim=2, keepdim=True).clamp(min=1e-9)).any(dim=1)
    for first in range(0, ignored.shape[1], BOXES_AT_ONCE):
        some = ignored[:, first : first + BOXES_AT_ONCE]
        on_it = (pairwise_ioa(candidates, some) >= IGNORED_SHARE) | (pairwise_iou(candidates, some) >= thresholds[0])
        spared |= on_it.any(dim=2)
    is_object = is_best | (overlap >= thresholds[1])
    return Matches(nearest, is_object, (overlap < thresholds[0]) & ~is_object & ~spared)


def draw(is_object: Tensor, is_background: Tensor, count: int, object_share: float) -> tuple[Tensor, Tensor]:
    """Return the (B, S) numbers of random candidates, objects up to their share, and whether each place is filled."""
    luck, count = torch.rand(is_object.shape, device=is_object.device), min(count, is_object.shape[1])
    object_luck, objects = torch.where(is_object, luck, -1.0).topk(max(1, int(count * object_share)))
    urgency = torch.where(is_background, luck, -1.0).scatter_add(1, objects, 3.0 * (object_luck >= 0))
    urgency, chosen = urgency.topk(count)
    return chosen, urgency >= 0


def spread(filled: Tensor) -> Tensor:
    """Return as many row numbers as there are flags, spread evenly over the rows whose flag is set."""
    places = torch.arange(len(filled), device=filled.device) * filled.sum() // len(filled)
    return (~filled).byte().argsort(stable=True)[places]
