import io

import numpy as np
import pytest
from marker import marker_model, picture, saved
from PIL import ExifTags, Image, ImageSequence

import rarebox
from rarebox import RareboxError

BOX = [20, 30, 60, 80]


def boxes(results):
    return [found.boxes.round().tolist() for found in results]


def test_every_kind_of_picture_gives_the_same_box(tmp_path):
    path, array = saved(tmp_path / "a.png"), np.array(picture())
    kinds = [path, str(path), picture(), picture().convert("P"), picture().convert("RGBA"), picture().convert("CMYK")]
    kinds += [array, array / 255, array.astype(np.uint16) * 257, np.asfortranarray(array)]
    model = marker_model()
    assert boxes(model.detect(kinds)) == [[BOX]] * len(kinds)
    for kind in kinds:
        assert boxes(model.detect(kind)) == boxes(model.stream(kind)) == [[BOX]]
    assert boxes(model.detect(np.stack([array] * 3))) == [[BOX]] * 3
    assert model.detect([]) == []


def test_boxes_are_on_the_upright_image_at_its_own_size(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored = picture((800, 400), (80, 120, 240, 320)).transpose(Image.Transpose.ROTATE_90)
    path = saved(tmp_path / "phone.jpg", stored, exif=exif, quality=98, subsampling=0)
    with Image.open(path) as lazy:
        assert boxes(marker_model().detect([path, lazy, lazy])) == [[[80, 120, 240, 320]]] * 3


def test_pictures_that_share_a_buffer_are_each_seen():
    frames, file = [picture(red=(x, 0, x + 10, 10)) for x in range(0, 100, 10)], io.BytesIO()
    frames[0].save(file, "TIFF", save_all=True, append_images=frames[1:])
    buffer = np.zeros((100, 200, 3), np.uint8)

    def camera():
        for frame in frames:
            buffer[:] = frame
            yield buffer

    for source in (camera(), ImageSequence.Iterator(Image.open(file))):
        assert boxes(marker_model().detect(source)) == [[[x, 0, x + 10, 10]] for x in range(0, 100, 10)]


def test_batches_keep_the_order_among_sizes_and_failures(tmp_path):
    images = [
        picture(red=(1, 1, 9, 9)),
        picture(red=(2, 2, 9, 9)),
        tmp_path / "gone.png",
        picture((100, 200)),
        picture(),
    ]
    first, second, error, tall, last = marker_model(batch_size=4).stream_with_errors(images)
    assert "gone.png" in str(error)
    assert boxes(one[0] for one in (first, second, tall, last)) == [[[1, 1, 9, 9]], [[2, 2, 9, 9]], [BOX], [BOX]]


def test_min_score_replaces_the_thresholds():
    image, model = picture(blue=(100, 10, 150, 50)), marker_model()
    labels = [model.detect(image, min_score=score)[0].labels for score in (None, 0, 0.4, 0.95)]
    assert labels == [("red",), ("red", "blue"), ("red", "blue"), ()]


@pytest.mark.parametrize(
    ("images", "options", "words"),
    [
        (None, {}, "NoneType is no kind of image"),
        (b"\x89PNG", {}, "bytes is no kind of image"),
        (np.zeros((3, 20, 20)), {}, r"shape \(3, 20, 20\)"),
        ("nowhere.jpg", {}, "nowhere.jpg"),
        (picture(), {"min_score": 50}, "between 0 and 1"),
        (picture(), {"min_score": float("nan")}, "between 0 and 1"),
        (picture(), {"tile": 8}, "at least 32"),
    ],
)
def test_bad_input_is_explained(images, options, words):
    with pytest.raises(RareboxError, match=words):
        marker_model().detect(images, **options)


def test_tiles_find_what_the_whole_view_cannot_see():
    large = picture((2000, 2000), (1210, 730, 1213, 733))
    assert boxes(marker_model().detect(large)) == boxes(marker_model(tile=0).detect(large)) == [[]]
    assert boxes(marker_model().detect(large, tile=200)) == [[[1210, 730, 1213, 733]]]
    assert boxes(marker_model(tile=200).detect(large)) == [[[1210, 730, 1213, 733]]]
    assert boxes(marker_model(tile=200).detect(large, tile=0)) == [[]]


def test_a_stream_reads_only_a_little_ahead():
    given = []

    def endless():
        while True:
            given.append(1)
            yield picture()

    for done, _ in zip(range(60), marker_model().stream(endless()), strict=False):
        assert len(given) - done < 20


@pytest.mark.parametrize("tile", [None, 400])
def test_a_real_model_keeps_its_boxes_inside_any_image(tiny_model, tile):
    sizes = [(1, 1), (3000, 1), (2, 2500), (33, 47)]
    images = [Image.new(mode, size, 90) for mode, size in zip(("L", "I;16", "RGB", "1"), sizes, strict=True)]
    for found, size in zip(rarebox.load(tiny_model).detect(images, min_score=0, tile=tile), sizes, strict=True):
        assert (found.boxes >= 0).all() and (found.boxes <= np.tile(size, 2)).all()
        assert found.draw().size == size
