import pytest
import torch
from samples import sample, targets_of

from rarebox.training.augment.views import Crop, View
from rarebox.training.frozen.extract_rois import keep_rates
from rarebox.training.roi.table import balanced_subsample, label_rois


def test_a_fair_sample_keeps_small_groups_whole():
    groups = torch.tensor([0] * 100 + [1] * 3 + [2] * 50)
    assert torch.bincount(groups[balanced_subsample(groups, 23, torch.Generator().manual_seed(0))]).tolist() == [
        10,
        3,
        10,
    ]


def test_only_the_largest_classes_lose_regions():
    expected = torch.tensor([1000.0, 10, 100, 0])
    assert (keep_rates(expected, 170) * expected).tolist() == pytest.approx([80, 10, 80, 0])
    assert keep_rates(expected, 5000).tolist() == [1] * 4


def labelled(boxes, targets):
    view, boxes = View.of(Crop(sample([], ""), (0, 0, 200, 100), (200, 100))), torch.tensor(boxes)
    return label_rois(boxes, boxes, torch.ones(len(boxes)), targets, 1, view, 0)


def test_an_roi_on_a_crowd_is_left_out_and_one_on_nothing_is_background():
    table = labelled([[2.0, 2, 20, 20], [60, 60, 80, 80]], targets_of([], ignored=[0, 0, 32, 32]))
    assert (table.features[:, 0].tolist(), table.labels.tolist()) == ([60], [1])


def test_an_roi_on_a_rejected_box_records_the_class_that_it_is_not():
    table = labelled([[2.0, 2, 20, 20], [60, 60, 80, 80]], targets_of([], rejected=[0, 0, 20, 20]))
    assert table.rejected.tolist() == [0, -1]
