"""Decodes images to upright 8-bit RGB, and reads their size and EXIF orientation."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from rarebox.errors import RareboxError
from rarebox.files.atomic import StrPath
from rarebox.files.limits import MAX_IMAGE_BYTES, MAX_PIXELS
from rarebox.files.parsing import require_within

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"}
    | {".jp2", ".ppm", ".pgm"}
)
# Naming the decoders keeps a PostScript file that is called x.jpg from being run through Ghostscript.
_DECODERS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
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

    @property
    def upright_wh(self) -> tuple[int, int]:
        """The size after the EXIF orientation is applied."""
        return self.stored_wh if self.orientation < 5 else (self.stored_wh[1], self.stored_wh[0])


def open_image(source: StrPath | Image.Image | np.ndarray) -> Image.Image:
    """Return a new upright RGB image. An array is (H, W) or (H, W, 1, 3 or 4 channels in RGBA order)."""
    if isinstance(source, np.ndarray):
        return _from_array(source)
    if isinstance(source, Image.Image):
        with _image_errors(getattr(source, "filename", "") or "the image"):
            return _upright_rgb(source)
    with _opened(Path(source)) as image:
        return _upright_rgb(image)


def inspect_image(path: Path, *, verify: bool) -> ImageInfo:
    """Read an image's header. With `verify`, also decode it to its end and hash it."""
    with _opened(path) as image:
        size, orientation = image.size, _orientation(image)
        if tags := getattr(image, "tag_v2", None):  # Pillow gives a TIFF's size already turned
            size = (tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength])
        if verify:
            image.draft(None, (1, 1))
            image.load()
    return ImageInfo(size, orientation, file_digest(path) if verify else None)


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
        cause = getattr(error, "strerror", None) or error
        raise RareboxError(f"{name}: cannot be read as an image: {cause}. Replace or remove it.") from error


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    with _image_errors(path):
        require_within(path, path.stat().st_size, MAX_IMAGE_BYTES)
        Image.init()
        with path.open("rb") as stream, Image.open(stream, formats=[f for f in _DECODERS if f in Image.OPEN]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise _too_large(path)
            yield image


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
        rgb = Image.fromarray(_to_uint8(np.asarray(image))).convert("RGB")
    elif image.has_transparency_data:
        rgb = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    else:
        rgb = image.convert("RGB")
    rgb.info = {}  # or else the orientation would be applied again by whoever gets the image next
    return rgb.transpose(_EXIF_TRANSPOSES[orientation]) if orientation > 1 else rgb


def _to_uint8(pixels: NDArray[np.generic]) -> NDArray[np.uint8]:
    """Scale by the smallest usual range that holds the values: cameras put 12 bits in 16-bit files."""
    values = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    low, high = min(float(values.min()), 0), float(values.max())
    ranges = (1.001, 255, 4095, 65535) if pixels.dtype.kind in "fb" else (255, 4095, 65535)
    top = next((top for top in ranges if high - low <= top), high - low)
    return np.rint((values - low) * (255 / top)).astype(np.uint8)


def _from_array(array: np.ndarray) -> Image.Image:
    pixels = array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array
    if pixels.ndim < 2 or pixels.shape[2:] not in {(), (3,), (4,)} or not pixels.size or array.dtype.kind not in "buif":
        raise RareboxError(
            f"An array of {array.dtype} with shape {array.shape} is not an image. "
            "Give numbers of shape (height, width) or (height, width, 3) in RGB order."
        )
    if pixels.shape[0] * pixels.shape[1] > MAX_PIXELS:
        raise _too_large("the array")
    return _upright_rgb(Image.fromarray(pixels if pixels.dtype == np.uint8 else _to_uint8(pixels)))
