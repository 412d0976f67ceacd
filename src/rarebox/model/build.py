"""A preset's parts, put together."""

from pathlib import Path
from typing import Any

from torch import nn

from rarebox.config.methods import centres_of
from rarebox.config.settings import Settings
from rarebox.data.transforms import ResizeSpec
from rarebox.model.detector import Detector, PostprocessConfig
from rarebox.model.incremental_head import HIDDEN_WIDTH, IncrementalHead, small_trunk
from rarebox.model.pretrained import create_network
from rarebox.model.rcnn.fpn import ResNetFPN, c2_xavier_fill
from rarebox.model.rcnn.resnet import FrozenNormResNet
from rarebox.model.rcnn.roi_align import POOLED_WIDTH, MultiScaleRoIAlign
from rarebox.model.rcnn.rpn import PROPOSALS, RPN
from rarebox.model.roi_head import Classifier, RoIHead
from rarebox.model.vit.backbone import FrozenViT
from rarebox.model.vit.dense_proposer import DenseProposer
from rarebox.model.vit.roi_pool import MeanRoIPooler

TRUNK_WIDTH = 1024  # of the paper's head

FRAGMENTS = 0.55  # see `suppress`


def build_head(settings: Settings, classes: int, trunk: nn.Sequential, width: int) -> RoIHead:
    paper = settings.preset == "paper"
    classifier = Classifier(
        width,
        classes,
        centres_of(settings),
        backgrounds=settings.background_centres,
        learned_background=settings.learned_background,
    )
    return RoIHead(
        trunk,
        width,
        classifier,
        boxes_by_class=paper,
        embed_layers=len(trunk) if paper else 0,
        shared_feature=settings.shared_feature,
        sigmoid=settings.method == "acsl",
    )


def build_detector(settings: Settings, classes: int, backbone: dict[str, Any], weights: Path | None) -> Detector:
    """Return an untrained detector. Without `weights`, its backbone is random too."""
    assert settings.min_score is not None and settings.max_detections is not None
    most, network = settings.max_detections, create_network(backbone["architecture"], weights)
    if settings.preset == "paper":
        pyramid, decoupled = ResNetFPN(FrozenNormResNet(network, backbone)), settings.method == "defrcn"
        if weights is not None:
            pyramid.calibrate()
        first, second = (c2_xavier_fill(nn.Linear(width, TRUNK_WIDTH)) for width in (POOLED_WIDTH, TRUNK_WIDTH))
        head = build_head(settings, classes, nn.Sequential(first, nn.ReLU(), second, nn.ReLU()), TRUNK_WIDTH)
        selection = PostprocessConfig(PROPOSALS, min(max(2000, 10 * most), 4000), 0.0, settings.min_score, most)
        return Detector(pyramid, RPN(decoupled=decoupled), MultiScaleRoIAlign(decoupled=decoupled), head, selection)
    vit = FrozenViT(network, backbone)
    width = vit.width * len(vit.blocks)
    pooler = MeanRoIPooler(width, vit.patch)
    head = build_head(settings, classes, small_trunk(pooler.whitening.width), HIDDEN_WIDTH)
    selection = PostprocessConfig(max(most, 100), 3 * max(most, 100), FRAGMENTS, settings.min_score, most)
    return Detector(vit, DenseProposer(width, vit.patch), pooler, head, selection)


def build_incremental_head(detector: Detector, trained: int, added: list[int]) -> IncrementalHead:
    """Return an untrained addition for the classes with those numbers."""
    if isinstance(detector.proposer, DenseProposer):
        finder = detector.proposer.tunable_copy() if added else None
        return IncrementalHead(detector.pooler.whitening.width, trained, added, finder)
    return IncrementalHead(detector.head.width, trained, added, None)


def working_size(settings: Settings, detector: Detector) -> ResizeSpec:
    assert settings.image_size is not None
    if settings.preset == "paper":
        return ResizeSpec(settings.image_size, round(settings.image_size * 800 / 1333))
    return ResizeSpec(settings.image_size, multiple=detector.backbone.patch)
