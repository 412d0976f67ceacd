import numpy as np
import pytest
from PIL import Image

from rarebox import Detections
from rarebox.drawing import class_colour


def drawn(label, box=(50, 50, 150, 150), size=(200, 200), classes=None):
    image = Image.new("RGB", size)
    picture = Detections([box], [0.5], (label,), classes or (label,), image).draw()
    assert image.getbbox() is None
    return np.asarray(picture)


def test_a_box_is_outlined_in_a_colour_that_more_classes_do_not_change():
    few, many = drawn("dog", classes=("cat", "dog")), drawn("dog", classes=("cat", "dog", "ant", "emu"))
    assert few[100, 50].any() and not few[100, 100].any()
    assert np.array_equal(few, many)
    assert len({class_colour(position) for position in range(100)}) == 100


def test_lines_and_captions_grow_with_the_image():
    small = drawn("dog", (100, 100, 400, 400), (500, 500)).any(axis=2).mean()
    large = drawn("dog", (400, 400, 1600, 1600), (2000, 2000)).any(axis=2).mean()
    assert large == pytest.approx(small, rel=0.2)


@pytest.mark.parametrize("names", [("é", "ü"), ("кот", "пёс"), ("猫", "犬")])
def test_names_in_any_script_look_different(names):
    assert not np.array_equal(*map(drawn, names))


@pytest.mark.parametrize("box", [(-50, -50, 500, 500), (199, 0, 200, 1), (5, 5, 5, 5)])
def test_the_caption_of_a_box_at_the_edge_stays_in_view(box):
    assert drawn("two\nlines " + "long" * 500, box).any(axis=2).sum() > 1000


def test_in_a_crowd_the_best_caption_stays_whole():
    def caption(scores):
        crowd = Detections([(50, 50, 150, 150)] * len(scores), scores, ("dog",) * len(scores))
        return crowd.draw(Image.new("RGB", (200, 200))).crop((0, 0, 200, 50))

    assert caption([0.2, 0.9, 0.3, 0.4]) == caption([0.9]) != caption([0.4])


def test_a_path_is_drawn_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 20)).save(tmp_path / "turned.jpg", exif=exif)
    assert Detections([], [], (), image=tmp_path / "turned.jpg").draw().size == (20, 40)
