import pytest
import torch

from rarebox.model.vit.roi_pool import mean_weights


def test_pooling_a_ramp_gives_the_box_s_centre():
    weights = mean_weights(torch.tensor([[[1.3, 2.0, 4.9, 3.0]]]), torch.Size([6, 8]), 1.0).view(6, 8)
    assert (weights * (torch.arange(8) + 0.5)).sum() == pytest.approx(3.1, abs=0.01)
    assert (weights * (torch.arange(6) + 0.5)[:, None]).sum() == pytest.approx(2.5, abs=0.01)
