"""From scored regions to detections, in fixed shapes. B: images. K: regions. C: classes. M: candidates."""

from typing import NamedTuple

import torch
from torch import Tensor

from rarebox.model.box_ops import area, batched_gather, pairwise_ioa, pairwise_iou

NMS_IOU = 0.5
NMS_ROUNDS = 8


class PaddedDetections(NamedTuple):
    boxes: Tensor  # (B, M, 4)
    scores: Tensor  # (B, M), and 0 where there is no box
    classes: Tensor  # (B, M)


def _comes_first(count: int, device: torch.device) -> Tensor:
    order = torch.arange(count, device=device)
    return order[None, :] < order[:, None]


def nms_keep_mask(clashes: Tensor) -> Tensor:
    """Return 1 for what greedy NMS keeps of (..., M) boxes, best first, given the (..., M, M) pairs that clash.

    Each round settles one more link of every chain of clashes, so only a chain longer than the rounds can differ.
    """
    beaten_by = (clashes & _comes_first(clashes.shape[-1], clashes.device)).float()
    kept = torch.ones_like(beaten_by[..., :1])
    for _ in range(NMS_ROUNDS):
        kept = (beaten_by @ kept < 0.5).float()
    return kept[..., 0]


def candidates(boxes: Tensor, scores: Tensor, count: int) -> PaddedDetections:
    """Return the best pairs of region and class, from (B, K, 1 or C, 4) boxes and (B, K, C) scores."""
    _, regions, classes = scores.shape
    best, pairs = scores.flatten(1).topk(min(count, regions * classes))
    return PaddedDetections(
        batched_gather(boxes.flatten(1, 2), pairs // classes if boxes.shape[2] == 1 else pairs), best, pairs % classes
    )


def _best(found: PaddedDetections, ranks: Tensor, count: int) -> PaddedDetections:
    order = ranks.topk(min(count, ranks.shape[1])).indices
    return PaddedDetections(
        batched_gather(found.boxes, order), found.scores.gather(1, order), found.classes.gather(1, order)
    )


def batched_nms(
    found: PaddedDetections, ranks: Tensor, *, fragments: float, min_score: float, count: int
) -> PaddedDetections:
    """Return the best detections after NMS within each class, in the order of `ranks`.

    A box loses up to the share `fragments` of its score by lying inside a better box of its class.
    """
    boxes, scores, classes = _best(found, ranks * (found.scores >= min_score), ranks.shape[1])
    alike = classes[:, :, None] == classes[:, None, :]
    scores = scores * nms_keep_mask(alike & (pairwise_iou(boxes, boxes) > NMS_IOU))
    if fragments:
        better = alike & _comes_first(scores.shape[1], scores.device) & (scores[:, None, :] > 0)
        scores = scores * (1 - fragments * (pairwise_ioa(boxes, boxes).square() * better).amax(dim=2))
    scores = scores * ((scores >= min_score) & (area(boxes) > 0))
    return _best(PaddedDetections(boxes, scores, classes), scores, count)
