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


def targets_of(boxes, ignored=()):
    boxes = torch.tensor(boxes, dtype=torch.float).view(-1, 4)
    return Targets(
        boxes, torch.zeros(len(boxes), dtype=torch.long), torch.tensor(ignored).view(-1, 4), torch.ones(1) < 0
    )
