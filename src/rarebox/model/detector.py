"""The whole pipeline, the same for every preset. B: images. K: regions. C: classes.

Nothing here branches on a tensor's values and every count is fixed, so that it exports to ONNX.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rarebox.model.box_ops import apply_deltas, clip_boxes
from rarebox.model.incremental_head import IncrementalHead
from rarebox.model.nms import PaddedDetections, batched_nms, candidates
from rarebox.model.roi_head import RoIHead

RETAINED_BONUS = 0.1


@dataclass(frozen=True)
class PostprocessConfig:
    proposals: int
    candidates: int  # pairs of region and class that enter NMS
    fragments: float  # see `suppress`
    min_score: float
    detections: int


class Detector(nn.Module):
    """The backbone and the proposer differ between presets, and so does the pooler that joins them to the head.

    `backbone(pixels)` gives features of any form. `proposer.find(features, size_hw, count, finder)` gives (B, K, 4)
    boxes and (B, K) factors for their scores. `pooler(features, boxes)` gives the head's (B, K, D) input.
    """

    def __init__(self, backbone: Any, proposer: Any, pooler: Any, head: RoIHead, selection: PostprocessConfig) -> None:
        super().__init__()
        self.backbone, self.proposer, self.pooler, self.head = backbone, proposer, pooler, head
        self.selection = selection
        self.retained: RoIHead | None = None
        self.addition: IncrementalHead | None = None

    def retain(self) -> nn.Module:
        """Keep the head as it is beside the one to be tuned, and return the new objectness layer (Retentive R-CNN)."""
        self.retained = copy.deepcopy(self.head)
        layer: nn.Module = self.proposer.copy_objectness()
        return layer

    def forward(self, pixels: Tensor) -> PaddedDetections:
        """Detect in (B, H, W, 3) pixels from 0 to 255."""
        return self.detect(self.backbone(pixels), (pixels.shape[1], pixels.shape[2]))

    def detect(self, features: Any, size_hw: tuple[int, int]) -> PaddedDetections:
        return self.judge(*self.regions(features, size_hw), size_hw)

    def regions(self, features: Any, size_hw: tuple[int, int]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the proposals' boxes, their (B, K, 1) objectness and their pooled features."""
        finder = self.addition.finder if self.addition else None
        boxes, objectness = self.proposer.find(features, size_hw, self.selection.proposals, finder)
        return boxes, objectness[..., None], self.pooler(features, boxes)

    def judge(self, boxes: Tensor, objectness: Tensor, pooled: Tensor, size_hw: tuple[int, int]) -> PaddedDetections:
        selection, own = self.selection, self.selection.proposals
        added = self.addition(self.head.describe(pooled)) if self.addition else None

        lists, ranks = [], []
        for head in filter(None, (self.head, self.retained)):
            output = head(pooled[:, :own])
            placed, scores = apply_deltas(boxes[:, :own, None], output.deltas), head.probabilities(output.logits)
            if added is not None:
                scores = scores * added.left[:, :own]
            lists.append(candidates(placed, scores * objectness[:, :own], selection.candidates))
            ranks.append(lists[-1].scores + RETAINED_BONUS * (head is self.retained))
        if added is not None:
            placed = apply_deltas(boxes[:, :, None], added.deltas)
            lists.append(candidates(placed, added.scores * objectness, selection.candidates))
            ranks.append(lists[-1].scores)

        placed, scores, classes = (torch.cat(parts, dim=1) for parts in zip(*lists, strict=True))
        return batched_nms(
            PaddedDetections(clip_boxes(placed, size_hw[1], size_hw[0]), scores, classes),
            torch.cat(ranks, dim=1),
            fragments=selection.fragments,
            min_score=selection.min_score,
            count=selection.detections,
        )
