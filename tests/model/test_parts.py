import pytest
import timm
import torch
import torchvision

from rarebox.model.box_ops import apply_deltas, encode_deltas, generalised_iou, pairwise_iou
from rarebox.model.nms import batched_nms, candidates
from rarebox.model.vit import attention
from rarebox.model.vit.backbone import FrozenViT
from rarebox.model.vit.dense_proposer import DenseOutput, DenseProposer
from rarebox.model.vit.roi_pool import mean_weights


def random_boxes(count, seed=0):
    corners = 100 * torch.rand(count, 4, generator=torch.Generator().manual_seed(seed))
    return torch.cat([corners[:, :2], corners[:, :2] + 10 + corners[:, 2:] / 2], dim=1)


def test_overlaps_agree_with_torchvision():
    one, other = random_boxes(30), random_boxes(30, 1)
    assert torch.allclose(pairwise_iou(one, other), torchvision.ops.box_iou(one, other), atol=1e-5)
    assert torch.allclose(
        generalised_iou(one, other), torchvision.ops.generalized_box_iou(one, other).diag(), atol=1e-5
    )


def test_deltas_have_the_paper_s_weights_and_lead_to_the_box():
    deltas = encode_deltas(torch.tensor([0.0, 0, 10, 20]), torch.tensor([1.0, 0, 11, 40]))
    assert deltas.tolist() == pytest.approx([1, 5, 0, 5 * 0.693147])
    one, other = random_boxes(30), random_boxes(30, 1)
    assert torch.allclose(apply_deltas(one, encode_deltas(one, other)), other, atol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_suppression_is_greedy_nms_within_each_class(seed):
    boxes, scores = random_boxes(200, seed), torch.rand(200, 3, generator=torch.Generator().manual_seed(seed))
    found = candidates(boxes[None, :, None], scores[None], 600)
    kept = batched_nms(found, found.scores, fragments=0, min_score=0.05, count=600).scores[0]
    flat = scores.flatten()
    expected = flat[torchvision.ops.batched_nms(boxes.repeat_interleave(3, 0), flat, torch.arange(600) % 3, 0.5)]
    assert torch.equal(kept[kept > 0], expected[expected >= 0.05])


def test_a_fragment_inside_a_better_box_is_scored_down():
    boxes = torch.tensor([[[0.0, 0, 100, 100], [10, 10, 30, 30], [200, 0, 220, 20]]])[:, :, None]
    found = candidates(boxes, torch.tensor([[[0.9], [0.8], [0.7]]]), 3)
    kept = batched_nms(found, found.scores, fragments=0.5, min_score=0, count=3)
    assert kept.scores[0].tolist() == pytest.approx([0.9, 0.7, 0.4])


def test_pooling_a_ramp_gives_the_box_s_centre():
    weights = mean_weights(torch.tensor([[[1.3, 2.0, 4.9, 3.0]]]), torch.Size([6, 8]), 1.0).view(6, 8)
    assert (weights * (torch.arange(8) + 0.5)).sum() == pytest.approx(3.1, abs=0.01)
    assert (weights * (torch.arange(6) + 0.5)[:, None]).sum() == pytest.approx(2.5, abs=0.01)


def test_each_side_is_voted_by_the_cell_that_is_sure_of_it():
    boxes, log_errors, logits = torch.zeros(1, 8, 8, 4), torch.zeros(1, 8, 8, 4), torch.full((1, 8, 8), -20.0)
    boxes[0, 2, 2], boxes[0, 2, 3] = torch.tensor([10.0, 10, 54, 50]), torch.tensor([6.0, 10, 50, 50])
    log_errors[0, 2, 2, 0] = log_errors[0, 2, 3, 2] = -4
    logits[0, 2, 2], logits[0, 2, 3] = 2.0, 1.9
    found, objectness = DenseProposer(8, 16).propose(DenseOutput(logits, boxes, log_errors), 2)
    assert found[0, 0].tolist() == pytest.approx([10, 10, 50, 50], abs=0.05)
    assert objectness[0].tolist() == pytest.approx([0.8808, 0], abs=1e-3)


@pytest.mark.parametrize("options", [{}, {"reg_tokens": 4, "no_embed_class": True}])
def test_the_backbone_gives_timm_s_own_features_at_any_shape(options):
    network = timm.create_model("test_vit", dynamic_img_size=True, **options).eval()
    backbone = FrozenViT(network, {"name": "test", "mean": [0.5] * 3, "std": [0.25] * 3})
    pixels = torch.randint(256, (2, 64, 112, 3), dtype=torch.uint8)
    blocks = [block - 1 for block in backbone.blocks]
    inputs = (pixels.permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
    expected = network.forward_intermediates(inputs, indices=blocks, norm=True, intermediates_only=True)
    assert torch.allclose(backbone(pixels), torch.stack(expected, dim=1).permute(0, 3, 4, 1, 2), atol=0.1, rtol=0.05)


def test_plain_attention_is_torchs(monkeypatch):

    monkeypatch.setattr(attention, "MOST_QUERIES", 4)
    parts = torch.randn(3, 2, 3, 10, 8, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.scaled_dot_product_attention(*parts)
    torch.testing.assert_close(attention.plain_attention(*parts), expected)
