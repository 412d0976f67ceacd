"""Active learning: how much labelling each image would teach. N: images. D: dimensions of an image's embedding."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from rarebox.detections import Detections

MIN_SCORE = 0.35
MAX_COVERED = 256  # images that stand for the whole folder
BOXES_WEIGHT = 3.0  # against the largest gain in coverage


def expected_boxes(found: Detections) -> dict[str, float]:
    """Return how many objects of each class an image seems to hold."""
    expected: dict[str, float] = defaultdict(float)
    for _, score, label in found.filter(min_score=MIN_SCORE):
        expected[label] += score
    return expected


def _coverage_gains(candidates: NDArray[np.floating], labelled: NDArray[np.floating]) -> NDArray[np.floating]:
    """Return the (N,) facility-location gains: how much nearer the images would come to a labelled one, in sum."""
    vectors = np.concatenate([candidates, labelled]) - candidates.mean(axis=0)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9
    cosines = vectors @ vectors[: len(candidates) : math.ceil(len(candidates) / MAX_COVERED)].T
    covered = cosines[len(candidates) :].max(axis=0, initial=0)
    return (cosines[: len(candidates)] - covered).clip(0).sum(axis=1)


def usefulness(
    expected: Sequence[Mapping[str, float]],
    box_counts: Mapping[str, int],
    embeddings: NDArray[np.floating],
    labelled: NDArray[np.floating],
) -> NDArray[np.floating]:
    """Return (N,) values of images with those `expected_boxes` and (N, D) embeddings, given the labelled ones'.

    One gain is in coverage, which favours a typical image of a scene that has no labels yet, and so finds new classes.
    The other is in the logarithm of each class's boxes. It fades as the known classes fill up: if it did not, their
    crowded images would always come first, and other classes would never be found.
    """
    boxes = [sum(math.log1p(more / (box_counts.get(name, 0) + 1)) for name, more in own.items()) for own in expected]
    coverage = _coverage_gains(embeddings, labelled)
    return coverage / (coverage.max() + 1e-9) + BOXES_WEIGHT * np.array(boxes)
