"""The base, novel and balanced subsets on which two-stage methods such as TFA train."""

import random
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from rarebox.data.dataset import NOVEL_MAX_BOXES, Dataset, is_novel
from rarebox.errors import RareboxError


def novel_classes(dataset: Dataset) -> list[str]:
    """Return the classes with few boxes."""
    return [name for name, count in dataset.box_counts().items() if is_novel(count)]


def _with_boxes(dataset: Dataset, keep: Callable[[int, int], bool], keep_empty: bool) -> Dataset:
    """Keep the boxes picked by image and box number. A class that loses a box in an image is unmarked there."""
    samples = []
    for number, sample in enumerate(dataset.samples):
        kept = np.array([keep(number, box) for box in range(len(sample.labels))], dtype=bool)
        if (kept & ~sample.ignored).any() or (keep_empty and not sample.labels):
            lost = {name for name, stays in zip(sample.labels, kept | sample.ignored, strict=True) if not stays}
            samples.append(replace(sample.select(kept | sample.ignored), labelled=sample.labelled - lost))
    return replace(dataset, samples=samples)


def subset(dataset: Dataset, part: str, novel: Collection[str], seed: int) -> Dataset:
    """Return the "full" data, its "base" or "novel" classes, or a "balanced" set with a few boxes of every class."""
    if part == "full":
        return dataset
    if part == "balanced":
        counts, places = dataset.box_counts(), {name: [] for name in dataset.classes}  # type: ignore[var-annotated]
        shots = max((counts[name] for name in novel), default=NOVEL_MAX_BOXES)
        for number, sample in enumerate(dataset.samples):
            for box in np.flatnonzero(~sample.ignored).tolist():
                places[sample.labels[box]].append((number, box))
        generator = random.Random(seed)
        drawn = {place for every in places.values() for place in generator.sample(every, min(shots, len(every)))}
        return _with_boxes(dataset, lambda number, box: (number, box) in drawn, keep_empty=False)
    base = part == "base"
    chosen = _with_boxes(dataset, lambda number, box: (dataset.samples[number].labels[box] in novel) != base, base)
    if not any(chosen.box_counts().values()):
        raise RareboxError(
            f"This method has a stage on {part} classes, and the data has none: a class is novel up to "
            f"{NOVEL_MAX_BOXES} boxes. Use --method digeo."
        )
    return chosen
