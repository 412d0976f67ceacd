import torch

from rarebox.model.vit.projection import FixedProjection
from rarebox.training.frozen.whitening import fit_lda_probes, fit_roi_whitening, fit_token_pca


def noise(rows, scales):
    return torch.randn(rows, len(scales), generator=torch.Generator().manual_seed(0)) * torch.tensor(scales)


def test_pca_keeps_the_shared_directions_and_decorrelates_them():
    sources, projection = noise(4000, [1.0, 1.0]), FixedProjection(5, 2)
    fit_token_pca(projection, patches := 7 + sources[:, [0, 0, 0, 1, 1]] + noise(4000, [0.01] * 5))
    tokens = projection(patches)
    assert tokens.mean(dim=0).abs().max() < 1e-3 and tokens.T.corrcoef()[0, 1].abs() < 1e-3
    assert (tokens.T @ sources / 4000).abs().amax(dim=0).min() > 0.8


def test_whitening_shrinks_what_varies_within_classes_and_so_separates_them():
    labels, projection = torch.arange(2000) % 2, FixedProjection(2, 2)
    features = noise(2000, [10.0, 0.1]) + torch.tensor([0.0, 4.0]) * labels[:, None]
    fit_roi_whitening(projection, features, labels, 2)

    def separation(rows):
        return (rows[labels == 1].mean(0) - rows[labels == 0].mean(0)).norm() / rows[labels == 0].std(0).norm()

    assert separation(projection(features)) > 2.5 * separation(features)


def test_a_probe_gives_0_for_the_average_patch_and_1_for_its_class():
    patches, means = 3 + noise(500, [1.0, 2.0, 3.0]), torch.tensor([[5.0, 3, 3], [3, 0, 9]])
    probes = fit_lda_probes(patches, means)
    torch.testing.assert_close((means @ probes[:-1] + probes[-1]).diag(), torch.ones(2), atol=1e-4, rtol=0)
    torch.testing.assert_close(patches.mean(dim=0) @ probes[:-1] + probes[-1], torch.zeros(2), atol=1e-4, rtol=0)
