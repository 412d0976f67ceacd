"""Repeat-factor sampling, by which images of rare classes are seen more often, and how rare a class is."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

FULLY_RARE, COMMON = 10, 60  # boxes


def rarity(box_count: int) -> float:
    """Return how much extra augmentation a class gets: 1 up to ten boxes, and falling smoothly to 0 at sixty."""
    return min(1.0, max(0.0, math.log(COMMON / box_count) / math.log(COMMON / FULLY_RARE))) if box_count else 0.0


def class_repeats(classes_by_image: Sequence[Collection[str]], threshold: float) -> dict[str, float]:
    """Return max(1, sqrt(t / f)) for each class, where f is the share of images that hold it."""
    images = Counter(name for classes in classes_by_image for name in set(classes))
    return {name: max(1.0, math.sqrt(threshold * len(classes_by_image) / n)) for name, n in images.items()}


def repeat_factors(classes_by_image: Sequence[Collection[str]], threshold: float) -> NDArray[np.float64]:
    """Return each image's factor, which is that of its rarest class."""
    repeats = class_repeats(classes_by_image, threshold)
    return np.array([max((repeats[name] for name in classes), default=1.0) for classes in classes_by_image])


def default_threshold(classes_by_image: Sequence[Collection[str]]) -> float:
    """Return the mean over classes of the fraction of images that hold the class, weighted by those images."""
    images = np.array(list(Counter(name for classes in classes_by_image for name in set(classes)).values()))
    return float((images**2).sum() / max(1, images.sum()) / len(classes_by_image))


def endless_indices(factors: NDArray[np.float64], seed: int) -> Iterator[int]:
    """Yield shuffled epochs without end. Each rounds the factors' fractions at random."""
    generator = np.random.default_rng(seed)
    while True:
        copies = np.floor(factors + generator.random(len(factors))).astype(np.int64)
        yield from generator.permutation(np.repeat(np.arange(len(factors)), copies)).tolist()
