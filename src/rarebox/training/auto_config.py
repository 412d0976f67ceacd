"""Resolves the settings that follow from the data: the image size, the tile size and the number of proposals."""

import math
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from rarebox.config.architecture import Architecture, RCNNArchitecture
from rarebox.config.methods import centres_of
from rarebox.config.model_card import ModelCard
from rarebox.config.presets import PRESETS
from rarebox.config.settings import SMALLEST_TILE, ResolvedSettings, Settings
from rarebox.data.dataset import Dataset
from rarebox.data.transforms import ResizeSpec

# Patches across an object: that are wanted, and under which tiles are used. Each for the lower quartile of all boxes,
# and for the median box of the class with the smallest ones.
WANTED_PATCHES, CLASS_PATCHES = 2.4, 2.0
TILE_BELOW_PATCHES, TILE_CLASS_BELOW_PATCHES = 1.3, 0.9
MIN_PATCHES = 2  # across an image
PROPOSALS = (100, 600)
MAX_ENLARGEMENT = {"whole": 3.0, "tile": 1.25}
SHORT_TO_LONG_SIDE = 800 / 1333  # Faster R-CNN's


def with_room(spec: Architecture, dataset: Dataset) -> Architecture:
    """Return the architecture with enough proposals for crowded images, or enough NMS candidates for many classes."""
    if isinstance(spec, RCNNArchitecture):
        return msgspec.structs.replace(spec, candidates=4000) if len(dataset.classes) > 200 else spec
    crowded = np.quantile([len(sample.labels) for sample in dataset.samples], 0.99, method="lower")
    return msgspec.structs.replace(spec, min_proposals=int(np.clip(1.5 * crowded, *PROPOSALS)))


class _Sizes(NamedTuple):
    pixels: float  # the square root of a box's area
    fraction: float  # that, divided by the long side of its image


def _box_sizes(dataset: Dataset) -> tuple[_Sizes, dict[str, _Sizes]]:
    """Return the lower quartile of all boxes' sizes, and the median of each class's."""
    by_class: dict[str, list[tuple[float, float]]] = {}
    for sample in dataset.samples:
        for name, (x0, y0, x1, y1), crowd, difficult in sample.objects():
            if not crowd and not difficult:
                side = math.sqrt((x1 - x0) * (y1 - y0))
                by_class.setdefault(name, []).append((side, side / max(sample.size_wh)))
    quartile = _Sizes(*np.quantile([row for rows in by_class.values() for row in rows], 0.25, axis=0).tolist())
    return quartile, {name: _Sizes(*np.median(rows, axis=0).tolist()) for name, rows in by_class.items()}


def _tile_for(pixels: float, across: int, patch: int, dataset: Dataset) -> int:
    """Return the tile in which objects of that size span WANTED_PATCHES, or 0 if the images are too small to gain."""
    tile = max(across * pixels / WANTED_PATCHES, across * patch / MAX_ENLARGEMENT["tile"], SMALLEST_TILE)
    return round(tile) if np.median([max(sample.size_wh) for sample in dataset.samples]) > 1.5 * tile else 0


def auto_image_size(settings: Settings, dataset: Dataset, patch: int) -> tuple[int, int]:
    """Return the image size, and a tile size that is 0 unless many objects, or a whole class, would vanish without."""
    long_sides = np.array([max(sample.size_wh) for sample in dataset.samples])
    aspect = float(np.median([min(sample.size_wh) for sample in dataset.samples] / long_sides))
    (quartile, by_class), (min_patches, max_patches) = _box_sizes(dataset), PRESETS[settings.preset].patch_budget
    smallest = min(by_class.values(), key=lambda sizes: sizes.fraction)

    wanted = max(WANTED_PATCHES / quartile.fraction, CLASS_PATCHES / smallest.fraction)
    across = min(max(wanted, math.sqrt(min_patches / aspect)), math.sqrt(max_patches / aspect))
    across = min(across, max(8.0, MAX_ENLARGEMENT["whole"] * float(np.median(long_sides)) / patch))
    across = max(MIN_PATCHES, round(across if settings.image_size == "auto" else settings.image_size / patch))
    scale = PRESETS[settings.preset].tile_limit_scale
    limits = (quartile, scale * TILE_BELOW_PATCHES), (smallest, scale * TILE_CLASS_BELOW_PATCHES)
    if settings.tile == "auto" and (small := [s.pixels for s, limit in limits if across * s.fraction < limit]):
        square = round(math.sqrt(max_patches)) if settings.image_size == "auto" else across
        if tile := _tile_for(min(small), square, patch, dataset):
            return square * patch, tile
    return across * patch, 0 if settings.tile == "auto" else settings.tile


def untiled_classes(dataset: Dataset, size: ResizeSpec, tile: int) -> list[str]:
    """Return the classes that the whole image shows well enough, and of which a tile would show only pieces."""
    by_class = _box_sizes(dataset)[1] if tile else {}
    across = size.long_side / size.multiple
    return [n for n, sizes in by_class.items() if across * sizes.fraction > WANTED_PATCHES and sizes.pixels > tile / 2]


def with_tiles_for(card: ModelCard, dataset: Dataset) -> ModelCard:
    """Return the card with tiles for those of the dataset's classes that need some. A tile size that it has stays."""
    size = card.working_size
    if not card.may_tile or not PRESETS[card.settings["preset"]].frozen or not (small := _too_small(dataset, card)):
        return card
    if card.settings["tile"]:
        return replace(card, untiled=[name for name in card.untiled if name not in small])
    tile = _tile_for(min(small.values()), size.long_side // size.multiple, size.multiple, dataset)
    untiled = [name for name in card.classes if name not in small] if tile else []
    return replace(card, settings=card.settings | {"tile": tile}, untiled=untiled)


def _too_small(dataset: Dataset, card: ModelCard) -> dict[str, float]:
    by_class, size = _box_sizes(dataset)[1] if dataset.classes else {}, card.working_size
    limit = (
        PRESETS[card.settings["preset"]].tile_limit_scale * TILE_CLASS_BELOW_PATCHES * size.multiple / size.long_side
    )
    return {name: by_class[name].pixels for name in dataset.classes if by_class[name].fraction < limit}


def resolve(settings: Settings, dataset: Dataset, size_multiple: int) -> tuple[ResolvedSettings, ResizeSpec]:
    """Return the settings with the values that the data and the method choose, and how images are to be resized."""
    values: dict[str, Any] = {**asdict(settings), "centres": centres_of(settings)}
    if PRESETS[settings.preset].frozen:
        values["image_size"], values["tile"] = auto_image_size(settings, dataset, size_multiple)
        size = ResizeSpec(values["image_size"], multiple=size_multiple)
    else:
        size = ResizeSpec(values["image_size"], round(values["image_size"] * SHORT_TO_LONG_SIDE))
    return ResolvedSettings(**values), size
