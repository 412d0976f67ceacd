"""A preset's parts, put together."""

from pathlib import Path
from typing import Any

from torch import nn

from rarebox.config.methods import centres_of
from rarebox.config.settings import Settings
from rarebox.data.transforms import WorkingSize
from rarebox.model.detector import Detector, Selection
from rarebox.model.incremental_head import HIDDEN_WIDTH, Addition, small_trunk
from rarebox.model.pretrained import create_network
from rarebox.model.rcnn.fpn import PyramidBackbone, xavier
from rarebox.model.rcnn.resnet import FrozenNormResNet
from rarebox.model.rcnn.roi_align import POOLED_WIDTH, AlignPooler
from rarebox.model.rcnn.rpn import PROPOSALS, RegionProposer
from rarebox.model.roi_head import Classifier, RegionHead
from rarebox.model.vit.backbone import FrozenViT
from rarebox.model.vit.dense_proposer import DenseProposer
from rarebox.model.vit.roi_pool import MeanPooler

TRUNK_WIDTH = 1024  # of the paper's head

FRAGMENTS = 0.55  # see `suppress`


def build_head(settings: Settings, classes: int, trunk: nn.Sequential, width: int) -> RegionHead:
    paper = settings.preset == "paper"
    classifier = Classifier(
        width,
        classes,
        centres_of(settings),
        backgrounds=settings.background_centres,
        learned_background=settings.learned_background,
    )
    return RegionHead(
        trunk,
        width,
        classifier,
        boxes_by_class=paper,
        describing_layers=len(trunk) if paper else 0,
        shared_feature=settings.shared_feature,
        sigmoid=settings.method == "acsl",
    )


def build_detector(settings: Settings, classes: int, backbone: dict[str, Any], weights: Path | None) -> Detector:
    """Return an untrained detector. Without `weights`, its backbone is random too."""
    assert settings.min_score is not None and settings.max_detections is not None
    most, network = settings.max_detections, create_network(backbone["architecture"], weights)
    if settings.preset == "paper":
        pyramid, decoupled = PyramidBackbone(FrozenNormResNet(network, backbone)), settings.method == "defrcn"
        if weights is not None:
            pyramid.calibrate()
        first, second = (xavier(nn.Linear(width, TRUNK_WIDTH)) for width in (POOLED_WIDTH, TRUNK_WIDTH))
        head = build_head(settings, classes, nn.Sequential(first, nn.ReLU(), second, nn.ReLU()), TRUNK_WIDTH)
        selection = Selection(PROPOSALS, min(max(2000, 10 * most), 4000), 0.0, settings.min_score, most)
        return Detector(pyramid, RegionProposer(decoupled=decoupled), AlignPooler(decoupled=decoupled), head, selection)
    vit = FrozenViT(network, backbone)
    width = vit.width * len(vit.blocks)
    pooler = MeanPooler(width, vit.patch)
    head = build_head(settings, classes, small_trunk(pooler.whitening.width), HIDDEN_WIDTH)
    selection = Selection(max(most, 100), 3 * max(most, 100), FRAGMENTS, settings.min_score, most)
    return Detector(vit, DenseProposer(width, vit.patch), pooler, head, selection)


def build_addition(detector: Detector, trained: int, added: list[int]) -> Addition:
    """Return an untrained addition for the classes with those numbers."""
    if isinstance(detector.proposer, DenseProposer):
        finder = detector.proposer.tunable_copy() if added else None
        return Addition(detector.pooler.whitening.width, trained, added, finder)
    return Addition(detector.head.width, trained, added, None)


def working_size(settings: Settings, detector: Detector) -> WorkingSize:
    assert settings.image_size is not None
    if settings.preset == "paper":
        return WorkingSize(settings.image_size, round(settings.image_size * 800 / 1333))
    return WorkingSize(settings.image_size, multiple=detector.backbone.patch)
