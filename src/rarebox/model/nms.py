"""Non-maximum suppression in fixed shapes (Cluster-NMS). B: images. K: RoIs. C: classes. M: candidates."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rarebox.model.box_ops import area, batched_gather, pairwise_ioa, pairwise_iou

NMS_ROUNDS = 8


@dataclass(frozen=True)
class PostprocessConfig:
    """The limits that apply in prediction."""

    proposals: int  # in any image. A crowded one gets more, up to `detections`.
    candidates: int  # pairs of RoI and class that enter NMS
    nms_iou: float
    containment_penalty: float  # the share of its score that a box loses by lying inside a better box of its class
    min_score: float
    detections: int  # the most in an image


class PaddedDetections(NamedTuple):
    """The detections of a batch, the same number for every image."""

    boxes: Tensor  # (B, M, 4)
    scores: Tensor  # (B, M), and 0 where there is no box
    classes: Tensor  # (B, M)


def _comes_first(count: int, device: torch.device) -> Tensor:
    order = torch.arange(count, device=device)
    return order[None, :] < order[:, None]


def nms_keep_mask(overlaps: Tensor) -> Tensor:
    """Return 1 for what greedy NMS keeps of (..., M) boxes, best first, given the (..., M, M) pairs that overlap.

    Each round settles one more link of every chain of overlaps, so only a chain longer than the rounds can differ.
    """
    suppressed_by = (overlaps & _comes_first(overlaps.shape[-1], overlaps.device)).float()
    kept = torch.ones_like(suppressed_by[..., :1])
    for _ in range(NMS_ROUNDS):
        kept = (suppressed_by @ kept < 0.5).float()
    return kept[..., 0]


def top_candidates(boxes: Tensor, scores: Tensor, count: int) -> PaddedDetections:
    """Return the best pairs of RoI and class, from (B, K, 1 or C, 4) boxes and (B, K, C) scores."""
    _, rois, classes = scores.shape
    best, pairs = scores.flatten(1).topk(torch.sym_min(count, rois * classes))
    rows = pairs // classes if boxes.shape[2] == 1 else pairs
    return PaddedDetections(batched_gather(boxes.flatten(1, 2), rows), best, pairs % classes)


def _top(found: PaddedDetections, priority: Tensor, count: int) -> PaddedDetections:
    order = priority.topk(torch.sym_min(count, priority.shape[1])).indices
    return PaddedDetections(
        batched_gather(found.boxes, order), found.scores.gather(1, order), found.classes.gather(1, order)
    )


def batched_nms(found: PaddedDetections, priority: Tensor, config: PostprocessConfig, count: int) -> PaddedDetections:
    """Return the `count` best boxes after NMS within each class. Of two that overlap, the higher priority stays."""
    boxes, scores, classes = _top(found, priority * (found.scores >= config.min_score), priority.shape[1])
    same_class = classes[:, :, None] == classes[:, None, :]
    scores = scores * nms_keep_mask(same_class & (pairwise_iou(boxes, boxes) > config.nms_iou))
    if config.containment_penalty:
        better = same_class & _comes_first(scores.shape[1], scores.device) & (scores[:, None, :] > 0)
        scores = scores * (1 - config.containment_penalty * (pairwise_ioa(boxes, boxes).square() * better).amax(dim=2))
    scores = scores * ((scores >= config.min_score) & (area(boxes) > 0))
    return _top(PaddedDetections(boxes, scores, classes), scores, count)
