"""Class centres. N: classes plus background. D: dimensions of the projected feature."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F


def simplex_etf(count: int, width: int) -> Tensor:
    """Return (N, D) unit rows whose every pair has cosine −1/(N−1) (Eq. 5). D must be N or more."""
    if not 2 <= count <= width:
        raise ValueError(f"the closed form needs 2 <= N <= D, not N = {count} and D = {width}")
    return F.pad(math.sqrt(count / (count - 1)) * (torch.eye(count) - 1 / count), (0, width - count))


def separation(centres: Tensor) -> Tensor:
    """Return the mean distance from a unit centre to its nearest other one, which Eq. 1 maximises."""
    unit = F.normalize(centres, dim=1)
    others = unit @ unit.T - 3 * torch.eye(len(unit), device=unit.device)
    return (2 - 2 * others.amax(dim=1)).clamp(min=1e-12).sqrt().mean()


def iterative_etf(count: int, width: int, steps: int = 1500) -> Tensor:
    """Return (N, D) unit rows found by gradient ascent on Eq. 1. Unlike the closed form, it takes D = N−1."""
    centres = F.normalize(torch.randn(count, width, generator=torch.Generator().manual_seed(0)), dim=1)
    with torch.enable_grad():
        for step in range(steps):
            (gradient,) = torch.autograd.grad(separation(centres.requires_grad_()), centres)
            # The nearest neighbour keeps changing, so only a shrinking step settles.
            rate = 0.2 * count * 1e-3 ** (step / steps)
            centres = F.normalize(centres.detach() + rate * gradient, dim=1)
    return centres
