"""How an image becomes the network's input: whole, at the working size, and in tiles where objects are small."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray
from PIL import Image

TILE_STRIDE_QUARTERS = 3  # at most, so tiles overlap by a quarter or more

Window = tuple[int, int, int, int]  # xyxy in the image's pixels


@dataclass(frozen=True)
class ResizeSpec:
    """The resize rule: scale to fit the limits, and round each side to a multiple, such as the patch size."""

    long_side: int
    short_side: int | None = None  # a second limit, where there is one
    multiple: int = 1

    def of(self, size_wh: tuple[int, int], zoom: float = 1.0) -> tuple[int, int]:
        """Return the width and height at which the network sees an image."""
        # Exact, so that a side half way between two multiples is rounded as the exported graph's integers round it.
        scale = min(Fraction(self.long_side, max(size_wh)), Fraction(self.short_side or self.long_side, min(size_wh)))
        multiples = (side * scale * Fraction(zoom) / self.multiple for side in size_wh)
        width, height = (max(2, math.floor(count + Fraction(1, 2))) * self.multiple for count in multiples)
        return width, height


def window_size(window: Window) -> tuple[int, int]:
    """Return a window's width and height."""
    return window[2] - window[0], window[3] - window[1]


def resized(image: Image.Image, window: Window, size_wh: tuple[int, int]) -> NDArray[np.uint8]:
    """Return a window of the image as (H, W, 3) pixels."""
    return np.array(image.resize(size_wh, Image.Resampling.BICUBIC, box=window))


def padded_crop(image: Image.Image, window: Window) -> Image.Image:
    """Return a window that may reach outside the image, where it is black. `Image.crop` refuses large ones."""
    canvas = Image.new("RGB", window_size(window))
    canvas.paste(image, (-window[0], -window[1]))
    return canvas


def box_crops(image: Image.Image, boxes: NDArray[np.float64], context: float, side: int) -> NDArray[np.uint8]:
    """Return (N, side, side, 3) pixels of (N, 4) boxes, each enlarged by `context`."""
    margins = (boxes[:, 2:] - boxes[:, :2]) * ((context - 1) / 2)
    crops = np.empty((len(boxes), side, side, 3), dtype=np.uint8)
    for crop, (x0, y0, x1, y1) in zip(crops, (boxes + np.hstack([-margins, margins])).tolist(), strict=True):
        left, top = math.floor(x0) - 1, math.floor(y0) - 1
        around = padded_crop(image, (left, top, math.ceil(x1) + 1, math.ceil(y1) + 1))
        exact = x0 - left, y0 - top, x1 - left, y1 - top
        crop[:] = np.asarray(around.resize((side, side), Image.Resampling.BILINEAR, exact, reducing_gap=3))
    return crops


def largest_whole(tile: int) -> int:
    """Return the longest side of an image that is not cut into tiles of this size."""
    return tile * 5 // 4


def tile_grid(size_wh: tuple[int, int], tile: int | None) -> list[Window]:
    """Return the whole image, and after it overlapping tiles if it is clearly larger than one."""
    whole = (0, 0, *size_wh)
    if tile is None or max(size_wh) <= largest_whole(tile):
        return [whole]
    spans = []
    for side in size_wh:
        slack = side - min(tile, side)
        steps = math.ceil(4 * slack / (tile * TILE_STRIDE_QUARTERS))
        starts = ((2 * index * slack + steps) // (2 * max(steps, 1)) for index in range(steps + 1))
        spans.append([(start, start + side - slack) for start in starts])
    return [whole, *((x0, y0, x1, y1) for y0, y1 in spans[1] for x0, x1 in spans[0])]
