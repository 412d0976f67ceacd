import pytest
import torch
import torchvision

from rarebox.model.box_ops import apply_deltas, encode_deltas, generalised_iou, pairwise_iou
from rarebox.model.nms import PostprocessConfig, batched_nms, top_candidates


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
    found = top_candidates(boxes[None, :, None], scores[None], 600)
    kept = batched_nms(found, found.scores, PostprocessConfig(200, 600, 0.5, 0, 0.05, 600), 600).scores[0]
    flat = scores.flatten()
    expected = flat[torchvision.ops.batched_nms(boxes.repeat_interleave(3, 0), flat, torch.arange(600) % 3, 0.5)]
    assert torch.equal(kept[kept > 0], expected[expected >= 0.05])


def test_a_fragment_inside_a_better_box_is_scored_down():
    boxes = torch.tensor([[[0.0, 0, 100, 100], [10, 10, 30, 30], [200, 0, 220, 20]]])[:, :, None]
    found = top_candidates(boxes, torch.tensor([[[0.9], [0.8], [0.7]]]), 3)
    kept = batched_nms(found, found.scores, PostprocessConfig(3, 3, 0.5, 0.5, 0, 3), 3)
    assert kept.scores[0].tolist() == pytest.approx([0.9, 0.7, 0.4])
