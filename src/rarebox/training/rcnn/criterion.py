"""What a stage asks of the whole detector. B: images. S: anchors or regions drawn from each."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rarebox.config.methods import Stage
from rarebox.model.box_ops import area, batched_gather, encode_deltas
from rarebox.model.detector import Detector
from rarebox.model.rcnn.fpn import Pyramid
from rarebox.model.rcnn.rpn import DELTA_WEIGHTS, RATIOS, anchors_of
from rarebox.training.rcnn.batches import MicroBatch
from rarebox.training.rcnn.matcher import draw, match, spread
from rarebox.training.rcnn.mpsr import LEVELS_BY_SIDE
from rarebox.training.roi.criterion import ClassCounts, HeadCriterion, RoIBatch

ANCHORS, ANCHOR_OBJECT_SHARE, ANCHOR_IOUS = 256, 0.5, (0.3, 0.7)
REGION_OBJECT_SHARE, REGION_IOUS = 0.25, (0.5, 0.5)
CLOSEUP_CLASS_WEIGHT = 0.1


def central_anchors(pyramid: Pyramid, level: int) -> Tensor:
    """Return the (B, S) numbers of the anchors of the 2×2 cells in the middle of a square level."""
    side, device = pyramid.grids[level][0], pyramid.cells.device
    middle = torch.arange(max(0, side // 2 - 1), side // 2 + 1, device=device)
    cells = sum(pyramid.counts[:level]) + (middle[:, None] * side + middle).flatten()
    anchors = cells[:, None] * len(RATIOS) + torch.arange(len(RATIOS), device=device)
    return anchors.flatten().expand(len(pyramid.cells), -1)


class DetectorCriterion(nn.Module):
    """Maps a part of a batch to named losses. Making one sets which of the detector's parameters learn."""

    def __init__(self, detector: Detector, stage: Stage, counts: ClassCounts, regions: int) -> None:
        super().__init__()
        self.stage, self.regions = stage, regions
        self.backbone: Any = detector.backbone
        self.proposer: Any = detector.proposer
        self.pooler: Any = detector.pooler
        for module in (self.backbone, self.proposer, self.pooler):
            module.requires_grad_(stage.trains == "everything")
        self.backbone.resnet.fix_early_layers()
        if stage.trains == "second head":
            detector.retain().requires_grad_(True)
        if stage.gradient_scales is not None:
            self.proposer.entry.gradient_scale, self.pooler.entry.gradient_scale = stage.gradient_scales
        self.of_head = HeadCriterion(detector.head, stage, counts, detector.retained)

    def _proposer_losses(self, pyramid: Pyramid, part: MicroBatch) -> dict[str, Tensor]:
        anchors = anchors_of(pyramid)
        matches = match(anchors[None], part.boxes, part.ignored, ANCHOR_IOUS, closest=True)
        chosen, filled = draw(matches.is_object, matches.is_background, ANCHORS, ANCHOR_OBJECT_SHARE)
        is_object = matches.is_object.gather(1, chosen) & filled
        wanted = encode_deltas(
            anchors[chosen], batched_gather(part.boxes, matches.nearest.gather(1, chosen)), DELTA_WEIGHTS
        )
        logits, deltas = self.proposer.at(pyramid, chosen)
        objectness = F.binary_cross_entropy_with_logits(logits, is_object.float(), filled.float(), reduction="sum")
        box = ((deltas - wanted).abs().sum(dim=-1) * is_object).sum()
        return {"objectness": objectness / (ANCHORS * len(chosen)), "proposal box": box / (ANCHORS * len(chosen))}

    def _head_losses(self, pyramid: Pyramid, part: MicroBatch) -> dict[str, Tensor]:
        candidates = torch.cat([self.proposer.propose(pyramid, part.sizes_wh)[0], part.boxes], dim=1)
        matches = match(candidates, part.boxes, part.ignored, REGION_IOUS)
        is_background = matches.is_background & (area(candidates) > 0)
        chosen, filled = draw(matches.is_object, is_background, self.regions, REGION_OBJECT_SHARE)
        boxes, nearest = batched_gather(candidates, chosen), matches.nearest.gather(1, chosen)
        is_object = matches.is_object.gather(1, chosen)
        labels = torch.where(is_object, part.labels.gather(1, nearest), self.of_head.head.classifier.classes)
        columns = (
            self.pooler(pyramid, boxes),
            labels,
            encode_deltas(boxes, batched_gather(part.boxes, nearest)),
            is_object,
        )
        # Where an image has too few regions, others stand in for them, so that the count stays fixed.
        rows = spread(filled.flatten())
        features, labels, deltas, is_object = (column.flatten(0, 1).index_select(0, rows) for column in columns)
        losses = self.of_head(RoIBatch(features, labels, deltas, is_object.float()))
        return {name: loss.float() * filled.any() for name, loss in losses.items()}

    def _closeup_losses(self, part: MicroBatch) -> dict[str, Tensor]:
        objectness = classes = part.boxes.new_zeros(())
        if part.closeups is not None:
            labels = part.closeups.labels
            targets = F.one_hot(labels, len(self.of_head.prior)).float()
            for pixels in part.closeups.pixels:
                pyramid, side = self.backbone(pixels), pixels.shape[1]
                anchor_level, region_level = LEVELS_BY_SIDE[side]
                logits, _ = self.proposer.at(pyramid, central_anchors(pyramid, anchor_level))
                objectness = objectness + F.softplus(-logits).sum() / (ANCHORS * len(part.pixels))
                whole = F.pad(targets.new_full((len(labels), 1, 2), side), (2, 0))
                features = self.pooler(pyramid, whole, torch.full_like(labels, region_level)[:, None])[:, 0]
                loss = self.of_head.class_loss(self.of_head.head(features), targets)
                classes = classes + CLOSEUP_CLASS_WEIGHT * loss / len(part.closeups.pixels)
        return {"close-up objectness": objectness, "close-up class": classes}

    def forward(self, part: MicroBatch) -> dict[str, Tensor]:
        part = part.to(self.of_head.prior.device)
        pyramid = self.backbone(part.pixels)
        losses = self._head_losses(pyramid, part)
        if self.stage.trains in ("everything", "second head"):
            losses |= self._proposer_losses(pyramid, part)
        if self.stage.object_pyramids:
            losses |= self._closeup_losses(part)
        return {name: loss * part.weight for name, loss in losses.items()}
