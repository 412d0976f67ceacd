"""Plans the frozen presets' offline augmentation. A view costs a pass of the backbone, so rare classes get most."""

import math
import random
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from rarebox.data.dataset import Dataset, Sample
from rarebox.data.transforms import ResizeSpec, Window, tile_grid, window_size
from rarebox.training.augment.mosaic import mosaic
from rarebox.training.augment.views import Crop, View
from rarebox.training.engine.run import seed_of

ZOOMS = (1.0, 1.0, 0.7, 0.85, 1.15, 0.55, 0.7, 1.1)  # of an image's views in turn; every second one is mirrored
NOVEL_FRACTION_OF_MOSAICS = 0.6
MIN_SIDE_BESIDE_TILES = 16  # pixels in the view of a whole image whose tiles show the small objects


@dataclass(frozen=True)
class ViewBudget:
    """How many views of each kind to compute."""

    views: int  # images get further views until there are this many
    novel_views: int  # of an image that holds a novel class
    mosaics: int
    tiles: int  # beyond those that hold a novel class


def _cover(sample: Sample, tiles: list[Window], novel: Collection[str]) -> list[tuple[Window, bool]]:
    """Return few tiles that hold every box that fits in one, and whether each holds a novel box."""
    corners, boxes = np.array(tiles)[:, None], sample.boxes[~sample.ignored]
    holds = ((corners[..., :2] <= boxes[:, :2] + 1) & (corners[..., 2:] >= boxes[:, 2:] - 1)).sum(axis=2) == 2
    is_novel = np.array([name in novel for name in sample.labels], dtype=bool)[~sample.ignored]
    chosen = []
    while holds.any():
        best = int(holds.sum(axis=1).argmax())
        chosen.append((tiles[best], bool((holds[best] & is_novel).any())))
        holds &= ~holds[best]
    return chosen


def _windows(
    dataset: Dataset, novel: Collection[str], tile: int | None, max_tiles: int
) -> list[tuple[Sample, Window, bool]]:
    """Return the windows worth a look, and whether each shows a novel object at a size to learn from."""
    chosen, generator = [], random.Random(0)
    optional: list[tuple[int, Window, bool]] = []
    for number, sample in enumerate(dataset.samples):
        whole, *tiles = tile_grid(sample.size_wh, tile)
        chosen.append((number, whole, not tiles and any(name in novel for name in sample.labels)))
        if tiles:
            cover = dict(_cover(sample, tiles, novel))
            cover.setdefault(generator.choice(tiles), False)  # so that the empty parts are seen too
            for window, rare in cover.items():
                (chosen if rare else optional).append((number, window, rare))
    chosen += generator.sample(optional, min(len(optional), max(max_tiles, 2 * len(dataset.samples))))
    return [(dataset.samples[number], window, rare) for number, window, rare in sorted(chosen)]


def _mosaics(dataset: Dataset, novel: Collection[str], size: ResizeSpec, tile: int | None, count: int) -> list[View]:
    boxes: dict[str, list[tuple[Sample, int]]] = {}
    for sample in dataset.samples:
        for number in np.flatnonzero(~sample.ignored).tolist():
            boxes.setdefault(sample.labels[number], []).append((sample, number))
    rare, common = sorted(set(boxes) & set(novel)), sorted(set(boxes) - set(novel))
    generator = random.Random(0)

    def pick() -> tuple[Sample, int]:
        # Common classes are there too, or else a mosaic's seams would come to mean "novel".
        names = rare if not common or generator.random() < NOVEL_FRACTION_OF_MOSAICS else common
        return generator.choice(boxes[generator.choice(names)])

    def last_window(sample: Sample) -> tuple[int, int]:
        return window_size(tile_grid(sample.size_wh, tile)[-1])

    canvas = Counter(size.of(last_window(sample)) for sample in dataset.samples).most_common(1)[0][0]
    return [
        mosaic(pick, lambda sample: size.long_side / max(last_window(sample)), canvas, generator)
        for _ in range(count if rare else 0)
    ]


def plan_views(
    dataset: Dataset, novel: Collection[str], size: ResizeSpec, tile: int | None, budget: ViewBudget
) -> tuple[list[list[View]], list[View]]:
    """Return the views of each window, and the mosaics. The seed has no say, so every seed shares one cache."""
    chosen = _windows(dataset, novel, tile, budget.tiles)
    groups, each = [], min(len(ZOOMS), max(1.0, budget.views / len(chosen)))
    for sample, window, rare in chosen:
        rounding = seed_of(sample.digest, window) / 2**32
        count = max(math.floor(each + rounding), budget.novel_views if rare else 1)
        has_tiles = window == (0, 0, *sample.size_wh) and len(tile_grid(sample.size_wh, tile)) > 1
        min_box_side = MIN_SIDE_BESIDE_TILES if has_tiles else 0
        groups.append(
            [
                View.of(
                    Crop(sample, window, size.of(window_size(window), zoom), turn % 2 == 1, min_box_side=min_box_side)
                )
                for turn, zoom in enumerate(ZOOMS[: 1 if has_tiles else count])
            ]
        )
    return groups, _mosaics(dataset, novel, size, tile, budget.mosaics)
