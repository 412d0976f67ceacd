"""What the protocols have in common."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from rarebox.data.dataset import Dataset, Sample
from rarebox.errors import RareboxError
from rarebox.evaluation.per_class import Metric

MOST_FILES_NAMED = 4


@dataclass(frozen=True)
class BenchmarkSetting:
    """One training set, which each method is run on."""

    split: int | None
    shots: int | None
    seed: int
    novel: tuple[str, ...]
    sources: Mapping[str, Callable[[], list[Sample]]]  # by file name; tasks share the files that they name alike
    settings: Mapping[str, Any]  # the published ones, for the paper's detector

    @property
    def name(self) -> str:
        parts = self.split and f"split{self.split}", self.shots and f"{self.shots}shot", f"seed{self.seed}"
        return "-".join(part for part in parts if part)


@dataclass(frozen=True)
class Plan:
    metric: Metric
    test: Dataset
    tasks: list[BenchmarkSetting]


def require_files(paths: Iterable[Path], where_to_get: str) -> None:
    if missing := [str(path) for path in dict.fromkeys(paths) if not path.exists()]:
        more = f" and {len(missing) - MOST_FILES_NAMED:,} more" if missing[MOST_FILES_NAMED:] else ""
        raise RareboxError(f"Missing: {', '.join(missing[:MOST_FILES_NAMED])}{more}. {where_to_get}")


def first_present(*paths: Path) -> Path:
    """Return the first of the usual places that exists, or else the first, for an error to name."""
    return next((path for path in paths if path.exists()), paths[0])


def seed_folder(folder: Path, seed: int) -> Path:
    return folder / f"seed{seed}" if seed else folder


def with_images(samples: Iterable[Sample], place: Callable[[Sample], Path], where_to_get: str) -> list[Sample]:
    """Return the samples with their images where the benchmark keeps them, all of which must exist."""
    placed = [replace(sample, path=place(sample)) for sample in samples]
    require_files((sample.path for sample in placed), where_to_get)
    return placed


def keep_boxes(sample: Sample, rows: Sequence[int]) -> Sample:
    """Return a training sample with these boxes only. The protocols train on difficult boxes as on any other."""
    kept = list(rows)
    return replace(
        sample,
        boxes=sample.boxes[kept],
        labels=tuple(sample.labels[row] for row in kept),
        crowd=sample.crowd[kept],
        difficult=np.zeros(len(kept), dtype=bool),
        areas=None if sample.areas is None else sample.areas[kept],
    )


def base_samples(samples: Iterable[Sample], novel: Collection[str]) -> list[Sample]:
    """Remove the novel classes' boxes, and the images that are left with none."""
    kept = (keep_boxes(s, [row for row, label in enumerate(s.labels) if label not in novel]) for s in samples)
    return [sample for sample in kept if sample.labels]
