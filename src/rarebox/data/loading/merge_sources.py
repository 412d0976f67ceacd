"""From repaired readings to one list of samples, with one sample for each image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from rarebox.data.dataset import Problem, Sample
from rarebox.data.formats.raw import RawAnnotations

# In pixels. Formats round differently, and VOC counts from 1, so the same box may differ this much between two.
SAME_BOX = 1.01


@dataclass(frozen=True)
class MergeInput:
    """What one reading brings to a dataset."""

    source: int  # index of its DATA argument
    reading: RawAnnotations
    labelled: frozenset[str]
    keeps_every_entry: bool  # even two for one image, as an evaluator of its file would


def merge(contributions: Sequence[MergeInput], classes: frozenset[str]) -> tuple[list[Sample], list[Problem]]:
    samples: list[Sample] = []
    origins: list[MergeInput] = []
    problems = []
    by_path: dict[str, int] = {}
    by_digest: dict[str | None, int] = {}
    for part in contributions:
        for path, sample in _samples(part, classes):
            index = by_path.get(path)
            if index is None and (twin := by_digest.get(sample.digest)) is not None:
                if origins[twin] is part:
                    problems.append(Problem("copied-image", path, f"has the same bytes as {samples[twin].path}."))
                else:
                    index = twin
            if (
                index is None
                or samples[index].size_wh != sample.size_wh
                or (part.keeps_every_entry and origins[index] is part)
            ):
                by_path[path] = len(samples)
                if sample.digest:
                    by_digest.setdefault(sample.digest, len(samples))
                samples.append(sample)
                origins.append(part)
            else:
                joined = _join(samples[index], sample)
                problems += _report(origins[index], samples[index], part, sample, joined)
                samples[index] = joined
    return samples, problems


def _samples(part: MergeInput, classes: frozenset[str]) -> Iterator[tuple[str, Sample]]:
    reading, boxes = part.reading, part.reading.boxes
    starts = np.searchsorted(boxes.owner, np.arange(len(reading.entries) + 1)).tolist()
    all_labels = tuple(np.array(reading.names, dtype=object)[boxes.label].tolist())
    as_path = cache(Path)
    for entry, start, end in zip(reading.entries, starts, starts[1:], strict=False):
        if entry.size_wh is None:
            continue
        labels, labelled = all_labels[start:end], part.labelled
        if entry.absent is not None:
            labelled = (entry.absent & classes).union(labels) - entry.not_exhaustive
        folder, slash, base = entry.path.rpartition("/")
        yield (
            entry.path,
            Sample(
                as_path(folder + slash) / base,
                entry.name,
                entry.size_wh,
                boxes.xyxy[start:end],
                labels,
                boxes.crowd[start:end],
                boxes.difficult[start:end],
                labelled,
                entry.id,
                entry.digest,
                None if boxes.area is None else boxes.area[start:end],
                entry.absent,
                entry.not_exhaustive,
            ),
        )


def _join(first: Sample, second: Sample) -> Sample:
    """Return one sample with the boxes of both. A box that both have is kept once, with the flags of either."""
    crowd, difficult = first.crowd.copy(), first.difficult.copy()
    labels, free = np.array(first.labels, dtype=object), np.ones(len(first.labels), dtype=np.bool_)
    new = []
    for index, (label, box) in enumerate(zip(second.labels, second.boxes, strict=True)):
        gaps = np.where(free & (labels == label), abs(first.boxes - box).max(axis=1), np.inf)
        if gaps.min(initial=np.inf) > SAME_BOX:
            new.append(index)
        else:
            same = gaps.argmin()
            free[same] = False
            crowd[same] |= second.crowd[index]
            difficult[same] |= second.difficult[index]
    areas = [np.prod(s.boxes[:, 2:] - s.boxes[:, :2], axis=1) if s.areas is None else s.areas for s in (first, second)]
    labelled = first.labelled | second.labelled
    absent = None if first.absent is None and second.absent is None else (first.absent or second.absent or frozenset())
    return replace(
        first,
        boxes=np.concatenate([first.boxes, second.boxes[new]]),
        labels=first.labels + tuple(second.labels[index] for index in new),
        crowd=np.concatenate([crowd, second.crowd[new]]),
        difficult=np.concatenate([difficult, second.difficult[new]]),
        labelled=labelled,
        areas=None if first.areas is None and second.areas is None else np.concatenate([areas[0], areas[1][new]]),
        absent=absent and absent.union(second.absent or ()).difference(first.labels, second.labels),
        not_exhaustive=(first.not_exhaustive | second.not_exhaustive) - labelled,
    )


def _report(earlier: MergeInput, first: Sample, later: MergeInput, second: Sample, joined: Sample) -> list[Problem]:
    one, other = earlier.reading, later.reading
    if earlier.source != later.source or one.format == other.format:
        common = len(first.labels) + len(second.labels) - len(joined.labels)
        message = f"{second.name} is also labelled in {one.file}. It is one image, with the boxes of both."
        message += f" Boxes that both have are kept once: {common}." if common else ""
        return [Problem("merged-image", str(other.file), message)]
    if len(first.labels) == len(second.labels) == len(joined.labels):
        return []
    # One of the two is probably a stale export, and merging would bring back boxes that a person removed.
    message = (
        f"has different boxes in the {one.format} labels ({one.file}) and the {other.format} labels ({other.file}). "
        "Give only the right labels as the data, or move the others away."
    )
    return [Problem("formats-disagree", str(second.path), message, fatal=True)]


def merged_category_ids(readings: Sequence[RawAnnotations]) -> dict[str, int | str]:
    """Return the ids that the readings give their classes. Where files disagree, the first has its way."""
    ids: dict[str, int | str] = {}
    for reading in readings:
        taken = set(ids.values())
        ids |= {name: key for name, key in reading.category_ids.items() if name not in ids and key not in taken}
    return ids


def drop_clashing_ids(readings: Sequence[RawAnnotations]) -> None:
    """Forget image ids where two files use one id for different images."""
    numbered = [reading for reading in readings if reading.format == "coco"]
    entries = [entry for reading in numbered for entry in reading.entries] if len(numbered) > 1 else []
    if len({(entry.id, entry.path) for entry in entries}) > len({entry.id for entry in entries}):
        for entry in entries:
            entry.id = None
