import io
import re
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from data.builders import coco, kinds, picture, put, voc
from PIL import Image, ImageOps

from rarebox.data.formats.write import write_labels
from rarebox.data.images import file_digest, open_image
from rarebox.data.loading.load import load_dataset
from rarebox.data.loading.media_list import list_all, list_images
from rarebox.errors import RareboxError


def marked(path, orientation, size=(100, 80)):
    """Write a black image with a white patch at (10, 20, 30, 60) of its stored pixels."""
    image, exif = Image.new("RGB", size), Image.Exif()
    image.paste("white", (10, 20, 30, 60))
    exif[0x0112] = orientation
    image.save(path, exif=exif, quality=100) if path.suffix in (".jpg", ".webp") else image.save(path, exif=exif)
    return path


def patch_of(image):
    return image.convert("L").point(lambda value: 255 * (value > 128)).getbbox()


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_image_and_boxes_are_upright_together(tmp_path, suffix, orientation):
    path = marked(tmp_path / f"a{suffix}", orientation)
    upright = ImageOps.exif_transpose(Image.open(marked(tmp_path / "reference.jpg", orientation)))
    assert patch_of(open_image(path)) == patch_of(upright)
    assert patch_of(open_image(open_image(Image.open(path)))) == patch_of(upright)

    on_upright = put(tmp_path / "upright.json", coco({path.name: [("cat", patch_of(upright))]}, upright.size))
    on_stored = put(tmp_path / "stored.json", coco({path.name: [("cat", (10, 20, 30, 60))]}))
    for file in [on_upright, on_stored] if orientation >= 5 else [on_upright]:
        for options in ({}, {"purpose": "eval", "open_images": False}):
            (sample,) = load_dataset(file, **options).samples
            assert (sample.size_wh, tuple(sample.boxes[0])) == (upright.size, patch_of(upright))


@pytest.mark.parametrize(("orientation", "kind"), [(6, "exif-turned"), (3, "exif-assumed")])
def test_what_exif_does_to_boxes_is_reported(tmp_path, orientation, kind):
    marked(tmp_path / "a.jpg", orientation)
    assert kinds(load_dataset(put(tmp_path / "a.xml", voc("a.jpg")))) == [kind]


def test_yolo_fractions_are_of_the_upright_image(tmp_path):
    marked(tmp_path / "a.jpg", 6)
    put(tmp_path / "classes.txt", "cat")
    put(tmp_path / "a.txt", "0 0.5 0.2 0.5 0.2")
    assert load_dataset(tmp_path).samples[0].boxes.tolist() == [pytest.approx([20, 10, 60, 30])]


@pytest.mark.parametrize("size", [(200, 160), (80, 100)])
def test_wrong_declared_size_is_an_error_that_names_the_file(tmp_path, size):
    picture(tmp_path / "a.jpg")
    put(tmp_path / "a.xml", voc("a.jpg", size=size))
    with pytest.raises(RareboxError, match=rf"a\.xml: declares {size[0]}x{size[1]}, but .*a\.jpg is 100x80"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("size", [None, (0, 0), ("", " "), ("100.0", "80.0")])
def test_size_comes_from_the_image_if_not_declared(tmp_path, size):
    picture(tmp_path / "a.jpg")
    put(tmp_path / "a.xml", voc("a.jpg", size=size))
    assert load_dataset(tmp_path, open_images=False).samples[0].size_wh == (100, 80)


def palette_image():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 200, 10, 30])
    return image


@pytest.mark.parametrize(
    ("image", "name", "colour"),
    [
        (Image.new("L", (4, 4), 90), "grey.png", (90, 90, 90)),
        (Image.new("1", (4, 4), 1), "bilevel.bmp", (255, 255, 255)),
        (palette_image(), "palette.png", (200, 10, 30)),
        (Image.new("RGBA", (4, 4), (200, 10, 30, 255)), "opaque.png", (200, 10, 30)),
        (Image.new("RGBA", (4, 4), (200, 10, 30, 0)), "clear.png", (255, 255, 255)),
        (Image.new("LA", (4, 4), (90, 255)), "grey-alpha.png", (90, 90, 90)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "cmyk.tif", (255, 0, 0)),
        (Image.new("I;16", (4, 4), 128 * 257), "sixteen.png", (128, 128, 128)),
        (Image.new("I;16B", (4, 4), 64 * 257), "big-endian.tif", (64, 64, 64)),
        (Image.new("I;16", (4, 4), 2056), "twelve.tif", (128, 128, 128)),
        (Image.new("F", (4, 4), 0.2), "float.tif", (51, 51, 51)),
    ],
)
def test_any_mode_gives_sensible_rgb(tmp_path, image, name, colour):
    image.save(tmp_path / name)
    for source in (tmp_path / name, str(tmp_path / name), image):
        opened = open_image(source)
        assert (opened.mode, opened.getpixel((1, 1))) == ("RGB", colour)


