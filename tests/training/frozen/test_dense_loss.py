import torch

from rarebox.training.frozen.dense_loss import cell_targets


def targets(probe_score, boxes=(), ignored=(), far_weight=1.0):
    boxes, ignored = (torch.tensor(some, dtype=torch.float).view(-1, 4) for some in (boxes, ignored))
    return cell_targets(boxes, torch.ones(len(boxes), 3), ignored, probe_score, far_weight, 16)


def test_an_image_with_no_boxes_is_all_background():
    cells = targets(torch.zeros(3, 4))
    assert cells[..., 4].max() == 0 and cells[..., 6].max() == 0
    assert cells[..., 5].min() > 0


def test_crowds_and_likely_unmarked_objects_are_never_background():
    probe_score = torch.zeros(8, 8)
    probe_score[6, 6] = 1
    weights = targets(probe_score, ignored=[0, 0, 32, 32])[..., 5]
    assert weights[:4, :4].max() == 0 and weights[12:14, 12:14].max() == 0
    assert weights[:8, 5:].min() > 0


def test_in_an_unreliable_view_only_the_surroundings_of_a_box_are_background():
    weights = targets(torch.zeros(8, 8), [16, 16, 48, 48], far_weight=0.0)[..., 5]
    assert weights[1:7, 1:7].min() > 0 and weights[8:].max() == 0


def test_the_smallest_box_still_has_a_cell():
    assert targets(torch.zeros(2, 2), [15, 15, 17, 17])[..., 4].sum() > 0


def test_a_class_that_colours_its_whole_image_leaves_some_background():
    weights = targets(0.5 + torch.arange(100.0).view(10, 10))[..., 5]
    assert 0.55 < (weights > 0).float().mean() < 0.65
