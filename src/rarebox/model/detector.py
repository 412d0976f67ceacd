"""The detection pipeline, the same for every preset. B: images. K: RoIs. C: classes.

Nothing here branches on a tensor's values, so that it exports to ONNX. Only the number of RoIs depends on the image.
"""

import copy
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor, nn

from rarebox.model.box_ops import apply_deltas, clip_boxes
from rarebox.model.incremental_head import IncrementalHead
from rarebox.model.interfaces import Backbone, Pooler, Proposer
from rarebox.model.nms import PaddedDetections, PostprocessConfig, batched_nms, top_candidates
from rarebox.model.refiner import BoxRefiner
from rarebox.model.roi_head import RoIHead

BASE_HEAD_BONUS = 0.1  # Retentive R-CNN: how much the base head's boxes are preferred in NMS

BackboneT = TypeVar("BackboneT", bound=Backbone)
ProposerT = TypeVar("ProposerT", bound=Proposer)
PoolerT = TypeVar("PoolerT", bound=Pooler)


class Detector(nn.Module, Generic[BackboneT, ProposerT, PoolerT]):
    """A two-stage detector: backbone, proposer, RoI pooling, RoI heads and NMS."""

    class_map: Tensor | None  # after `edit`: 1 where a class of the trained head (row) counts for one of the card's

    def __init__(
        self, backbone: BackboneT, proposer: ProposerT, pooler: PoolerT, head: RoIHead, postprocess: PostprocessConfig
    ) -> None:
        super().__init__()
        self.backbone, self.proposer, self.pooler, self.head = backbone, proposer, pooler, head
        self.postprocess = postprocess
        self.register_buffer("class_map", None)
        self.base_head: RoIHead | None = None
        self.incremental_head: IncrementalHead | None = None
        self.refiner: BoxRefiner | None = None  # a `Model` runs it last, on the image's own pixels

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return self.head.box.weight.device

    def add_retentive_head(self) -> nn.Module:
        """Keep a frozen copy of the head, as Retentive R-CNN does, and return the proposer's new objectness layer."""
        self.base_head = copy.deepcopy(self.head)
        return self.proposer.add_tuned_objectness()

    def class_probabilities(self, logits: Tensor) -> Tensor:
        """Return the trained head's probabilities for the card's classes. Those of merged classes add up."""
        probabilities = self.head.probabilities(logits)
        return probabilities if self.class_map is None else (probabilities @ self.class_map).clamp(max=1)

    def forward(self, pixels: Tensor) -> PaddedDetections:
        """Detect in (B, H, W, 3) pixels from 0 to 255."""
        return self.detect(self.backbone(pixels), (pixels.shape[1], pixels.shape[2]))

    def detect(self, features: Any, size_hw: tuple[int, int]) -> PaddedDetections:
        """Detect in the backbone's features of images of that size. All heads' boxes meet in one NMS."""
        config = self.postprocess
        boxes, objectness, own = self.proposer.propose(features, size_hw, config.proposals, config.detections)
        pooled, boxes, objectness = self.pooler(features, boxes), boxes[:, :, None], objectness[..., None]
        added = self.incremental_head(self.head.embed(pooled)) if self.incremental_head else None
        factors = (objectness if added is None else objectness * added.base_score_scale).narrow(1, 0, own)
        count = config.candidates + (own - config.proposals)

        def candidates(head: RoIHead) -> PaddedDetections:
            logits, deltas, _ = head(pooled.narrow(1, 0, own))
            if self.class_map is not None and deltas.shape[2] > 1:
                deltas = deltas[:, :, self.class_map.argmax(dim=0)]
            return top_candidates(
                apply_deltas(boxes.narrow(1, 0, own), deltas), self.class_probabilities(logits) * factors, count
            )

        lists = [(candidates(self.head), 0.0)]
        if self.base_head is not None:
            lists.append((candidates(self.base_head), BASE_HEAD_BONUS))
        if added is not None:
            lists.append((top_candidates(apply_deltas(boxes, added.deltas), added.scores * objectness, count), 0.0))
        boxes, scores, classes = (torch.cat(parts, dim=1) for parts in zip(*(one for one, _ in lists), strict=True))
        priority = torch.cat([one.scores + bonus for one, bonus in lists], dim=1)
        found = PaddedDetections(clip_boxes(boxes, size_hw[1], size_hw[0]), scores, classes)
        return batched_nms(found, priority, config, cast(int, torch.sym_min(own, config.detections)))
