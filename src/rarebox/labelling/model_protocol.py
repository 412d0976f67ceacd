"""What labelling needs of a model that learns. This module does not import torch."""

from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from rarebox.detections import Detections
from rarebox.labelling.annotation import Annotation, Xyxy

# A model scales each class's scores so that proposals from this one on save more work than they make.
DEFAULT_MIN_SCORE = 0.5
MIN_PROPOSAL_SCORE = 0.05  # the end of the page's slider


class Fit(IntEnum):
    """How far a model has come with the labels that it was given."""

    BEHIND = 0  # its proposals do not reflect them yet
    CURRENT = 1  # they do, and more rounds would still improve them
    CONVERGED = 2


class LabellingModel(Protocol):
    """A model that is called from one thread at a time. An image that cannot be read raises a RareboxError."""

    def prepare(self, path: Path) -> NDArray[np.floating]:
        """Compute an image's features, which is the slow part of every other call on it, and return its embedding."""

    def set_labels(self, path: Path, annotation: Annotation | None) -> None:
        """Replace an image's labels, or remove them."""

    def fit(self, cancelled: Callable[[], bool]) -> Fit:
        """Train for about a second from the present weights, or until `cancelled()`."""

    def propose(self, path: Path, cancelled: Callable[[], bool]) -> Detections | None:
        """Find an image's objects, best first and down to low scores. A long search gives None once `cancelled()`."""

    def snap(self, path: Path, xyxy: Xyxy) -> Xyxy:
        """Return a rough box fitted to the object in it, or the same box if no object fits."""
