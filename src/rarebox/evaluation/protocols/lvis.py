"""LVIS: the whole long-tailed training set, with its rare classes as the novel ones."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

from rarebox.config.choices import LvisVersion
from rarebox.data.dataset import Sample
from rarebox.data.loading.load import load_dataset
from rarebox.errors import RareboxError
from rarebox.evaluation.protocols import coco
from rarebox.evaluation.protocols.common import BenchmarkSetting, Plan, first_present, require_files

VERSIONS = get_args(LvisVersion)
# DiGeo published no schedule for LVIS. These are TFA's values, with COCO's warm-up and image sizes.
SETTINGS = coco.SETTINGS | {
    "steps": 90_000,
    "rate_drops": (60 / 90, 80 / 90),
    "repeat_threshold": 0.001,
    "min_score": 1e-4,
    "max_detections": 300,
}
WHERE_TO_GET = (
    "The annotations come from https://www.lvisdataset.org/dataset, "
    "and the images from https://cocodataset.org/#download."
)


def version_in(root: Path) -> str:
    """Return the newest version whose training file is there."""
    return next((version for version in VERSIONS if _file(root, version, "train").exists()), VERSIONS[0])


def _file(root: Path, version: str, subset: str) -> Path:
    name = f"lvis_{version}_{subset}.json"
    return first_present(root / "lvis" / name, root / name)


def plan(root: Path, splits: Sequence[int], shot_counts: Sequence[int], seeds: Sequence[int], version: str) -> Plan:
    """Read LVIS's validation file, and return a setting for each seed."""
    if splits or shot_counts:
        raise RareboxError("LVIS has neither splits nor shots: it trains on all its boxes. Leave those options out.")
    train, val = _file(root, version, "train"), _file(root, version, "val")
    require_files([train, val], WHERE_TO_GET)
    test = load_dataset(val, purpose="eval", open_images=False)
    test = replace(test, samples=coco.place_images(test.samples, root, WHERE_TO_GET))
    rare = tuple(name for name, frequency in test.frequencies.items() if frequency == "r")

    def everything() -> list[Sample]:
        samples = load_dataset(train, purpose="all", open_images=False).samples
        return coco.place_images([sample for sample in samples if sample.labels], root, WHERE_TO_GET)

    return Plan(
        "lvis", test, [BenchmarkSetting(None, None, seed, rare, {"train.json": everything}, SETTINGS) for seed in seeds]
    )
