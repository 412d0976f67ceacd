"""The working size, the tile size and the number of detections that suit the data's boxes."""

import math
from dataclasses import replace

import numpy as np

from rarebox.config.settings import SMALLEST_TILE, Settings
from rarebox.data.dataset import Dataset

PATCH_BUDGETS = {"fast": (780, 1040), "accurate": (780, 1700)}  # the fewest and the most patches in a view
WANTED_PATCHES = 2.4  # across a small object
TILE_BELOW_PATCHES = 1.3
DETECTIONS = (100, 600)
MOST_ENLARGEMENT = {"whole": 3.0, "tile": 1.25}


def auto_max_detections(settings: Settings, dataset: Dataset) -> Settings:
    """Return the settings with room for the detections of a crowded image."""
    crowded = np.quantile([len(sample.labels) for sample in dataset.samples], 0.99, method="lower")
    return replace(settings, max_detections=settings.max_detections or int(np.clip(1.5 * crowded, *DETECTIONS)))


def auto_image_size(settings: Settings, dataset: Dataset, patch: int) -> Settings:
    """Return the settings with an image size, and with a tile size if small objects would vanish without one."""
    long_sides = np.array([max(sample.size_wh) for sample in dataset.samples])
    aspect = float(np.median([min(sample.size_wh) for sample in dataset.samples] / long_sides))
    sides = [np.sqrt((s.boxes[:, 2:] - s.boxes[:, :2]).prod(axis=1))[~s.ignored] for s in dataset.samples]
    small_pixels = float(np.quantile(np.concatenate(sides), 0.25))
    small_share = float(np.quantile(np.concatenate([b / n for b, n in zip(sides, long_sides, strict=True)]), 0.25))
    fewest, most = PATCH_BUDGETS[settings.preset]
    usual_side = float(np.median(long_sides))

    across = min(max(WANTED_PATCHES / small_share, math.sqrt(fewest / aspect)), math.sqrt(most / aspect))
    across = min(across, max(8.0, MOST_ENLARGEMENT["whole"] * usual_side / patch))
    across = max(2, round(settings.image_size / patch if settings.image_size else across))
    tile = settings.tile
    if tile is None and across * small_share < TILE_BELOW_PATCHES:
        square = across if settings.image_size else round(math.sqrt(most))
        fitting = max(square * small_pixels / WANTED_PATCHES, square * patch / MOST_ENLARGEMENT["tile"], SMALLEST_TILE)
        if usual_side > 1.5 * fitting:
            across, tile = square, round(fitting)
    return replace(settings, image_size=across * patch, tile=tile or None)
