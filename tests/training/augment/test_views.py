import random

import numpy as np
import pytest
import torch
from PIL import Image
from samples import sample

from rarebox.data.dataset import Dataset
from rarebox.data.transforms import ResizeSpec
from rarebox.training.augment.mosaic import mosaic
from rarebox.training.augment.plan import ViewBudget, plan_views
from rarebox.training.augment.views import Crop, TargetEncoder, View


@pytest.fixture
def red_box(tmp_path):
    image = Image.new("RGB", (200, 100), "blue")
    image.paste("red", (30, 20, 70, 80))
    image.save(tmp_path / "a.png")
    return sample([30, 20, 70, 80], ["red"], path=tmp_path / "a.png")


def assert_boxes_cover_the_red(view):
    pixels, drawn = view.render().astype(int), np.zeros(view.size_wh[::-1], dtype=bool)
    for x0, y0, x1, y1 in TargetEncoder(["red"], [])(view).boxes.round().int().tolist():
        drawn[y0:y1, x0:x1] = True
    red = pixels[..., 0] > pixels[..., 2] + 60
    assert (red & drawn).sum() / (red | drawn).sum() > 0.9


@pytest.mark.parametrize("mirrored", [False, True])
def test_boxes_follow_the_pixels_through_a_crop_a_resize_and_a_mirror(red_box, mirrored):
    assert_boxes_cover_the_red(View.of(Crop(red_box, (10, 5, 150, 95), (280, 140), mirrored)))


@pytest.mark.parametrize("seed", range(5))
def test_boxes_follow_the_pixels_into_a_mosaic(red_box, seed):
    view = mosaic(lambda: (red_box, 0), lambda _: 1.0, (420, 308), random.Random(seed))
    assert len(view.crops) >= 6
    assert_boxes_cover_the_red(view)


def test_a_box_mostly_outside_the_window_and_a_crowd_are_ignored():
    one = sample([[0, 0, 20, 20], [90, 0, 130, 20], [40, 40, 60, 60], [150, 0, 170, 20]], "abab", crowd=[2])
    targets = TargetEncoder("ab", "")(View.of(Crop(one, (0, 0, 100, 100), (100, 100))))
    assert targets.boxes.tolist() == [[0, 0, 20, 20]]
    assert targets.ignored.tolist() == [[90, 0, 100, 20], [40, 40, 60, 60]]


@pytest.mark.parametrize(
    ("labels", "labelled", "expected"),
    [("a", "ab", [False, False, True]), ("c", "c", [True, True, True]), ("", "abc", [False, False, False])],
)
def test_a_class_may_be_unmarked_where_its_source_does_not_label_it_or_gives_a_few_shots(labels, labelled, expected):
    one = sample([[0, 0, 9, 9]] * len(labels), labels, labelled=labelled)
    assert (
        TargetEncoder("abc", "c").not_exhaustive_classes(View.of(Crop(one, (0, 0, 200, 100), (200, 100)))).tolist()
        == expected
    )


def test_every_rare_box_gets_a_tile_whatever_the_budget():
    boxes = [[x, y, x + 20, y + 20] for x in range(100, 2000, 600) for y in range(100, 2000, 600)]
    data = Dataset([sample(boxes, "b" * 5 + "a" * 11, (2000, 2000))], ("a", "b"))
    groups, _ = plan_views(data, {"b"}, ResizeSpec(448, multiple=14), 358, ViewBudget(0, 1, 0, 0))
    labels = torch.cat([TargetEncoder("ab", "b")(view).labels for group in groups for view in group])
    assert (labels == 1).sum() == 5
