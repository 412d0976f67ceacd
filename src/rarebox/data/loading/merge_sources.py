"""Merges the annotations of all sources into one sample for each image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from rarebox.data.dataset import Problem, Sample
from rarebox.data.formats.raw import RawAnnotations

# In pixels. Formats round differently, and VOC counts from 1, so the same box may differ this much between two.
SAME_BOX_TOLERANCE = 1.01


@dataclass(frozen=True)
class MergeInput:
    """One file's or folder's repaired annotations, and the classes that they label."""

    source: int  # index of its DATA argument
    raw: RawAnnotations
    labelled: frozenset[str]
    keeps_every_record: bool  # even two for one image, as an evaluator of its file would


def merge(inputs: Sequence[MergeInput], classes: frozenset[str]) -> tuple[list[Sample], list[Problem]]:
    """Return one sample for each image, known by its path or its bytes, and the problems of merging."""
    samples: list[Sample] = []
    origins: list[MergeInput] = []
    problems = []
    by_path: dict[str, int] = {}
    by_digest: dict[str | None, int] = {}
    for item in inputs:
        for path, sample in _samples(item, classes):
            index = by_path.get(path)
            if index is None and (twin := by_digest.get(sample.digest)) is not None:
                if origins[twin] is item:
                    problems.append(Problem("copied-image", path, f"has the same bytes as {samples[twin].path}."))
                else:
                    index = twin
            is_repeat = index is not None and item.keeps_every_record and origins[index] is item
            if index is None or is_repeat or samples[index].size_wh != sample.size_wh:
                by_path[path] = len(samples)
                if sample.digest:
                    by_digest.setdefault(sample.digest, len(samples))
                samples.append(sample)
                origins.append(item)
            else:
                joined = _join(samples[index], sample)
                problems += _report(origins[index], samples[index], item, sample, joined)
                samples[index] = joined
    return samples, problems


def _samples(item: MergeInput, classes: frozenset[str]) -> Iterator[tuple[str, Sample]]:
    raw, boxes = item.raw, item.raw.boxes
    starts = np.searchsorted(boxes.image_index, np.arange(len(raw.records) + 1)).tolist()
    all_labels = tuple(np.array(raw.names, dtype=object)[boxes.label].tolist())
    as_path = cache(Path)
    for record, start, end in zip(raw.records, starts, starts[1:], strict=False):
        if record.size_wh is None:
            continue
        labels, labelled = all_labels[start:end], item.labelled
        if record.absent is not None:
            labelled = (record.absent & classes).union(labels) - record.not_exhaustive
        folder, slash, base = record.path.rpartition("/")
        path, rows = as_path(folder + slash) / base, slice(start, end)
        columns = boxes.xyxy[rows], labels, boxes.crowd[rows], boxes.difficult[rows]
        areas = None if boxes.area is None else boxes.area[rows]
        sample = Sample(
            path, record.name, record.size_wh, *columns, labelled, record.id, record.digest, areas, record.absent
        )
        yield record.path, replace(sample, not_exhaustive=record.not_exhaustive) if record.not_exhaustive else sample


def _join(first: Sample, second: Sample) -> Sample:
    """Return one sample with the boxes of both. A box that both have is kept once, with the flags of either."""
    crowd, difficult = first.crowd.copy(), first.difficult.copy()
    labels, free = np.array(first.labels, dtype=object), np.ones(len(first.labels), dtype=np.bool_)
    new = []
    for index, (label, box) in enumerate(zip(second.labels, second.boxes, strict=True)):
        gaps = np.where(free & (labels == label), abs(first.boxes - box).max(axis=1), np.inf)
        if gaps.min(initial=np.inf) > SAME_BOX_TOLERANCE:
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
    one, other = earlier.raw, later.raw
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


def merged_category_ids(raws: Sequence[RawAnnotations]) -> dict[str, int | str]:
    """Return the category id of each class. Where files disagree, the first wins."""
    ids: dict[str, int | str] = {}
    for raw in raws:
        taken = set(ids.values())
        ids |= {name: key for name, key in raw.category_ids.items() if name not in ids and key not in taken}
    return ids


def drop_clashing_ids(raws: Sequence[RawAnnotations]) -> None:
    """Forget image ids where two files use one id for different images."""
    numbered = [raw for raw in raws if raw.format == "coco"]
    records = [record for raw in numbered for record in raw.records] if len(numbered) > 1 else []
    if len({(record.id, record.path) for record in records}) > len({record.id for record in records}):
        for record in records:
            record.id = None