@pytest.mark.parametrize(
    "array",
    [
        np.full((4, 6), 51, np.uint8),
        np.full((4, 6, 1), 51),
        np.full((4, 6, 3), 0.2),
        np.full((4, 6, 3), 51 * 257, "u2"),
    ],
)
def test_arrays_are_images(array):
    assert (open_image(array).size, open_image(array).getpixel((0, 0))) == ((6, 4), (51, 51, 51))


@pytest.mark.parametrize("shape", [(3, 40, 60), (5,), (0, 4, 3), (1, 4, 4, 3)])
def test_arrays_of_other_shapes_are_refused(shape):
    with pytest.raises(RareboxError, match="height, width"):
        open_image(np.zeros(shape, np.uint8))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "text", "empty"])
def test_damaged_image_is_named_while_loading(tmp_path, format):
    content = io.BytesIO(b"<html>404</html>" * (format == "text"))
    if format.isupper():
        Image.fromarray(np.random.default_rng(0).integers(0, 255, (80, 100, 3), np.uint8)).save(content, format)
    put(tmp_path / "broken.jpg", content.getvalue()[: len(content.getvalue()) * 3 // 4])
    put(tmp_path / "broken.xml", voc("broken.jpg"))
    for attempt in (lambda: load_dataset(tmp_path), lambda: open_image(tmp_path / "broken.jpg")):
        with pytest.raises(RareboxError, match=r"broken\.jpg: "):
            attempt()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_300, 32_000])
def test_huge_image_is_refused_from_its_header(tmp_path, side):
    content = io.BytesIO()
    Image.new("L", (1, 1)).save(content, "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + content.getvalue()[24:29]
    huge = content.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + content.getvalue()[33:]
    with pytest.raises(RareboxError, match=r"huge\.png: is over the limit of 175,000,000 pixels"):
        open_image(put(tmp_path / "huge.png", huge))


def test_digest_is_the_start_of_sha256(tmp_path):
    assert file_digest(put(tmp_path / "a", b"abc")) == "ba7816bf8f01cfea414140de5dae2223"
    with pytest.raises(RareboxError, match="absent"):
        file_digest(tmp_path / "absent")


def test_bytes_and_binary_files_are_images(tmp_path):
    path = marked(tmp_path / "a.jpg", 6)
    with path.open("rb") as file:
        for source in (path.read_bytes(), bytearray(path.read_bytes()), file, file):
            assert patch_of(open_image(source)) == (20, 10, 60, 30)
        assert not file.closed


@pytest.mark.parametrize("source", [b"", b"<html>", io.StringIO("a.jpg"), None, 3, ["a.jpg"]])
def test_anything_else_is_refused(source):
    with pytest.raises(RareboxError, match="not an image"):
        open_image(source)


def test_heic_is_read_upright_and_is_copied_as_jpeg(tmp_path):
    # Encoded from the picture of `marked`, with orientation 6.
    path = put(tmp_path / "in" / "IMG_1.HEIC", Path(__file__).with_name("turned.heic").read_bytes())
    assert patch_of(open_image(path)) == (20, 10, 60, 30)
    put(path.with_suffix(".xml"), voc(path.name, size=(80, 100)))
    write_labels(load_dataset(path.parent).samples, ["cat"], "voc", tmp_path / "out")
    (copy,) = load_dataset(tmp_path / "out").samples
    assert (copy.path.name, patch_of(Image.open(copy.path))) == ("IMG_1.jpg", (20, 10, 60, 30))


@pytest.mark.parametrize("suffix", [".tif", ".gif", ".webp", ".png"])
def test_further_pages_are_not_passed_over_in_silence(tmp_path, caplog, suffix):
    first, second = (Image.new("RGB", (100, 80), colour) for colour in ("white", "black"))
    first.save(tmp_path / f"a{suffix}", save_all=True, append_images=[second])
    assert open_image(tmp_path / f"a{suffix}").getpixel((0, 0)) == (255, 255, 255)
    assert f"a{suffix}: has several pages" in caplog.text
    assert kinds(load_dataset(put(tmp_path / "a.xml", voc("a")))) == ["several-pages"]


def test_images_that_cannot_be_used_are_named_and_the_rest_go_on(tmp_path, caplog):
    for name in ("scan.dcm", "shot.CR2", "IM0001"):
        put(tmp_path / name, bytes(128) + b"DICM")
    with pytest.raises(RareboxError, match="IM0001: is an image in a format that is not read"):
        list_images(tmp_path)
    put(tmp_path / "LICENSE", "text")
    for name in ("loop", "loop.jpg"):
        (tmp_path / name).symlink_to(name)
    listed = list_all([picture(tmp_path / "a.jpg"), tmp_path])
    assert [entry.name for entry in listed.entries] == ["a.jpg", "loop.jpg"]
    assert re.findall(r"([\w.]+): (?:is an image|cannot be read)", caplog.text) == [
        "IM0001",
        "loop",
        "scan.dcm",
        "shot.CR2",
    ]
    with pytest.raises(RareboxError, match=r"loop\.jpg: cannot be read"):
        open_image(listed.entries[1].path)
