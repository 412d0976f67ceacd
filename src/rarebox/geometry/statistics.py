"""Where features lie and how they spread. R: rows. D: their dimensions. C: classes."""

import torch
from torch import Tensor
from torch.nn import functional as F


def class_means(features: Tensor, labels: Tensor, count: int) -> Tensor:
    """Return the (C, D) mean of each class's rows, or zeros where it has none."""
    sums = features.new_zeros(count, features.shape[1]).index_add(0, labels, features)
    return sums / torch.bincount(labels, minlength=count).clamp(min=1)[:, None]


def cosines(rows: Tensor, columns: Tensor) -> Tensor:
    """Return the cosine of every row with every column vector, both given as rows."""
    return F.normalize(rows, dim=-1) @ F.normalize(columns, dim=-1).T
