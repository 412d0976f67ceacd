"""How an image becomes the network's input: whole, at the working size, and in tiles where objects are small."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

TILE_OVERLAP = 0.25

Window = tuple[int, int, int, int]  # xyxy in the image's pixels


@dataclass(frozen=True)
class ResizeSpec:
    """The resize rule: scale to fit the limits, and round each side to a multiple, such as the patch size."""

    long_side: int
    short_side: int | None = None  # a second limit, where there is one
    multiple: int = 1

    def of(self, size_wh: tuple[int, int], zoom: float = 1.0) -> tuple[int, int]:
        """Return the width and height at which the network sees an image."""
        scale = zoom * min(self.long_side / max(size_wh), (self.short_side or math.inf) / min(size_wh))
        width, height = (max(2, math.floor(side * scale / self.multiple + 0.5)) * self.multiple for side in size_wh)
        return width, height


def window_size(window: Window) -> tuple[int, int]:
    """Return a window's width and height."""
    return window[2] - window[0], window[3] - window[1]


def resized(image: Image.Image, window: Window, size_wh: tuple[int, int]) -> NDArray[np.uint8]:
    """Return a window of the image as (H, W, 3) pixels."""
    return np.array(image.resize(size_wh, Image.Resampling.BICUBIC, box=window))


def tile_grid(size_wh: tuple[int, int], tile: int | None) -> list[Window]:
    """Return the whole image, and after it overlapping tiles if it is clearly larger than one."""
    whole = (0, 0, *size_wh)
    if tile is None or max(size_wh) <= tile * (1 + TILE_OVERLAP):
        return [whole]
    spans = []
    for side in size_wh:
        length = min(tile, side)
        count = 1 + math.ceil((side - length) / (tile * (1 - TILE_OVERLAP)))
        spans.append(
            [(start, start + length) for start in np.linspace(0, side - length, count).round().astype(int).tolist()]
        )
    return [whole, *((x0, y0, x1, y1) for y0, y1 in spans[1] for x0, x1 in spans[0])]
