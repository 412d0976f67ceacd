"""Merges the annotations of all sources into one sample for each image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from rarebox.data.dataset import Problem, Sample
from rarebox.data.formats.raw import ImageRecord, RawAnnotations

# In pixels. Formats round differently, and VOC counts from 1, so the same box may differ this much between two.
SAME_BOX_TOLERANCE = 1.01
NO_CLASSES: frozenset[str] = frozenset()


@dataclass(frozen=True)
class MergeInput:
    """One file's or folder's repaired annotations, and the classes that they label."""

    source: int  # index of its DATA argument
    raw: RawAnnotations
    labelled: frozenset[str] | None  # None for a background source, whose images are complete for every class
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
        folder, slash, base = record.path.rpartition("/")
        rows = slice(start, end)
        sample = Sample(
            as_path(folder + slash) / base,
            record.name,
            record.size_wh,
            boxes.xyxy[rows],
            all_labels[rows],
            boxes.crowd[rows],
            boxes.difficult[rows],
            labelled=classes if item.labelled is None else item.labelled,
            id=record.id,
            digest=record.digest,
            areas=None if boxes.area is None else boxes.area[rows],
            absent=record.absent,
            complete=classes if item.labelled is None else NO_CLASSES,
        )
        is_stated = record.statements or record.absent is not None
        yield record.path, _as_stated(sample, record, classes) if is_stated else sample


def _as_stated(sample: Sample, record: ImageRecord, classes: frozenset[str]) -> Sample:
    """Replace what a sample's source presumes by what its file states. A class that any row calls complete is."""
    complete, partial = set(), set(record.not_exhaustive)
    if record.absent is not None:
        complete = {*record.absent, *sample.labels} - partial
    for statement in record.statements:
        (complete if statement.complete else partial).update([statement.name] if statement.name else classes)
    proposed = [(s.name, tuple(box)) for s in record.statements if s.name for box in s.proposed.round(4).tolist()]
    labelled, rejected = classes.intersection(complete), sample.unmatched(proposed) if proposed else ()
    partial -= complete
    return replace(sample, labelled=labelled, complete=labelled, not_exhaustive=frozenset(partial), rejected=rejected)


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
    joined = replace(
        first,
        boxes=np.concatenate([first.boxes, second.boxes[new]]),
        labels=first.labels + tuple(second.labels[index] for index in new),
        crowd=np.concatenate([crowd, second.crowd[new]]),
        difficult=np.concatenate([difficult, second.difficult[new]]),
        labelled=labelled,
        areas=None if first.areas is None and second.areas is None else np.concatenate([areas[0], areas[1][new]]),
        absent=absent and absent.union(second.absent or ()).difference(first.labels, second.labels),
        not_exhaustive=(first.not_exhaustive | second.not_exhaustive) - labelled,
        complete=first.complete | second.complete,
    )
    return replace(joined, rejected=joined.unmatched(first.rejected + second.rejected))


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
