"""Decodes images to upright 8-bit RGB, and reads their size and EXIF orientation."""

import hashlib
import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from rarebox.data.bit_depth import to_uint8
from rarebox.errors import RareboxError
from rarebox.files.atomic import StrPath
from rarebox.files.limits import MAX_IMAGE_BYTES, MAX_PIXELS
from rarebox.files.parsing import require_within
from rarebox.progress import log

ImageSource = StrPath | bytes | bytearray | memoryview | BinaryIO | Image.Image | np.ndarray

HEIF_SUFFIXES = frozenset({".heic", ".heif", ".hif"})
IMAGE_SUFFIXES = HEIF_SUFFIXES.union(
    (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"),
    (".jp2", ".ppm", ".pgm"),
)
SEVERAL_PAGES = "has several pages or frames, and only the first is used. Save each as a file of its own."
# Naming the decoders keeps a PostScript file that is called x.jpg from being run through Ghostscript.
_DECODERS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF", "HEIF")
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True, slots=True)
class ImageInfo:
    """What an image's header says, and the hash of its file."""

    stored_wh: tuple[int, int]
    orientation: int  # EXIF's, from 1 (upright) to 8
    digest: str | None
    has_several_pages: bool

    @property
    def upright_wh(self) -> tuple[int, int]:
        """The size after the EXIF orientation is applied."""
        return self.stored_wh if self.orientation < 5 else (self.stored_wh[1], self.stored_wh[0])


def open_image(source: ImageSource) -> Image.Image:
    """Return a new upright 8-bit RGB image from a path, a file's bytes, a binary file object, an image or an array.

    An array is (H, W) or (H, W, 1, 3 or 4 channels in RGBA order). A file object is read from its start if it can
    seek, and is left open.
    """
    if isinstance(source, np.ndarray):
        return _from_array(source)
    if isinstance(source, Image.Image):
        with _image_errors(getattr(source, "filename", "") or "the image"):
            return _upright_rgb(source)
    name = source if isinstance(source, str | PathLike) else getattr(source, "name", None)
    name = name if isinstance(name, str | PathLike) else "the image"
    with _stream(source, name) as stream, _opened(stream, name) as image:
        if _has_several_pages(image):
            _warn_of_pages(str(name))
        low_bytes = _low_bytes(image, stream)
        if low_bytes is None:
            return _upright_rgb(image)
        pixels = np.asarray(image).astype(np.uint16) << 8 | low_bytes
        return _oriented(_from_array(pixels), _orientation(image))


def inspect_image(path: Path, *, verify: bool) -> ImageInfo:
    """Read an image's header. With `verify`, also decode it to its end and hash it."""
    with _stream(path, path) as stream, _opened(stream, path) as image:
        size, orientation = image.size, _orientation(image)
        if tags := getattr(image, "tag_v2", None):  # Pillow gives a TIFF's size already turned
            size = (tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength])
        several_pages = _has_several_pages(image)
        if verify:
            image.draft(None, (1, 1))
            image.load()
    return ImageInfo(size, orientation, file_digest(path) if verify else None, several_pages)


def file_digest(path: StrPath) -> str:
    """Return 32 hexadecimal digits that stand for a file's bytes."""
    with _image_errors(path), Path(path).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:32]


def _too_large(name: object) -> RareboxError:
    return RareboxError(f"{name}: is over the limit of {MAX_PIXELS:,} pixels. Cut it into tiles or scale it down.")


@contextmanager
def _image_errors(name: object) -> Iterator[None]:
    try:
        yield
    except RareboxError:
        raise
    except Image.DecompressionBombError as error:
        raise _too_large(name) from error
    except UnidentifiedImageError as error:
        raise RareboxError(f"{name}: is not an image in a known format. Replace or remove it.") from error
    except Exception as error:  # a damaged file can make a decoder raise anything
        cause = getattr(error, "strerror", None) or f"{error}. Replace or remove it"
        raise RareboxError(f"{name}: cannot be read as an image: {cause}.") from error


