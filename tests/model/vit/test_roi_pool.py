import pytest
import torch

from rarebox.config.architecture import ViTArchitecture
from rarebox.model.vit.roi_pool import MeanRoIPooler, mean_weights


def test_pooling_a_ramp_gives_the_box_s_centre():
    weights = mean_weights(torch.tensor([[[1.3, 2.0, 4.9, 3.0]]]), torch.Size([6, 8]), 1.0).view(6, 8)
    assert (weights * (torch.arange(8) + 0.5)).sum() == pytest.approx(3.1, abs=0.01)
    assert (weights * (torch.arange(6) + 0.5)[:, None]).sum() == pytest.approx(2.5, abs=0.01)


@pytest.mark.parametrize(("share", "expected"), [(0.0, 1 / 49), (1.0, 0.75**2), (0.5, (1 / 49 + 0.75**2) / 2)])
def test_the_centre_keeps_a_detail_that_the_mean_of_the_core_dilutes(share, expected):
    features = torch.zeros(1, 11, 11, 2, 1)
    features[0, 5, 5] = 1
    pooler = MeanRoIPooler(2, 1, ViTArchitecture(centre_share=share))
    assert pooler.means(features, torch.tensor([[[0.5, 0.5, 10.5, 10.5]]]))[0, 0, 0] == pytest.approx(
        expected, rel=0.02
    )
