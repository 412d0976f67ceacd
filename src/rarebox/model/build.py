"""Builds the modules that a model card describes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rarebox.config.architecture import Architecture, RCNNArchitecture, RefinerArchitecture, ViTArchitecture
from rarebox.config.model_card import ModelCard
from rarebox.config.settings import ResolvedSettings
from rarebox.model.allocator import reuse_freed_memory
from rarebox.model.detector import Detector
from rarebox.model.incremental_head import IncrementalHead
from rarebox.model.nms import PostprocessConfig
from rarebox.model.pretrained import create_network
from rarebox.model.rcnn.fpn import ResNetFPN, c2_xavier_fill
from rarebox.model.rcnn.resnet import FrozenNormResNet
from rarebox.model.rcnn.roi_align import MultiScaleRoIAlign
from rarebox.model.rcnn.rpn import RPN
from rarebox.model.refiner import BoxRefiner
from rarebox.model.roi_head import Classifier, RoIHead, mlp_trunk
from rarebox.model.vit.backbone import FrozenViT
from rarebox.model.vit.dense_proposer import DenseProposer
from rarebox.model.vit.roi_pool import MeanRoIPooler

ViTDetector = Detector[FrozenViT, DenseProposer, MeanRoIPooler]
FasterRCNN = Detector[ResNetFPN, RPN, MultiScaleRoIAlign]


def _head(settings: ResolvedSettings, classes: int, trunk: nn.Sequential, dim: int, **options: Any) -> RoIHead:
    backgrounds, learned = settings.background_centres, settings.learned_background
    classifier = Classifier(dim, classes, settings.centres, backgrounds=backgrounds, learned_background=learned)
    sigmoid = settings.method == "acsl"
    return RoIHead(trunk, dim, classifier, shared_feature=settings.shared_feature, sigmoid=sigmoid, **options)


def _vit_backbone(spec: ViTArchitecture, description: dict[str, Any], weights: Path | None) -> FrozenViT:
    return FrozenViT(create_network(description["architecture"], weights, any_size=True), description, spec)


def _vit_detector(spec: ViTArchitecture, settings: ResolvedSettings, classes: int, vit: FrozenViT) -> ViTDetector:
    dim, proposals = vit.dim * len(vit.blocks), spec.min_proposals
    pooler = MeanRoIPooler(dim, vit.patch, spec)
    head = _head(settings, classes, mlp_trunk(pooler.whitening.out_dim, spec.head_dim), spec.head_dim)
    limits = spec.nms_iou, spec.containment_penalty, settings.min_score, settings.max_detections
    proposer = DenseProposer(dim, vit.patch, spec)
    return Detector(vit, proposer, pooler, head, PostprocessConfig(proposals, 3 * proposals, *limits))


def _rcnn_backbone(spec: RCNNArchitecture, description: dict[str, Any], weights: Path | None) -> ResNetFPN:
    resnet = FrozenNormResNet(create_network(description["architecture"], weights), description)
    backbone = ResNetFPN(resnet, spec.fpn_channels)
    if weights is not None:
        backbone.calibrate()
    return backbone


def _faster_rcnn(spec: RCNNArchitecture, settings: ResolvedSettings, classes: int, backbone: ResNetFPN) -> FasterRCNN:
    dims, decoupled = (spec.roi_bins**2 * spec.fpn_channels, spec.head_dim), settings.method == "defrcn"
    first, second = (c2_xavier_fill(nn.Linear(dim, spec.head_dim)) for dim in dims)
    trunk = nn.Sequential(first, nn.ReLU(), second, nn.ReLU())
    head = _head(settings, classes, trunk, spec.head_dim, boxes_by_class=True, embed_layers=len(trunk))
    limits = PostprocessConfig(
        spec.proposals, spec.candidates, spec.nms_iou, 0.0, settings.min_score, settings.max_detections
    )
    return Detector(
        backbone, RPN(spec, decoupled=decoupled), MultiScaleRoIAlign(spec, decoupled=decoupled), head, limits
    )


_BUILDERS: dict[type, tuple[Callable, Callable]] = {
    ViTArchitecture: (_vit_backbone, _vit_detector),
    RCNNArchitecture: (_rcnn_backbone, _faster_rcnn),
}


def build_backbone(spec: Architecture, description: dict[str, Any], weights: Path | None) -> Any:
    """Return the `Backbone` that `describe_backbone` described, with random weights if none are given."""
    reuse_freed_memory()
    return _BUILDERS[type(spec)][0](spec, description, weights)


def build_refiner(
    spec: RefinerArchitecture, classes: int, description: dict[str, Any], weights: Path | None
) -> BoxRefiner:
    """Return an untrained refiner on the ResNet that `describe_backbone` described."""
    return BoxRefiner(create_network(spec.network, weights), description, spec, classes)


def build_detector(card: ModelCard, backbone: Any) -> Detector:
    """Return an untrained detector on that backbone, with every head that the card lists."""
    spec = card.architecture
    detector = _BUILDERS[type(spec)][1](
        spec, card.resolved_settings, spec.head_classes or card.trained_classes, backbone
    )
    if spec.head_classes:
        detector.class_map = torch.zeros(spec.head_classes, card.trained_classes)
    if spec.has_base_head:
        detector.add_retentive_head()
    if spec.has_incremental_head:
        reset_incremental_parts(detector, card)
    if spec.refiner:  # of the backbone's description it takes only a normalisation, which its weights replace
        detector.refiner = build_refiner(spec.refiner, len(card.classes), card.backbone, None)
    return detector


def reset_incremental_parts(detector: Detector, card: ModelCard) -> IncrementalHead:
    """Give the detector an untrained incremental head and novel proposer for the card's added classes."""
    added, dims = [*map(card.classes.index, card.added)], (detector.head.embed_dim, card.architecture.incremental_dim)
    detector.proposer.reset_novel_proposer(bool(added))
    detector.incremental_head = IncrementalHead(
        *dims, card.trained_classes, len(card.classes), added, card.architecture.extra_logits
    ).to(detector.device)
    return detector.incremental_head
