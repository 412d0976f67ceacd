import torch
from samples import sample, targets_of

from rarebox.training.augment.views import Crop, View
from rarebox.training.frozen.dense_loss import cell_targets
from rarebox.training.roi.table import label_rois

VIEW = View.of(Crop(sample([], ""), (0, 0, 200, 100), (200, 100)))


def test_an_image_with_no_boxes_is_all_background():
    targets = cell_targets(targets_of([]), torch.zeros(3, 4), False, 16)
    assert targets[..., 4].max() == 0 and targets[..., 6].max() == 0
    assert targets[..., 5].min() > 0
    table = label_rois(torch.zeros(1, 2), torch.tensor([[0.0, 0, 9, 9]]), torch.tensor([0.5]), targets_of([]), VIEW, 0)
    assert table.labels.tolist() == [1]


def test_crowds_and_likely_unmarked_objects_are_never_taught_as_background():
    likeness = torch.zeros(8, 8)
    likeness[6, 6] = 1
    weights = cell_targets(targets_of([], [0.0, 0, 32, 32]), likeness, False, 16)[..., 5]
    assert weights[:4, :4].max() == 0 and weights[12:14, 12:14].max() == 0
    assert weights[:8, 5:].min() > 0
    boxes = torch.tensor([[2.0, 2, 20, 20], [60, 60, 80, 80]])
    assert label_rois(boxes, boxes, torch.ones(2), targets_of([], [0.0, 0, 32, 32]), VIEW, 0).features[
        :, 0
    ].tolist() == [60]


def test_the_smallest_box_still_has_a_cell():
    assert cell_targets(targets_of([15, 15, 17, 17]), torch.zeros(2, 2), False, 16)[..., 4].sum() > 0


def test_a_class_that_colours_its_whole_image_leaves_some_background():
    weights = cell_targets(targets_of([]), 0.5 + torch.arange(100.0).view(10, 10), False, 16)[..., 5]
    assert 0.55 < (weights > 0).float().mean() < 0.65
