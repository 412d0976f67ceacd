"""Faster R-CNN's RPN and RoI losses, and MPSR's. B: images. S: anchors or RoIs sampled from each."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rarebox.config.methods import Stage
from rarebox.model.box_ops import area, batched_gather, encode_deltas
from rarebox.model.build import FasterRCNN
from rarebox.model.rcnn.fpn import GradientDecoupledLayer, Pyramid
from rarebox.model.rcnn.rpn import DELTA_WEIGHTS, anchors_of
from rarebox.training.rcnn.batches import MicroBatch
from rarebox.training.rcnn.matcher import fill_empty_slots, match, sample_pos_neg
from rarebox.training.rcnn.mpsr import LEVELS_BY_SIDE
from rarebox.training.roi.criterion import ClassCounts, HeadCriterion, RoIBatch

ANCHORS, ANCHOR_OBJECT_FRACTION, ANCHOR_IOUS = 256, 0.5, (0.3, 0.7)
ROI_OBJECT_FRACTION, ROI_IOUS = 0.25, (0.5, 0.5)
MPSR_CLASS_WEIGHT = 0.1


def central_anchors(pyramid: Pyramid, level: int, cell_anchors: int) -> Tensor:
    """Return the (B, S) numbers of the anchors of the 2×2 cells in the middle of a square level."""
    side, device = pyramid.grids[level][0], pyramid.cells.device
    middle = torch.arange(max(0, side // 2 - 1), side // 2 + 1, device=device)
    cells = sum(pyramid.counts[:level]) + (middle[:, None] * side + middle).flatten()
    anchors = cells[:, None] * cell_anchors + torch.arange(cell_anchors, device=device)
    return anchors.flatten().expand(len(pyramid.cells), -1)


class DetectorCriterion(nn.Module):
    """All losses of one stage. Constructing it also freezes the layers that the stage does not train."""

    def __init__(
        self,
        detector: FasterRCNN,
        stage: Stage,
        counts: ClassCounts,
        rois_per_image: int,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self.stage, self.rois_per_image, self.generator = stage, rois_per_image, generator
        self.backbone = detector.backbone
        self.proposer = detector.proposer
        self.pooler = detector.pooler
        for module in (self.backbone, self.proposer, self.pooler):
            module.requires_grad_(stage.trains == "everything")
        self.backbone.resnet.freeze_early_layers()
        if stage.trains == "second head":
            detector.add_retentive_head().requires_grad_(True)
        if stage.gradient_scales is not None:
            for layer, scale in zip((self.proposer.entry, self.pooler.entry), stage.gradient_scales, strict=True):
                cast(GradientDecoupledLayer, layer).gradient_scale = scale
        self.head_criterion = HeadCriterion(detector.head, stage, counts, generator, detector.base_head)

    def _proposer_losses(self, pyramid: Pyramid, batch: MicroBatch) -> dict[str, Tensor]:
        anchors = anchors_of(pyramid, self.proposer.spec)
        matches = match(anchors[None], batch.boxes, batch.ignored, ANCHOR_IOUS, allow_low_quality=True)
        chosen, filled = sample_pos_neg(
            matches.is_object, matches.is_background, ANCHORS, ANCHOR_OBJECT_FRACTION, self.generator
        )
        is_object = matches.is_object.gather(1, chosen) & filled
        wanted = encode_deltas(
            anchors[chosen], batched_gather(batch.boxes, matches.nearest.gather(1, chosen)), DELTA_WEIGHTS
        )
        logits, deltas = self.proposer.forward_at_anchors(pyramid, chosen)
        objectness = F.binary_cross_entropy_with_logits(logits, is_object.float(), filled.float(), reduction="sum")
        box = ((deltas - wanted).abs().sum(dim=-1) * is_object).sum()
        return {"objectness": objectness / (ANCHORS * len(chosen)), "proposal box": box / (ANCHORS * len(chosen))}

    def _head_losses(self, pyramid: Pyramid, batch: MicroBatch) -> dict[str, Tensor]:
        candidates = torch.cat([self.proposer.top_proposals(pyramid, batch.sizes_wh)[0], batch.boxes], dim=1)
        matches = match(candidates, batch.boxes, batch.ignored, ROI_IOUS)
        is_background = matches.is_background & (area(candidates) > 0)
        chosen, filled = sample_pos_neg(
            matches.is_object, is_background, self.rois_per_image, ROI_OBJECT_FRACTION, self.generator
        )
        boxes, nearest = batched_gather(candidates, chosen), matches.nearest.gather(1, chosen)
        is_object = matches.is_object.gather(1, chosen)
        labels = torch.where(is_object, batch.labels.gather(1, nearest), self.head_criterion.head.classifier.classes)
        columns = (
            self.pooler(pyramid, boxes),
            labels,
            encode_deltas(boxes, batched_gather(batch.boxes, nearest)),
            is_object,
        )
        # Where an image has too few RoIs, others stand in for them, so that the count stays fixed.
        rows = fill_empty_slots(filled.flatten())
        features, labels, deltas, is_object = (column.flatten(0, 1).index_select(0, rows) for column in columns)
        losses = self.head_criterion(RoIBatch(features, labels, deltas, is_object.float()))
        return {name: loss.float() * filled.any() for name, loss in losses.items()}

    def _mpsr_losses(self, batch: MicroBatch) -> dict[str, Tensor]:
        objectness = classes = batch.boxes.new_zeros(())
        if batch.object_pyramids is not None:
            labels = batch.object_pyramids.labels
            targets = F.one_hot(labels, len(self.head_criterion.prior)).float()
            for pixels in batch.object_pyramids.pixels:
                pyramid, side = self.backbone(pixels), pixels.shape[1]
                anchor_level, region_level = LEVELS_BY_SIDE[side]
                logits, _ = self.proposer.forward_at_anchors(
                    pyramid, central_anchors(pyramid, anchor_level, self.proposer.cell_anchors)
                )
                objectness = objectness + F.softplus(-logits).sum() / (ANCHORS * len(batch.pixels))
                whole = F.pad(targets.new_full((len(labels), 1, 2), side), (2, 0))
                features = self.pooler(pyramid, whole, torch.full_like(labels, region_level)[:, None])[:, 0]
                loss = self.head_criterion.class_loss(self.head_criterion.head(features), targets)
                classes = classes + MPSR_CLASS_WEIGHT * loss / len(batch.object_pyramids.pixels)
        return {"close-up objectness": objectness, "close-up class": classes}

    def forward(self, batch: MicroBatch) -> dict[str, Tensor]:
        """Return the losses of a micro-batch by name."""
        batch = batch.to(self.head_criterion.prior.device)
        pyramid = self.backbone(batch.pixels)
        losses = self._head_losses(pyramid, batch)
        if self.stage.trains in ("everything", "second head"):
            losses |= self._proposer_losses(pyramid, batch)
        if self.stage.object_pyramids:
            losses |= self._mpsr_losses(batch)
        return {name: loss * batch.weight for name, loss in losses.items()}
