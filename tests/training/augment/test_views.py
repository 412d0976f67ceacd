import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from samples import sample

from rarebox.data.dataset import Dataset
from rarebox.data.transforms import ResizeSpec
from rarebox.training.augment.mosaic import mosaic
from rarebox.training.augment.plan import ViewBudget, ViewPlanner
from rarebox.training.augment.views import COMPLETE, PRESUMED, UNLABELLED, Crop, TargetEncoder, View


@pytest.fixture
def red_box(tmp_path):
    image = Image.new("RGB", (200, 100), "blue")
    image.paste("red", (30, 20, 70, 80))
    image.save(tmp_path / "a.png")
    return sample([30, 20, 70, 80], ["red"], path=tmp_path / "a.png")


def assert_boxes_cover_the_red(view):
    pixels, drawn = view.render().astype(int), np.zeros(view.size_wh[::-1], dtype=bool)
    for x0, y0, x1, y1 in TargetEncoder({"red": 1})(view).boxes.round().int().tolist():
        drawn[y0:y1, x0:x1] = True
    red = pixels[..., 0] > pixels[..., 2] + 60
    assert (red & drawn).sum() / (red | drawn).sum() > 0.9


@pytest.mark.parametrize("mirrored", [False, True])
def test_boxes_follow_the_pixels_through_a_crop_a_resize_and_a_mirror(red_box, mirrored):
    assert_boxes_cover_the_red(View.of(Crop(red_box, (10, 5, 150, 95), (280, 140), mirrored)))


@pytest.mark.parametrize("seed", range(5))
def test_boxes_follow_the_pixels_into_a_mosaic(red_box, seed):
    view = mosaic(lambda: (red_box, 0, 1.0), (420, 308), random.Random(seed))
    assert len(view.crops) >= 6
    assert_boxes_cover_the_red(view)


def test_a_box_mostly_outside_the_window_and_a_crowd_are_ignored():
    one = sample([[0, 0, 20, 20], [90, 0, 130, 20], [40, 40, 60, 60], [150, 0, 170, 20]], "abab", crowd=[2])
    targets = TargetEncoder({"a": 9, "b": 9})(View.of(Crop(one, (0, 0, 100, 100), (100, 100))))
    assert targets.boxes.tolist() == [[0, 0, 20, 20]]
    assert targets.ignored.tolist() == [[90, 0, 100, 20], [40, 40, 60, 60]]


def test_a_mosaic_is_marked_only_as_fully_as_its_least_marked_crop():
    stated = replace(sample([], "", labelled="abc"), complete=frozenset("ab"))
    crops = [Crop(one, (0, 0, 9, 9), (9, 9)) for one in (stated, sample([], "", labelled="a"))]
    encoder = TargetEncoder(dict.fromkeys("abcd", 5))
    assert encoder.marking(View.of(crops[0])).tolist() == [COMPLETE, COMPLETE, PRESUMED, UNLABELLED]
    assert encoder.marking(View(tuple(crops), (9, 9))).tolist() == [PRESUMED, UNLABELLED, UNLABELLED, UNLABELLED]


def test_a_rejected_box_follows_a_mirror_and_one_of_an_unknown_class_is_dropped():
    one = replace(sample([], ""), rejected=(("b", (0, 0, 20, 20)), ("yak", (0, 0, 9, 9))))
    targets = TargetEncoder({"a": 9, "b": 9})(View.of(Crop(one, (0, 0, 200, 100), (100, 50), mirrored=True)))
    assert (targets.rejected.tolist(), targets.rejected_labels.tolist()) == ([[90, 0, 100, 10]], [1])


def test_every_rare_box_gets_a_tile_whatever_the_budget():
    boxes = [[x, y, x + 20, y + 20] for x in range(100, 2000, 600) for y in range(100, 2000, 600)]
    data = Dataset([sample(boxes, "b" * 5 + "a" * 11, (2000, 2000))], ("a", "b"))
    encoder = TargetEncoder({"a": 500, "b": 5})
    groups = ViewPlanner(ResizeSpec(448, multiple=14), 358, encoder.rarity).views(data, ViewBudget(0, 1, 0, 0))
    labels = torch.cat([encoder(view).labels for group in groups for view in group])
    assert (labels == 1).sum() == 5


def test_the_views_of_a_class_do_not_jump_at_any_number_of_boxes():
    def views(boxes):
        data = Dataset([replace(sample([0, 0, 50, 50], "a"), digest=str(n)) for n in range(200)], ("a",))
        planner = ViewPlanner(ResizeSpec(112, multiple=14), None, TargetEncoder({"a": boxes}).rarity)
        return sum(map(len, planner.views(data, ViewBudget(0, 4, 0, 0))))

    counts = [views(boxes) for boxes in (5, 29, 30, 31, 32, 59, 60)]
    assert (counts[0], counts[-1]) == (800, 200) and -np.diff(counts[1:5]).min() < 25
