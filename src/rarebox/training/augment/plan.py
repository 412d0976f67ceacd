"""Plans the frozen presets' offline augmentation. A view costs a pass of the backbone, so rare classes get most."""

import math
import random
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from rarebox.data.dataset import Dataset, Sample
from rarebox.data.transforms import ResizeSpec, Window, tile_grid, window_size
from rarebox.training.augment.mosaic import mosaic
from rarebox.training.augment.views import Crop, View
from rarebox.training.engine.run import seed_of

ZOOMS = (1.0, 1.0, 0.7, 0.85, 1.15, 0.55, 0.7, 1.1)  # of an image's views in turn; every second one is mirrored
RARE_FRACTION_OF_MOSAICS = 0.6
MIN_SIDE_BESIDE_TILES = 16  # pixels in the view of a whole image whose tiles show the small objects


@dataclass(frozen=True)
class ViewBudget:
    """How many views of each kind to compute."""

    views: int  # images get further views until there are this many
    rare_views: float  # of an image that holds a class of `rarity` 1
    mosaics: int
    tiles: int  # beyond those that hold a rare class


@dataclass(frozen=True)
class ViewPlanner:
    """Plans the views for one model. The seed has no say, so that every seed shares one feature cache."""

    size: ResizeSpec
    tile: int | None
    rarity: Mapping[str, float]  # by class
    untiled: Collection[str] = ()  # the classes that need no tiles

    def _cover(self, sample: Sample, tiles: list[Window]) -> dict[Window, float]:
        """Return few tiles that hold every box that needs one, each with the rarity of its rarest box."""
        objects = sample.select(~sample.ignored)
        given = [*zip(objects.labels, objects.boxes, strict=True), *sample.rejected]
        boxes = [(name, box) for name, box in given if name not in self.untiled]
        corners, xyxy = np.array(tiles)[:, None], np.array([box for _, box in boxes]).reshape(-1, 4)
        holds = ((corners[..., :2] <= xyxy[:, :2] + 1) & (corners[..., 2:] >= xyxy[:, 2:] - 1)).sum(axis=2) == 2
        rarities, chosen = np.array([self.rarity.get(name, 0.0) for name, _ in boxes]), {}
        while holds.any():
            best = int(holds.sum(axis=1).argmax())
            chosen[tiles[best]] = float(rarities[holds[best]].max())
            holds &= ~holds[best]
        return chosen

    def _windows(self, dataset: Dataset, max_tiles: int) -> list[tuple[Sample, Window, float]]:
        """Return the windows worth a look, each with the rarity of the rarest class that it shows well."""
        chosen, generator = [], random.Random(0)
        optional: list[tuple[int, Window, float]] = []
        for index, sample in enumerate(dataset.samples):
            whole, *tiles = tile_grid(sample.size_wh, self.tile)
            shown = [name for name in sample.labels if not tiles or name in self.untiled]
            chosen.append((index, whole, max((self.rarity.get(name, 0.0) for name in shown), default=0.0)))
            if tiles:
                cover = self._cover(sample, tiles)
                cover.setdefault(generator.choice(tiles), 0.0)  # so that the empty parts are seen too
                for window, rarity in cover.items():
                    (chosen if generator.random() < rarity else optional).append((index, window, rarity))
        chosen += generator.sample(optional, min(len(optional), max(max_tiles, 2 * len(dataset.samples))))
        return [(dataset.samples[index], window, rarity) for index, window, rarity in sorted(chosen)]

    def mosaics(self, dataset: Dataset, count: int) -> list[View]:
        """Return mosaics in which the rarer a class is, the more often its objects appear."""
        boxes: dict[str, list[tuple[Sample, int]]] = {}
        for sample in dataset.samples:
            for index in np.flatnonzero(~sample.ignored).tolist():
                boxes.setdefault(sample.labels[index], []).append((sample, index))
        names, generator = sorted(boxes), random.Random(0)
        rare = np.array([self.rarity[name] for name in names])
        if not rare.any():
            return []
        # Common classes are there too, or else a mosaic's seams would come to mean "rare".
        weights = RARE_FRACTION_OF_MOSAICS * rare / rare.sum()
        weights += (1 - RARE_FRACTION_OF_MOSAICS) * (1 - rare) / max(1.0, (1 - rare).sum())

        def pick() -> tuple[Sample, int, float]:
            sample, index = generator.choice(boxes[generator.choices(names, weights.tolist())[0]])
            window = tile_grid(sample.size_wh, self.tile)[0 if sample.labels[index] in self.untiled else -1]
            return sample, index, self.size.long_side / max(window_size(window))

        shapes = Counter(self.size.of(window_size(tile_grid(s.size_wh, self.tile)[-1])) for s in dataset.samples)
        return [mosaic(pick, shapes.most_common(1)[0][0], generator) for _ in range(count)]

    def views(self, dataset: Dataset, budget: ViewBudget) -> list[list[View]]:
        """Return, for each whole image and each chosen tile, its mirrored and rescaled views."""
        chosen = self._windows(dataset, budget.tiles)
        groups, each = [], min(len(ZOOMS), max(1.0, budget.views / max(1, len(chosen))))
        for sample, window, rarity in chosen:
            has_tiles = window == (0, 0, *sample.size_wh) and len(tile_grid(sample.size_wh, self.tile)) > 1
            wanted = max(1.0 if has_tiles and not self.untiled else each, 1 + rarity * (budget.rare_views - 1))
            count, side = math.floor(wanted + seed_of(sample.digest, window) / 2**32), MIN_SIDE_BESIDE_TILES * has_tiles
            sizes = (self.size.of(window_size(window), zoom) for zoom in ZOOMS[:count])
            groups.append(
                [View.of(Crop(sample, window, wh, n % 2 == 1, min_box_side=side)) for n, wh in enumerate(sizes)]
            )
        return groups
