"""Resolves the settings that follow from the data: the image size, the tile size and the number of detections."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from rarebox.config.methods import centres_of
from rarebox.config.presets import PRESETS
from rarebox.config.settings import SMALLEST_TILE, ResolvedSettings, Settings
from rarebox.data.dataset import Dataset
from rarebox.data.transforms import ResizeSpec

WANTED_PATCHES = 2.4  # across a small object
TILE_BELOW_PATCHES = 1.3
DETECTIONS = (100, 600)
MAX_ENLARGEMENT = {"whole": 3.0, "tile": 1.25}
SHORT_TO_LONG_SIDE = 800 / 1333  # Faster R-CNN's


def auto_max_detections(dataset: Dataset) -> int:
    """Return a limit with room for the detections of a crowded image."""
    crowded = np.quantile([len(sample.labels) for sample in dataset.samples], 0.99, method="lower")
    return int(np.clip(1.5 * crowded, *DETECTIONS))


def auto_image_size(settings: Settings, dataset: Dataset, patch: int) -> tuple[int, int]:
    """Return the image size, and a tile size that is 0 unless small objects would vanish without tiles."""
    long_sides = np.array([max(sample.size_wh) for sample in dataset.samples])
    aspect = float(np.median([min(sample.size_wh) for sample in dataset.samples] / long_sides))
    sides = [np.sqrt((s.boxes[:, 2:] - s.boxes[:, :2]).prod(axis=1))[~s.ignored] for s in dataset.samples]
    small_pixels = float(np.quantile(np.concatenate(sides), 0.25))
    small_fraction = float(np.quantile(np.concatenate([b / n for b, n in zip(sides, long_sides, strict=True)]), 0.25))
    min_patches, max_patches = PRESETS[settings.preset].patch_budget
    usual_side = float(np.median(long_sides))

    across = min(max(WANTED_PATCHES / small_fraction, math.sqrt(min_patches / aspect)), math.sqrt(max_patches / aspect))
    across = min(across, max(8.0, MAX_ENLARGEMENT["whole"] * usual_side / patch))
    across = max(2, round(across if settings.image_size == "auto" else settings.image_size / patch))
    if settings.tile == "auto" and across * small_fraction < TILE_BELOW_PATCHES:
        square = round(math.sqrt(max_patches)) if settings.image_size == "auto" else across
        fitting = max(square * small_pixels / WANTED_PATCHES, square * patch / MAX_ENLARGEMENT["tile"], SMALLEST_TILE)
        if usual_side > 1.5 * fitting:
            return square * patch, round(fitting)
    return across * patch, 0 if settings.tile == "auto" else settings.tile


def resolve(settings: Settings, dataset: Dataset, size_multiple: int) -> tuple[ResolvedSettings, ResizeSpec]:
    """Return the settings with the values that the data and the method choose, and how images are to be resized."""
    values: dict[str, Any] = {**asdict(settings), "centres": centres_of(settings)}
    if settings.max_detections == "auto":
        values["max_detections"] = auto_max_detections(dataset)
    if PRESETS[settings.preset].frozen:
        values["image_size"], values["tile"] = auto_image_size(settings, dataset, size_multiple)
        size = ResizeSpec(values["image_size"], multiple=size_multiple)
    else:
        size = ResizeSpec(values["image_size"], round(values["image_size"] * SHORT_TO_LONG_SIDE))
    return ResolvedSettings(**values), size
