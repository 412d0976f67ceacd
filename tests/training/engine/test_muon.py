import torch

from rarebox.training.engine.muon import Muon, orthogonalise


def test_an_update_keeps_the_singular_vectors_and_evens_out_the_values():
    matrix = torch.randn(24, 8, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -1, 8)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = left.T @ orthogonalise(matrix) @ right.T
    assert (values - torch.eye(8)).abs().max() < 0.35 and (values - values.diag().diag()).abs().max() < 0.05


def test_muon_fits_a_convolution():
    target = torch.randn(6, 2, 3, 3, generator=torch.Generator().manual_seed(0))
    weight = torch.zeros_like(target, requires_grad=True)
    optimiser = Muon([weight], 0.1, 0.0)
    for _ in range(150):
        optimiser.zero_grad()
        (weight - target).square().sum().backward()
        optimiser.step()
    assert (weight - target).norm() < 0.1 * target.norm()
