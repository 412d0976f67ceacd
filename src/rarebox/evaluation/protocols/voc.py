"""Few-shot PASCAL VOC: 15 base and 5 novel classes, in three splits."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path, PureWindowsPath

import numpy as np

from rarebox.data.dataset import Dataset, Sample
from rarebox.data.loading.load import load_dataset
from rarebox.errors import RareboxError
from rarebox.evaluation.protocols.common import (
    BenchmarkSetting,
    Plan,
    base_samples,
    first_present,
    keep_boxes,
    require_files,
    seed_folder,
    with_images,
)
from rarebox.files.parsing import read_lines
from rarebox.progress import log

NOVEL = {
    1: ("bird", "bus", "cow", "motorbike", "sofa"),
    2: ("aeroplane", "bottle", "cow", "horse", "sofa"),
    3: ("boat", "cat", "motorbike", "sheep", "sofa"),
}
SHOTS = (1, 2, 3, 5, 10)
SETTINGS = {
    "steps": 20_000,
    "warmup_steps": 200,
    "rate_drops": (12 / 20, 16 / 20),
    "short_sides": (480, 800),
    "repeat_threshold": 0.01,
    "background_count": 7_000,
    "min_score": 0.05,
    "max_detections": 100,
}
TFA_STEPS_PER_SHOT = 4_000  # FsDet's fine-tuning
SETTINGS_BY_SHOTS = {2: {"repeat_threshold": 0.05}}
WHERE_TO_GET = (
    "VOC2007 (trainval and test) and VOC2012 come from http://host.robots.ox.ac.uk/pascal/VOC/, "
    "and vocsplit from http://dl.yf.io/fs-det/datasets/vocsplit/."
)


def _read_split(listing: Path) -> Dataset:
    year = listing.parents[2]
    require_files((year / "Annotations" / f"{stem}.xml" for stem in read_lines(listing) if stem), WHERE_TO_GET)
    subset = load_dataset(listing, purpose="all", open_images=False)
    # The XML counts pixels from 1 and includes both ends.
    shifted = (replace(s, boxes=(s.boxes - (1, 1, 0, 0)).clip(min=0)) for s in subset.samples)
    samples = with_images(shifted, lambda s: year / "JPEGImages" / f"{Path(s.name).stem}.jpg", WHERE_TO_GET)
    return replace(subset, samples=samples)


def draw_shots(listing: Path, by_stem: Mapping[str, Sample], name: str, shots: int, seed: int) -> list[tuple[str, int]]:
    """Return the image stem and the row of each shot. A list names images, which may hold more objects than wanted."""
    stems = dict.fromkeys(PureWindowsPath(line).stem for line in read_lines(listing) if line)
    if unknown := [stem for stem in stems if stem not in by_stem]:
        raise RareboxError(f"{listing}: lists {unknown[0]}, which is in neither VOC2007's trainval nor VOC2012's.")
    objects = [(stem, row) for stem in stems for row, label in enumerate(by_stem[stem].labels) if label == name]
    if not objects:
        raise RareboxError(f"{listing}: none of its images has a box of {name}.")
    if len(objects) < shots:
        log.warning(f"{listing}: its images hold only {len(objects)} different boxes of {name}.")
    # A checksum, since `hash` differs between processes.
    order = np.random.default_rng([seed, shots, zlib.crc32(name.encode())]).permutation(len(objects))
    return [objects[index] for index in sorted(order[:shots])]


def _shot_samples(drawn: list[tuple[str, int]], by_stem: Mapping[str, Sample]) -> list[Sample]:
    stems = dict.fromkeys(stem for stem, _ in drawn)
    return [keep_boxes(by_stem[stem], [row for own, row in drawn if own == stem]) for stem in stems]


def plan(root: Path, splits: Sequence[int], shot_counts: Sequence[int], seeds: Sequence[int]) -> Plan:
    """Read VOC2007, VOC2012 and TFA's shot lists, and return a setting for each split, shot count and seed."""
    if unknown := [split for split in splits if split not in NOVEL]:
        raise RareboxError(f"--split {unknown[0]}: VOC has splits 1, 2 and 3.")
    old, new = (first_present(root / year, root / "VOCdevkit" / year) for year in ("VOC2007", "VOC2012"))
    listings = [
        year / f"ImageSets/Main/{subset}.txt" for year, subset in ((old, "test"), (old, "trainval"), (new, "trainval"))
    ]
    lists = {
        (split, shots, seed): {
            name: seed_folder(root / "vocsplit", seed) / f"box_{shots}shot_{name}_train.txt" for name in NOVEL[split]
        }
        for split, shots, seed in product(splits or [1], shot_counts or SHOTS, seeds)
    }
    require_files([*listings, *(path for by_class in lists.values() for path in by_class.values())], WHERE_TO_GET)
    test, *trainval = map(_read_split, listings)
    by_stem = {sample.path.stem: sample for subset in trainval for sample in subset.samples}
    tasks = []
    for (split, shots, seed), by_class in lists.items():
        drawn = [shot for name, path in by_class.items() for shot in draw_shots(path, by_stem, name, shots, seed)]
        sources = {
            f"split{split}-base.json": partial(base_samples, by_stem.values(), NOVEL[split]),
            f"split{split}-{shots}shot-seed{seed}.json": partial(_shot_samples, drawn, by_stem),
        }
        settings = SETTINGS | SETTINGS_BY_SHOTS.get(shots, {}) | {"tuning_steps": TFA_STEPS_PER_SHOT * shots}
        tasks.append(BenchmarkSetting(split, shots, seed, NOVEL[split], sources, settings))
    return Plan("voc07", test, tasks)
