"""Samples and targets made in memory, for tests of training."""

from pathlib import Path

import numpy as np
import torch

from rarebox.data.dataset import Sample
from rarebox.training.augment.views import Targets


def sample(boxes, labels, size_wh=(200, 100), path=Path("a.png"), labelled=None, crowd=()):
    flags = np.isin(np.arange(len(labels)), crowd)
    boxes = np.array(boxes, dtype=float).reshape(-1, 4)
    return Sample(path, "a", size_wh, boxes, tuple(labels), flags, flags & False, frozenset(labelled or labels))


def targets_of(boxes, ignored=(), rejected=()):
    """Every box is of class 0."""
    boxes, ignored, rejected = (
        torch.tensor(some, dtype=torch.float).view(-1, 4) for some in (boxes, ignored, rejected)
    )
    return Targets(boxes, torch.zeros(len(boxes)).long(), ignored, rejected, torch.zeros(len(rejected)).long())
