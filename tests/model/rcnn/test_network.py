"""The paper's backbone, proposer and pooler against timm's and torchvision's own."""

import copy

import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close
from torchvision import ops
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import AnchorGenerator, RegionProposalNetwork
from torchvision.ops.poolers import LevelMapper

from rarebox import RareboxError
from rarebox.config.architecture import RCNNArchitecture
from rarebox.model.device import full_precision
from rarebox.model.rcnn.fpn import STRIDES, GradientDecoupledLayer, Pyramid, ResNetFPN
from rarebox.model.rcnn.resnet import FrozenNormResNet
from rarebox.model.rcnn.roi_align import MultiScaleRoIAlign
from rarebox.model.rcnn.rpn import RPN, anchors_of

SPEC = RCNNArchitecture()
FACTS = {"name": "net", "mean": [0.5] * 3, "std": [0.25] * 3}


@pytest.fixture(autouse=True)
def seeded_and_exact():
    torch.manual_seed(0)
    with full_precision():
        yield


def random_maps(height, width, channels=256):
    return [torch.randn(2, channels, -(-height // s), -(-width // s), requires_grad=True) for s in STRIDES]


def assert_same_with_gradients(ours, theirs, inputs):
    assert_close(ours, theirs, atol=2e-4, rtol=1e-4)
    direction = torch.randn_like(ours)
    gradients = (torch.autograd.grad(y, inputs, direction, materialize_grads=True) for y in (ours, theirs))
    assert_close(*gradients, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("architecture", ["test_resnet", "resnetrs50", "res2net50_26w_4s", "resnest14d"])
def test_folding_the_norms_leaves_any_resnets_output_alone(architecture):
    stub = {} if architecture == "test_resnet" else {"layers": (1, 1, 1, 1), "channels": (32, 32, 32, 32)}
    network = timm.create_model(architecture, num_classes=0, **stub).eval().requires_grad_(False)
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.weight.uniform_(0.5, 1.5), norm.running_var.uniform_(0.5, 2)
            norm.bias.normal_(std=0.2), norm.running_mean.normal_(std=0.2)
    network.layer2[0].conv1.weight[0] *= 1e-9
    network.layer2[0].conv1.weight[1] *= 20
    pixels = torch.randint(256, (2, 64, 96, 3), dtype=torch.uint8)
    wanted = network.forward_features((pixels.permute(0, 3, 1, 2) / 255 - 0.5) / 0.25)
    found = FrozenNormResNet(copy.deepcopy(network), FACTS).train()(pixels)[-1]
    assert_close(found, wanted, atol=1e-4 * float(wanted.max()), rtol=1e-3)


def test_a_transformer_is_refused():
    with pytest.raises(RareboxError, match="needs a timm ResNet"):
        FrozenNormResNet(timm.create_model("test_vit"), FACTS)


def test_the_pyramid_is_torchvisions():
    ours = ResNetFPN(FrozenNormResNet(timm.create_model("test_resnet"), FACTS), 256)
    theirs = ops.FeaturePyramidNetwork(ours.resnet.widths, 256, ops.feature_pyramid_network.LastLevelMaxPool())
    for own, other in zip([*ours.laterals, *ours.outputs], [*theirs.inner_blocks, *theirs.layer_blocks], strict=True):
        other[0].load_state_dict(own.state_dict())
    pixels = torch.randint(256, (2, 99, 131, 3), dtype=torch.uint8)
    with torch.no_grad():
        ours.calibrate()
        wanted = theirs({str(n): maps * ours.gains[n] for n, maps in enumerate(ours.resnet(pixels))})
        assert_close(ours(pixels).maps(), list(wanted.values()), atol=1e-4, rtol=1e-3)


def test_anchors_are_torchvisions_before_it_rounds_them():
    maps = random_maps(128, 192, 1)
    generator = AnchorGenerator(((32,), (64,), (128,), (256,), (512,)), ((0.5, 1.0, 2.0),) * 5)
    wanted = generator(ImageList(torch.zeros(1, 3, 128, 192), [(128, 192)]), maps)[0]
    assert_close(anchors_of(Pyramid.of(maps), SPEC).round(), wanted)


def test_pooling_is_torchvisions_roi_align_on_the_level_that_it_picks():
    maps, corners = random_maps(600, 700, 2), torch.rand(2, 60, 2) * 100
    boxes = torch.cat([corners, corners + 1 + torch.rand(2, 60, 2) * 499], dim=-1)
    boxes[:, :3] = torch.tensor([[0, 0, 700, 600], [690, 590, 700, 600], [0, 0, 1, 1]])
    levels = LevelMapper(2, 5)(list(boxes))
    assert set(levels.tolist()) == {0, 1, 2, 3}
    wanted = sum(
        ops.roi_align(maps[n], list(boxes), 7, 1 / STRIDES[n], 2, aligned=True) * (levels == n).view(-1, 1, 1, 1)
        for n in range(4)
    )
    found = MultiScaleRoIAlign(SPEC)(Pyramid.of(maps), boxes).view(-1, 7, 7, 2).permute(0, 3, 1, 2)
    assert_same_with_gradients(found, wanted, maps)


def test_the_proposer_at_chosen_anchors_equals_its_convolution_everywhere():
    proposer, maps = RPN(SPEC), random_maps(20, 35)
    logits, deltas = proposer.forward_dense(Pyramid.of(maps))
    chosen = torch.stack([torch.randperm(logits.shape[1]) for _ in range(2)])
    wanted = torch.cat([logits[..., None], deltas], dim=-1).take_along_dim(chosen[..., None], dim=1)
    logits, deltas = proposer.forward_at_anchors(Pyramid.of(maps), chosen)
    assert_same_with_gradients(torch.cat([logits[..., None], deltas], dim=-1), wanted, [*maps, *proposer.parameters()])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("side", [24, 112])
def test_proposals_are_torchvisions(training, side):
    proposer, pyramid = RPN(SPEC).train(training), Pyramid.of(random_maps(side, side))
    counts = {"training": 2000, "testing": 1000}, {"training": 1000, "testing": 1000}
    theirs = RegionProposalNetwork(None, None, 0.7, 0.3, 256, 0.5, *counts, 0.7).train(training)
    theirs.min_size = 1e-9
    with torch.no_grad():
        logits, deltas = proposer.forward_dense(pyramid)
    decoded = BoxCoder((1.0,) * 4).decode(deltas.flatten(0, 1), [anchors_of(pyramid, SPEC)] * 2).view(2, -1, 4)
    sizes_hw = [(side, side), (side - 9, side - 4)]
    wanted, _ = theirs.filter_proposals(decoded, logits, sizes_hw, [3 * count for count in pyramid.counts])
    boxes, _ = proposer.top_proposals(pyramid, torch.tensor(sizes_hw).flip(1).float())
    assert boxes.shape == (2, 1000, 4)
    for own, other in zip(boxes, wanted, strict=True):
        assert torch.cdist(other, own[: len(other)], p=1).amin(dim=1).max() < 1e-2
        assert not own[len(other) :].any()
    boxes, factors, _ = proposer.propose(pyramid, (side, side), 1000, 1000)
    assert_close(factors, boxes.any(dim=2).float())


def test_the_decoupler_scales_the_gradient_and_not_the_features():
    layer, cells = GradientDecoupledLayer(256), torch.randn(1, 4, 256, requires_grad=True)
    layer.gradient_scale = 0.75
    passed = layer(Pyramid(cells, [(2, 2)])).cells
    passed.sum().backward()
    assert_close(passed, cells)
    assert_close(cells.grad, torch.full_like(cells, 0.75))
