"""Few-shot COCO: the 20 classes of VOC are novel, and the other 60 base."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from rarebox.data.dataset import Sample
from rarebox.data.loading.load import load_dataset
from rarebox.errors import RareboxError
from rarebox.evaluation.protocols.common import (
    BenchmarkSetting,
    Plan,
    base_samples,
    first_present,
    require_files,
    seed_folder,
    with_images,
)
from rarebox.progress import log

NOVEL = (
    *("person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "boat", "bird", "cat"),
    *("dog", "horse", "sheep", "cow", "bottle", "chair", "couch", "potted plant", "dining table", "tv"),
)
SHOTS = (10, 30)
SETTINGS = {
    "steps": 110_000,
    "warmup_steps": 1_000,
    "rate_drops": (85 / 110, 100 / 110),
    "short_sides": (640, 800),
    "repeat_threshold": 0.025,
    "tuning_gradient_scale": 0.01,
    "min_score": 0.05,
    "max_detections": 100,
}
SETTINGS_BY_SHOTS = {10: {"background_count": 10_000}, 30: {"background_count": 20_000}}
WHERE_TO_GET = (
    "The images come from https://cocodataset.org/#download, "
    "and cocosplit from http://dl.yf.io/fs-det/datasets/cocosplit/."
)


def place_images(samples: Sequence[Sample], root: Path, where_to_get: str) -> list[Sample]:
    """Find COCO's images by their number. The 2014 and 2017 releases hold the same ones, under other names."""
    patterns = (
        *(f"{subset}2014/COCO_{subset}2014_{{}}.jpg" for subset in ("train", "val")),
        *(f"trainval2014/COCO_{subset}2014_{{}}.jpg" for subset in ("train", "val")),
        *(f"{subset}2017/{{}}.jpg" for subset in ("train", "val")),
    )
    usual = [(top, pattern) for top in (root / "coco", root) for pattern in patterns if (top / pattern).parent.is_dir()]
    if not usual:
        require_files([root / "coco/train2017", root / "coco/val2017"], f"The 2014 folders serve too. {where_to_get}")

    def place(sample: Sample) -> Path:
        number = Path(sample.name).stem.rpartition("_")[2]
        return first_present(*(top / pattern.format(number) for top, pattern in usual))

    return with_images(samples, place, where_to_get)


def _read_shots(path: Path, name: str, shots: int, root: Path) -> list[Sample]:
    listed = load_dataset(path, purpose="all", open_images=False)
    counts = listed.box_counts()
    if list(counts) != [name]:
        raise RareboxError(f"{path}: should hold boxes of {name} alone, and has {', '.join(counts) or 'none'}.")
    if counts[name] != shots:
        log.warning(f"{path}: holds {counts[name]} usable boxes, not {shots}.")
    return place_images([sample for sample in listed.samples if sample.labels], root, WHERE_TO_GET)


def plan(root: Path, splits: Sequence[int], shot_counts: Sequence[int], seeds: Sequence[int]) -> Plan:
    """Read TFA's `cocosplit` files, and return a setting for each shot count and seed."""
    if splits:
        raise RareboxError("--split: COCO has one split. Leave it out.")
    folder = root / "cocosplit"
    datasplits = folder / "datasplit/5k.json", folder / "datasplit/trainvalno5k.json"
    files = {
        (shots, seed): {n: seed_folder(folder, seed) / f"full_box_{shots}shot_{n}_trainval.json" for n in NOVEL}
        for shots, seed in product(shot_counts or SHOTS, seeds)
    }
    require_files([*datasplits, *(path for by_class in files.values() for path in by_class.values())], WHERE_TO_GET)
    test = load_dataset(datasplits[0], purpose="eval", open_images=False)
    test = replace(test, samples=place_images(test.samples, root, WHERE_TO_GET))

    def base() -> list[Sample]:
        everything = load_dataset(datasplits[1], purpose="all", open_images=False)
        return place_images(base_samples(everything.samples, NOVEL), root, WHERE_TO_GET)

    tasks = []
    for (shots, seed), by_class in files.items():
        samples = [sample for name, path in by_class.items() for sample in _read_shots(path, name, shots, root)]
        sources = {"base.json": base, f"{shots}shot-seed{seed}.json": samples.copy}
        tasks.append(BenchmarkSetting(None, shots, seed, NOVEL, sources, SETTINGS | SETTINGS_BY_SHOTS.get(shots, {})))
    return Plan("coco", test, tasks)
