import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from rarebox.data.images import open_image

GREY = np.random.default_rng(0).integers(0, 256, (60, 80)).astype(np.uint8)
COLOUR = np.random.default_rng(1).integers(0, 256, (60, 80, 3)).astype(np.uint8)
ENCODINGS = {
    "10 bits": lambda v: (v * 4).astype("u2"),
    "12 bits": lambda v: (v * 16).astype("u2"),
    "14 bits": lambda v: (v * 64).astype("u2"),
    "16 bits": lambda v: (v * 257).astype("u2"),
    "thermal": lambda v: (7500 + v * 1000 / 255).astype("u2"),
    "CT": lambda v: (v * 12 - 1000).astype("i4"),
    "fractions": lambda v: (v / 255).astype("f4"),
    "overshoot": lambda v: (v / 255 * 1.2 - 0.1).astype("f4"),
    "radiance": lambda v: (v / 1e6).astype("f4"),
}


def error(image, expected):
    return abs(np.asarray(image).astype(int) - np.atleast_3d(expected))


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("outlier", [None, 0, 4096, 65535])
def test_any_range_gives_the_8_bit_image_whatever_one_pixel_holds(tmp_path, encoding, outlier):
    pixels = ENCODINGS[encoding](GREY.astype(float))
    if outlier is not None:
        pixels[0, 0] = outlier
    Image.fromarray(pixels).save(tmp_path / "a.tif")
    for source in (tmp_path / "a.tif", pixels):
        assert error(open_image(source), GREY)[1:].max() <= 1


def test_an_ordinary_picture_keeps_its_contrast_and_missing_values_are_black():
    pale = 90 + GREY // 2
    pixels = (pale / 255).astype("f4")
    pixels[:20] = np.nan
    opened = open_image(pixels)
    assert not error(opened, pale)[20:].any() and not np.asarray(opened)[:20].any()


def png(pixels):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    header = b"IHDR" + struct.pack(">IIBBBBB", 80, 60, 16, {3: 2, 4: 6}[pixels.shape[2]], 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, b"IDAT" + zlib.compress(rows), b"IEND")))


def tiff(pixels, order, deflate=False, orientation=1):
    content = pixels.astype(f"{order}u2").tobytes()
    content = zlib.compress(content) if deflate else content
    tags = {256: 80, 257: 60, 258: 16, 259: 8 if deflate else 1, 262: 2, 273: 8, 274: orientation, 277: 3, 278: 60}
    entries = [struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in (tags | {279: len(content)}).items()]
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(content))
    return header + content + struct.pack(f"{order}H", len(entries)) + b"".join(entries) + bytes(4)


@pytest.mark.parametrize("scale", [16, 257])
def test_16_bit_colour_files_keep_their_low_bits(scale):
    pixels = COLOUR.astype("u2") * scale
    opaque = np.dstack([pixels, np.full((60, 80), 65535)])
    for content in (png(pixels), png(opaque), tiff(pixels, "<"), tiff(pixels, ">"), tiff(pixels, ">", deflate=True)):
        assert error(open_image(io.BytesIO(content)), COLOUR).max() <= 1
    assert error(open_image(tiff(pixels, "<", orientation=3)), COLOUR[::-1, ::-1]).max() <= 1
