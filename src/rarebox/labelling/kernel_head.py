"""An RoI classifier by kernel ridge regression. It is solved in closed form, so it is never behind the labels.

R: RoIs. D: feature dimensions. C: classes, which is also the label of background.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from rarebox.training.roi.table import NOT_REJECTED, RoITable

MAX_ROWS = 1200  # the time grows with their cube
CLASS_GAMMA, CLASS_RIDGE, LOGIT_SCALE = 0.5, 0.02, 6.0
BACKGROUND_GAMMA, BACKGROUND_RIDGE = 1.0, 0.3
REJECTED_WEIGHT = 10.0  # of a box that the person rejected, against any other RoI
MIN_BACKGROUND = 0.1  # the chance that a rejected box is no object at all, however much it looks like one


def _rbf(cosines: Tensor, gamma: float) -> Tensor:
    return (gamma * (cosines - 1)).exp()


def _solve(cosines: Tensor, targets: Tensor, weights: Tensor, gamma: float, ridge: float) -> Tensor:
    """Return the dual coefficients of weighted ridge regression. Those of rows without weight are 0."""
    used, coefficients = weights > 0.01, torch.zeros_like(targets)
    kernel = _rbf(cosines[used][:, used], gamma) + torch.diag(ridge / weights[used])
    coefficients[used] = torch.cholesky_solve(targets[used], torch.linalg.cholesky(kernel))
    return coefficients


class KernelHead:
    """Two regressions with an RBF kernel: of an object's class, and of whether an RoI is background. CPU only."""

    def __init__(self, table: RoITable, classes: int) -> None:
        is_rejected = (table.labels == classes) & (table.rejected != NOT_REJECTED)
        features = table.features.float()
        self._mean, spread = features.mean(dim=0), features.std(dim=0, correction=0)
        self._spread = spread + 0.1 * spread.mean() + 1e-6
        self._rows = self._unit(features)
        cosines, targets = self._rows @ self._rows.T, F.one_hot(table.labels, classes + 1).float()
        self._has_class = targets[:, :-1].any(dim=0)
        self._fit(cosines, targets, (~is_rejected).float())
        if is_rejected.any():
            # A rejected box is background or of another class: whichever the other RoIs make likelier.
            by_class, background = self._predict(cosines[is_rejected])
            others = (by_class * (1 - background)).scatter(1, table.rejected[is_rejected, None], 0.0)
            targets[is_rejected] = F.normalize(torch.cat([others, background.clamp(min=MIN_BACKGROUND)], dim=1), p=1)
            self._fit(cosines, targets, torch.where(is_rejected, REJECTED_WEIGHT, 1.0))

    def _unit(self, features: Tensor) -> Tensor:
        return F.normalize((features - self._mean) / self._spread, dim=1)

    def _fit(self, cosines: Tensor, targets: Tensor, weights: Tensor) -> None:
        by_class, background = F.normalize(targets[:, :-1], p=1), targets[:, -1:]
        self._by_class = _solve(cosines, by_class, weights * (1 - background[:, 0]), CLASS_GAMMA, CLASS_RIDGE)
        self._background = _solve(cosines, background, weights, BACKGROUND_GAMMA, BACKGROUND_RIDGE)

    def _predict(self, cosines: Tensor) -> tuple[Tensor, Tensor]:
        logits = LOGIT_SCALE * _rbf(cosines, CLASS_GAMMA) @ self._by_class
        background = _rbf(cosines, BACKGROUND_GAMMA) @ self._background
        return logits.masked_fill(~self._has_class, -1e4).softmax(dim=1) * self._has_class, background.clamp(0, 1)

    def scores(self, features: Tensor) -> Tensor:
        """Return the (R, C) scores of (R, D) features. Where the table had no background, each row sums to 1."""
        by_class, background = self._predict(self._unit(features) @ self._rows.T)
        return by_class * (1 - background) ** 0.75
