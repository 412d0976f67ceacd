"""MPSR's object pyramids: one object of each image, cropped square at several sizes. O: objects."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rarebox.training.augment.views import Crop, View

# A crop's side, and the levels that it feeds for objectness and for the head. Level 0 is P2.
LEVELS_BY_SIDE = {32: (0, 0), 64: (1, 0), 128: (2, 0), 256: (3, 1), 512: (4, 2), 800: (4, 3)}
SHIFT = 0.05  # of the crop's side, at most


class ObjectPyramids(NamedTuple):
    """The object crops of one micro-batch."""

    pixels: list[Tensor]  # (O, side, side, 3) for each side
    labels: Tensor  # (O,)


def pyramid_sides(short_side: int) -> list[int]:
    """Return the sides of the crops. One larger than the images would teach a size that is never met."""
    return [side for side in LEVELS_BY_SIDE if side <= max(short_side, min(LEVELS_BY_SIDE))]


def object_crop(crop: Crop, box: np.ndarray, shift: np.ndarray, side: int) -> View:
    """Return the square around a box. What lies outside the image stays blank."""
    reach = max(1.0, *(box[2:] - box[:2]))
    corner = (box[:2] + box[2:] - reach) / 2 + shift * reach
    low = corner.round().clip(0, np.subtract(crop.sample.size_wh, 1))
    high = (corner + reach).round().clip(low + 1, crop.sample.size_wh)
    left, top = ((low - corner) * side / reach).round().clip(0, side - 1).astype(int).tolist()
    width, height = np.ceil((high - low) * side / reach).clip(1, (side - left, side - top)).astype(int).tolist()
    x0, y0, x1, y1 = map(math.floor, (*low, *high))
    place = (side - left - width if crop.mirrored else left), top
    return View((Crop(crop.sample, (x0, y0, x1, y1), (width, height), crop.mirrored, place),), (side, side))


def object_pyramids_of(
    crops: Sequence[Crop], sides: Sequence[int], class_index: Mapping[str, int], rng: random.Random
) -> ObjectPyramids | None:
    """Return the crops of a random object in each image that has one, or None if there is nothing to crop."""
    labels, pyramids = [], []
    for crop in crops:
        if sides and (objects := np.flatnonzero(~crop.sample.ignored).tolist()):
            number, shift = rng.choice(objects), np.array([rng.uniform(-SHIFT, SHIFT) for _ in "xy"])
            labels.append(class_index[crop.sample.labels[number]])
            pyramids.append([object_crop(crop, crop.sample.boxes[number], shift, side).render() for side in sides])
    if not labels:
        return None
    return ObjectPyramids(
        [torch.from_numpy(np.stack(alike)) for alike in zip(*pyramids, strict=True)], torch.tensor(labels)
    )
