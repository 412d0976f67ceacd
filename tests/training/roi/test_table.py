import pytest
import torch

from rarebox.training.frozen.extract_rois import keep_rates
from rarebox.training.roi.table import balanced_subsample, partially_labelled_views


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


def test_sources_that_each_label_their_own_classes_still_teach_background():
    is_novel = torch.tensor([False, False, True])
    base, shots, only_first, only_second = [0, 0, 1], [1, 1, 1], [0, 1, 1], [1, 0, 1]
    assert partially_labelled_views(torch.tensor([base, base, shots]).bool(), is_novel).tolist() == [False, False, True]
    assert not partially_labelled_views(torch.tensor([only_first, only_second, shots]).bool(), is_novel).any()
