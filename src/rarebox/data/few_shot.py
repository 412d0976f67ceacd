"""Cutting fully labelled samples into a few-shot task."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from rarebox.data.dataset import Sample
from rarebox.errors import RareboxError


def identity(sample: Sample) -> str:
    """Return what is the same for two copies of one image."""
    return sample.digest or str(sample.path)


def _shuffled(samples: Iterable[Sample], salt: str) -> list[Sample]:
    """Order by a hash, which is the same on every computer and in every version of Python."""
    return sorted(samples, key=lambda sample: hashlib.sha256(ascii((salt, sample.name)).encode()).digest())


def hold_out(samples: Sequence[Sample], fraction: float) -> list[Sample]:
    """Return about `fraction` of the images of each class. No seed enters, so that all seeds share one test set."""
    counts = Counter(label for sample in samples for label in set(sample.labels))
    by_rarest: dict[str, list[Sample]] = {}
    for sample in _shuffled(samples, "test"):
        by_rarest.setdefault(min(sample.labels, key=lambda n: (counts[n], n), default=""), []).append(sample)
    held = {
        identity(sample)
        for group in by_rarest.values()
        for sample in group[: min(max(round(fraction * len(group)), 1), len(group) - 1)]
    }
    return [sample for sample in samples if identity(sample) in held]


def base_samples(samples: Iterable[Sample], novel: Collection[str]) -> list[Sample]:
    """Return the samples without their novel boxes, less those that had nothing else."""
    rows = ((s, [row for row, label in enumerate(s.labels) if label not in novel]) for s in samples)
    return [sample.select(kept) for sample, kept in rows if kept or not sample.labels]


def shot_samples(samples: Sequence[Sample], novel: Sequence[str], shots: int, seed: int) -> list[Sample]:
    """Return samples that have exactly `shots` boxes of each novel class between them, and no others."""
    chosen: dict[Sample, list[int]] = {}
    for name in novel:
        rows = {
            sample: [int(row) for row in np.flatnonzero(~sample.ignored) if sample.labels[row] == name]
            for sample in _shuffled((s for s in samples if name in s.labels), f"{seed} {name}")
        }
        if (available := sum(map(len, rows.values()))) < shots:
            raise RareboxError(f"{name!r} has {available} boxes outside the test images, too few for {shots} shots.")
        left = shots
        # Whole images go first, because the rest of a half-labelled image's objects would look like background.
        for whole in (True, False):
            for sample, own in list(rows.items()):
                if left and own and (len(own) <= left or not whole):
                    chosen.setdefault(sample, []).extend(rows.pop(sample)[:left])
                    left -= min(len(own), left)
    return [sample.select(sorted(chosen[sample])) for sample in samples if sample in chosen]
