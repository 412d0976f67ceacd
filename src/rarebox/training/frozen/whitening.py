"""PCA, within-class whitening and LDA, in closed form. R: rows. D: their dimensions. C: classes."""

import torch
from torch import Tensor

from rarebox.geometry.statistics import class_means
from rarebox.model.vit.projection import FixedProjection
from rarebox.training.engine import distributed

SHRINKAGE = 0.3


def _principal(covariance: Tensor, count: int) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(covariance)
    return values[-count:].clamp(min=1e-4), vectors[:, -count:]


def _set(projection: FixedProjection, mean: Tensor, matrix: Tensor) -> None:
    projection.mean.copy_(distributed.broadcast(mean))
    projection.matrix.copy_(distributed.broadcast(matrix))


def fit_token_pca(projection: FixedProjection, patches: Tensor) -> None:
    """Fit PCA to (R, D) patch features, with half whitening: each component is scaled by its variance to the −1/4."""
    mean, spread = patches.mean(dim=0), patches.std(dim=0) + 1e-3
    values, vectors = _principal(((patches - mean) / spread).T.cov(), projection.out_dim)
    _set(projection, mean, vectors * values**-0.25 / values.sqrt().mean().sqrt() / spread[:, None])


def fit_roi_whitening(projection: FixedProjection, features: Tensor, labels: Tensor, classes: int) -> None:
    """Whiten (R, D) object features by their covariance within classes, and keep the main directions.

    What varies among the many examples of common classes, such as light and pose, also varies for rare ones.
    """
    weights = torch.bincount(labels)[labels] ** -0.5
    weights = (weights / weights.sum())[:, None]
    means, mean = class_means(features, labels, classes), (features * weights).sum(dim=0)
    residuals = (features - means[labels]) * weights.sqrt()
    within = residuals.T @ residuals
    values, vectors = _principal(within, len(within))
    whiten = vectors * (values + SHRINKAGE * values.mean()).rsqrt()
    present = labels.unique()
    offsets = (means[present] - mean) @ whiten / len(present) ** 0.5
    spread = torch.diag(values / (values + SHRINKAGE * values.mean())) + 2 * offsets.T @ offsets
    _set(projection, mean, whiten @ _principal(spread, projection.out_dim)[1])


def fit_lda_probes(patches: Tensor, means: Tensor) -> Tensor:
    """Return (D + 1, C) LDA probes, bias last, that give 0 for an average patch and 1 for a class's (C, D) mean."""
    centre = patches.mean(dim=0)
    covariance, offsets = (patches - centre).T.cov(), (means - centre).T
    ridge = (0.1 * covariance.diag().mean() + 1e-6) * torch.eye(len(covariance))
    probes = torch.linalg.solve(covariance + ridge, offsets)
    probes = probes / ((probes * offsets).sum(dim=0) + 1e-6)
    return torch.cat([probes, -(centre @ probes)[None]])
