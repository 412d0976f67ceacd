"""What the VOC, COCO and LVIS protocols share."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from rarebox.config.choices import Metric
from rarebox.data.dataset import Dataset, Sample
from rarebox.errors import RareboxError

MAX_FILES_NAMED = 4


@dataclass(frozen=True)
class BenchmarkSetting:
    """One class split, shot count and seed: a training set that each method is run on."""

    split: int | None
    shots: int | None
    seed: int
    novel: tuple[str, ...]
    sources: Mapping[str, Callable[[], list[Sample]]]  # by file name; tasks share the files that they name alike
    settings: Mapping[str, Any]  # the published ones, for the paper's detector

    @property
    def name(self) -> str:
        """The setting as a folder name, such as `split1-5shot-seed0`."""
        parts = self.split and f"split{self.split}", self.shots and f"{self.shots}shot", f"seed{self.seed}"
        return "-".join(part for part in parts if part)


@dataclass(frozen=True)
class Plan:
    """A benchmark's metric, its test set and the settings to train on."""

    metric: Metric
    test: Dataset
    tasks: list[BenchmarkSetting]


def require_files(paths: Iterable[Path], where_to_get: str) -> None:
    """Refuse to go on if files are missing, and say where they come from."""
    if missing := [str(path) for path in dict.fromkeys(paths) if not path.exists()]:
        more = f" and {len(missing) - MAX_FILES_NAMED:,} more" if missing[MAX_FILES_NAMED:] else ""
        raise RareboxError(f"Missing: {', '.join(missing[:MAX_FILES_NAMED])}{more}. {where_to_get}")


def first_present(*paths: Path) -> Path:
    """Return the first of the usual places that exists, or else the first, for an error to name."""
    return next((path for path in paths if path.exists()), paths[0])


def seed_folder(folder: Path, seed: int) -> Path:
    """Return where TFA's layout keeps a seed's shot files."""
    return folder / f"seed{seed}" if seed else folder


def with_images(samples: Iterable[Sample], place: Callable[[Sample], Path], where_to_get: str) -> list[Sample]:
    """Return the samples with their images where the benchmark keeps them, all of which must exist."""
    placed = [replace(sample, path=place(sample)) for sample in samples]
    require_files((sample.path for sample in placed), where_to_get)
    return placed


def keep_boxes(sample: Sample, rows: Sequence[int]) -> Sample:
    """Return a training sample with these boxes only. The protocols train on difficult boxes as on any other."""
    return replace(sample.select(rows), difficult=np.zeros(len(rows), dtype=bool))


def base_samples(samples: Iterable[Sample], novel: Collection[str]) -> list[Sample]:
    """Remove the novel classes' boxes, and the images that are left with none."""
    kept = (keep_boxes(s, [row for row, label in enumerate(s.labels) if label not in novel]) for s in samples)
    return [sample for sample in kept if sample.labels]
