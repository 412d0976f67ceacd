"""An RoI classifier by kernel ridge regression. It is solved in closed form, so it is never behind the labels.

R: RoIs. D: feature dimensions. C: classes, which is also the label of background.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from rarebox.training.roi.table import NOT_REJECTED, RoITable

MAX_ROWS = 1200  # the time grows with their cube
CLASS_GAMMA, CLASS_RIDGE, LOGIT_SCALE = 0.5, 0.03, 6.0
BACKGROUND_GAMMA, BACKGROUND_RIDGE = 1.0, 0.3
MIN_BACKGROUND = 0.1  # the chance that a rejected box is no object at all, however much it looks like one


def _rbf(cosines: Tensor, gamma: float) -> Tensor:
    return (gamma * (cosines - 1)).exp()


def _solve(kernel: Tensor, targets: Tensor, ridge: float) -> Tensor:
    """Return the dual weights of ridge regression."""
    return torch.cholesky_solve(targets, torch.linalg.cholesky(kernel + ridge * torch.eye(len(kernel))))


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
        self._fit(cosines, targets, ~is_rejected)
        if is_rejected.any():
            # A rejected box is background or of another class: whichever the other RoIs make likelier.
            by_class, background = self._predict(cosines[is_rejected])
            others = (by_class * (1 - background)).scatter(1, table.rejected[is_rejected, None], 0.0)
            targets[is_rejected] = F.normalize(torch.cat([others, background.clamp(min=MIN_BACKGROUND)], dim=1), p=1)
            self._fit(cosines, targets, torch.ones_like(is_rejected))

    def _unit(self, features: Tensor) -> Tensor:
        return F.normalize((features - self._mean) / self._spread, dim=1)

    def _fit(self, cosines: Tensor, targets: Tensor, used: Tensor) -> None:
        self._used, self._objects = used, used & (targets[:, -1] < 0.5)
        among_objects, among_used = (cosines[rows][:, rows] for rows in (self._objects, used))
        self._class_weights = _solve(_rbf(among_objects, CLASS_GAMMA), targets[self._objects, :-1], CLASS_RIDGE)
        self._background_weights = _solve(_rbf(among_used, BACKGROUND_GAMMA), targets[used, -1:], BACKGROUND_RIDGE)

    def _predict(self, cosines: Tensor) -> tuple[Tensor, Tensor]:
        logits = LOGIT_SCALE * _rbf(cosines[:, self._objects], CLASS_GAMMA) @ self._class_weights
        background = _rbf(cosines[:, self._used], BACKGROUND_GAMMA) @ self._background_weights
        return logits.masked_fill(~self._has_class, -1e4).softmax(dim=1) * self._has_class, background.clamp(0, 1)

    def scores(self, features: Tensor) -> Tensor:
        """Return the (R, C) scores of (R, D) features. Where the table had no background, each row sums to 1."""
        by_class, background = self._predict(self._unit(features) @ self._rows.T)
        return by_class * (1 - background) ** 0.75
