"""Images, thumbnails and crops as JPEG, upright and in 8 bits, since browsers cannot show all that Rarebox reads."""

import io
from functools import lru_cache
from pathlib import Path

from PIL import Image

from rarebox.data.images import open_image
from rarebox.labelling.annotation import Xyxy

MAX_SIDE = 12_000  # browsers refuse much larger pictures
THUMBNAIL_SIDE = 112
CROP_SIDE = 256
CROP_CONTEXT = 1.4  # a crop's side over its box's longer side; review.js draws the box by the same figure
CROP_BACKGROUND = (20, 22, 27)


@lru_cache(maxsize=1)  # an image's crops are often asked for together
def _decoded(path: Path, modified_ns: int) -> Image.Image:
    return open_image(path)


def _open(path: Path) -> Image.Image:
    return _decoded(path, path.stat().st_mtime_ns) if path.exists() else open_image(path)


def _jpeg(image: Image.Image, max_side: int, quality: int) -> bytes:
    if (scale := max_side / max(image.size)) < 1:
        size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
        image = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=quality, subsampling=0)
    return encoded.getvalue()


def whole(path: Path) -> bytes:
    """Return an image for the editor."""
    return _jpeg(_open(path), MAX_SIDE, 93)


def thumbnail(path: Path) -> bytes:
    """Return an image for the list."""
    return _jpeg(_open(path), THUMBNAIL_SIDE, 80)


def crop(path: Path, xyxy: Xyxy) -> bytes:
    """Return a square with the box at its centre and some of its surroundings."""
    image, (x0, y0, x1, y1) = _open(path), xyxy
    side = CROP_CONTEXT * max(x1 - x0, y1 - y0)
    left, top, scale = (x0 + x1 - side) / 2, (y0 + y1 - side) / 2, CROP_SIDE / side
    inside = max(left, 0), max(top, 0), min(left + side, image.width), min(top + side, image.height)
    size = max(1, round((inside[2] - inside[0]) * scale)), max(1, round((inside[3] - inside[1]) * scale))
    square = Image.new("RGB", (CROP_SIDE, CROP_SIDE), CROP_BACKGROUND)
    corner = round((inside[0] - left) * scale), round((inside[1] - top) * scale)
    square.paste(image.resize(size, Image.Resampling.BICUBIC, box=inside), corner)
    return _jpeg(square, CROP_SIDE, 88)