@contextmanager
def _stream(source: object, name: StrPath) -> Iterator[BinaryIO]:
    """Yield a file's content as a stream that can seek, and name the file in any error from decoding it."""
    with _image_errors(name):
        if isinstance(source, str | PathLike):
            require_within(Path(name), Path(source).stat().st_size, MAX_IMAGE_BYTES)
            with Path(source).open("rb") as stream:
                yield stream
            return
        if isinstance(source, io.TextIOBase):
            raise RareboxError(f'{name}: is text, not an image. Open it as a binary file, with the mode "rb".')
        if hasattr(source, "read"):
            with suppress(AttributeError, OSError):  # a pipe cannot seek
                source.seek(0)  # type: ignore[attr-defined]
            source = source.read(MAX_IMAGE_BYTES + 1)
        if not isinstance(source, bytes | bytearray | memoryview):
            raise RareboxError(f"A {type(source).__name__} is not an image. Give a path, bytes or a binary file.")
        require_within(Path(name), len(source), MAX_IMAGE_BYTES)
        yield io.BytesIO(source)


def _opened(stream: BinaryIO, name: StrPath) -> ImageFile.ImageFile:
    image = Image.open(stream, formats=_decoders())
    if image.width * image.height > MAX_PIXELS:
        raise _too_large(name)
    return image


@cache
def _decoders() -> list[str]:
    from pi_heif import register_heif_opener  # type: ignore[import-untyped]

    Image.init()
    register_heif_opener()
    return [name for name in _DECODERS if name in Image.OPEN]


def _has_several_pages(image: Image.Image) -> bool:
    # The other images in a camera's JPEG or HEIC file are previews and depth maps.
    return image.format not in ("MPO", "HEIF") and getattr(image, "is_animated", False)


@lru_cache(maxsize=2**16)
def _warn_of_pages(name: str) -> None:
    log.warning(f"{name}: {SEVERAL_PAGES}")


def _low_bytes(image: ImageFile.ImageFile, stream: BinaryIO) -> NDArray[np.uint8] | None:
    """Return the low bytes of a 16-bit colour image, or None for any other.

    Pillow keeps only the high bytes, which are nearly black for 12-bit data. Told the opposite byte order, it keeps
    the low ones.
    """

    def swapped(args: Any) -> Any:
        if isinstance(args, tuple) and args:
            return swapped(args[0]), *args[1:]
        found = re.fullmatch("(RGB[AX]?;16)([BLN])", args) if isinstance(args, str) else None
        return found[1] + ("L" if found[2].replace("N", sys.byteorder[0].upper()) == "B" else "B") if found else args

    tiles = [tile._replace(args=swapped(tile.args)) for tile in image.tile]
    if tiles == list(image.tile):
        return None
    again = Image.open(stream, formats=_decoders())
    again.tile = tiles
    return np.asarray(again)


def _orientation(image: Image.Image) -> int:
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except SyntaxError:  # Pillow's error for EXIF that it cannot parse, which viewers pass over too
        return 1
    return value if value in _EXIF_TRANSPOSES else 1


def _upright_rgb(image: Image.Image) -> Image.Image:
    image.load()  # turns a TIFF and clears its tag, so the orientation is read afterwards
    orientation = _orientation(image)
    if image.mode.startswith(("I", "F")):
        rgb = Image.fromarray(to_uint8(np.asarray(image))).convert("RGB")
    elif image.has_transparency_data:
        rgb = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    else:
        rgb = image.convert("RGB")
    rgb.info = {}  # or else the orientation would be applied again by whoever gets the image next
    return _oriented(rgb, orientation)


def _oriented(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_EXIF_TRANSPOSES[orientation]) if orientation > 1 else image


def _from_array(array: np.ndarray) -> Image.Image:
    pixels = array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array
    if pixels.ndim < 2 or pixels.shape[2:] not in {(), (3,), (4,)} or not pixels.size or array.dtype.kind not in "buif":
        raise RareboxError(
            f"An array of {array.dtype} with shape {array.shape} is not an image. "
            "Give numbers of shape (height, width) or (height, width, 3) in RGB order."
        )
    if pixels.shape[0] * pixels.shape[1] > MAX_PIXELS:
        raise _too_large("the array")
    return _upright_rgb(Image.fromarray(pixels if pixels.dtype == np.uint8 else to_uint8(pixels)))
