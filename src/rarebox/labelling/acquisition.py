"""Active learning: how much labelling an image would teach. D: dimensions of an image's embedding."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from rarebox.detections import Detections

MIN_SCORE = 0.25
PRIOR_BOXES = 2.0
UNDETECTED_GAIN = 0.05  # of an image in which nothing is found, since it may hold a class that is not known yet


def usefulness(
    found: Detections,
    box_counts: Mapping[str, int],
    embedding: NDArray[np.floating],
    labelled: Sequence[NDArray[np.floating]],
) -> float:
    """Combine class-balanced sampling with core-set diversity.

    The first is the relative growth of each class's boxes that the image promises. The second is the cosine distance
    from its (D,) unit `embedding` to the nearest of the `labelled` images.
    """
    expected: dict[str, float] = defaultdict(float)
    for _, score, label in found.filter(min_score=MIN_SCORE):
        expected[label] += score
    gain = sum(math.log1p(boxes / (box_counts.get(name, 0) + PRIOR_BOXES)) for name, boxes in expected.items())
    distance = 1 - max((float(embedding @ other) for other in labelled), default=0.0)
    return math.sqrt(max(distance, 0.0)) * (gain + UNDETECTED_GAIN)
