"""The size at which the proposing model sees images. It starts before any box is known, and follows the boxes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rarebox.config.settings import Settings
from rarebox.data.dataset import Dataset, Sample
from rarebox.data.transforms import ResizeSpec, tile_grid, window_size
from rarebox.training.augment.views import Crop, View
from rarebox.training.auto_config import auto_image_size

MAX_TILES = 4  # that are learned from in one image
TILE_TOLERANCE = 1.5


@dataclass(frozen=True)
class Framing:
    """A working size, and a tile size that is 0 for no tiles."""

    size: ResizeSpec
    tile: int = 0

    def views(self, sample: Sample, *, mirrored: bool = False) -> list[View]:
        """Return the whole image, and then its tiles."""
        windows = tile_grid(sample.size_wh, self.tile or None)
        return [View.of(Crop(sample, window, self.size.of(window_size(window)), mirrored)) for window in windows]

    def training_views(self, sample: Sample) -> list[View]:
        """Return the whole image, and the tiles that hold most of its labelled and rejected boxes."""
        whole, *tiles = self.views(sample)
        boxes = np.array([*sample.boxes, *(xyxy for _, xyxy in sample.rejected)])
        return [whole, *sorted(tiles, key=lambda view: -view.crops[0].place(boxes)[1].sum())[:MAX_TILES]]


def with_one_box(samples: Sequence[Sample], fraction: float) -> Dataset:
    """Return the images, each with one made-up box of that fraction of its sides."""
    plain = np.zeros(1, dtype=bool)
    boxes = (fraction * np.array([[0, 0, *sample.size_wh]]) for sample in samples)
    marked = [
        replace(s, boxes=b, labels=("",), crowd=plain, difficult=plain) for s, b in zip(samples, boxes, strict=True)
    ]
    return Dataset(marked, ("",))


def reframed(current: Framing, typical: Sequence[Sample], labelled: Sequence[Sample], settings: Settings) -> Framing:
    """Return the framing that suits the labelled boxes, given some `typical` images.

    Every change costs all the features again, so there are only two sizes, and a tile size stays while it is near.
    """
    patch, whole = current.size.multiple, replace(settings, tile=0)
    size, tile = auto_image_size(settings, Dataset([*labelled], ()), patch)
    if tile:
        is_near = tile / TILE_TOLERANCE < current.tile < tile * TILE_TOLERANCE
        return current if is_near else Framing(ResizeSpec(size, multiple=patch), tile)
    small, large = (auto_image_size(whole, with_one_box(typical, fraction), patch)[0] for fraction in (1, 1e-3))
    own_small, own_large = (
        auto_image_size(whole, with_one_box(labelled, fraction), patch)[0] for fraction in (1, 1e-3)
    )
    is_large = current.size.long_side == large or size > (own_small + own_large) / 2
    return Framing(ResizeSpec(large if is_large else small, multiple=patch))
