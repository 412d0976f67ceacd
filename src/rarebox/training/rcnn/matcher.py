"""Faster R-CNN's matcher and balanced positive/negative sampler, for a whole batch at once and in fixed shapes.

B: images. K: anchors or proposals. G: objects. I: ignored boxes. S: sampled candidates. Empty boxes pad G and I.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rarebox.model.box_ops import pairwise_ioa, pairwise_iou

BOXES_AT_ONCE = 16  # a table of every anchor against thousands of boxes would not fit in memory
IGNORED_IOA = 0.5


class Matches(NamedTuple):
    """What each candidate is matched to."""

    nearest: Tensor  # (B, K) the number of the object of highest IoU
    is_object: Tensor  # (B, K)
    is_background: Tensor  # (B, K)


def match(
    candidates: Tensor,
    objects: Tensor,
    ignored: Tensor,
    thresholds: tuple[float, float],
    *,
    allow_low_quality: bool = False,
) -> Matches:
    """Call (B or 1, K, 4) candidates background under the first IoU, and objects from the second.

    With `allow_low_quality`, each object's best candidates count whatever their IoU.
    Nothing on an ignored box is background.
    """
    overlap = candidates.new_zeros(len(objects), candidates.shape[1])
    nearest = torch.zeros_like(overlap, dtype=torch.long)
    is_best, spared = torch.zeros_like(overlap, dtype=torch.bool), torch.zeros_like(overlap, dtype=torch.bool)
    for first in range(0, objects.shape[1], BOXES_AT_ONCE):
        table = pairwise_iou(objects[:, first : first + BOXES_AT_ONCE], candidates)
        highest, which = table.max(dim=1)
        nearest, overlap = torch.where(highest > overlap, first + which, nearest), overlap.maximum(highest)
        if allow_low_quality:
            is_best |= (table >= table.amax(dim=2, keepdim=True).clamp(min=1e-9)).any(dim=1)
    for first in range(0, ignored.shape[1], BOXES_AT_ONCE):
        some = ignored[:, first : first + BOXES_AT_ONCE]
        on_it = (pairwise_ioa(candidates, some) >= IGNORED_IOA) | (pairwise_iou(candidates, some) >= thresholds[0])
        spared |= on_it.any(dim=2)
    is_object = is_best | (overlap >= thresholds[1])
    return Matches(nearest, is_object, (overlap < thresholds[0]) & ~is_object & ~spared)


def sample_pos_neg(
    is_object: Tensor,
    is_background: Tensor,
    count: int,
    object_fraction: float,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Return (B, S) indices of random candidates, objects up to their fraction, and whether each slot is filled."""
    keys, count = (
        torch.rand(is_object.shape, device=is_object.device, generator=generator),
        min(count, is_object.shape[1]),
    )
    object_keys, objects = torch.where(is_object, keys, -1.0).topk(max(1, int(count * object_fraction)))
    priority = torch.where(is_background, keys, -1.0).scatter_add(1, objects, 3.0 * (object_keys >= 0))
    priority, chosen = priority.topk(count)
    return chosen, priority >= 0


def fill_empty_slots(filled: Tensor) -> Tensor:
    """Return one row index for each flag, spread evenly over the rows whose flag is set."""
    places = torch.arange(len(filled), device=filled.device) * filled.sum() // len(filled)
    return (~filled).byte().argsort(stable=True)[places]
