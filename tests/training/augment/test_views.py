import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from rarebox.config.settings import settings_from
from rarebox.data.dataset import Dataset, Sample
from rarebox.data.transforms import ResizeSpec
from rarebox.training.augment.mosaic import collage
from rarebox.training.augment.plan import ViewBudget, plan_views
from rarebox.training.augment.views import Crop, TargetEncoder, Targets, View
from rarebox.training.auto_config import auto_image_size, auto_max_detections
from rarebox.training.frozen.dense_loss import cell_targets
from rarebox.training.frozen.extract_rois import keep_rates
from rarebox.training.roi.table import balanced_subsample, label_regions, partially_labelled_views
from rarebox.training.subsets import subset


def sample(boxes, labels, size_wh=(200, 100), path=Path("a.png"), labelled=None, crowd=()):
    flags = np.isin(np.arange(len(labels)), crowd)
    boxes = np.array(boxes, dtype=float).reshape(-1, 4)
    return Sample(path, "a", size_wh, boxes, tuple(labels), flags, flags & False, frozenset(labelled or labels))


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
def test_boxes_follow_the_pixels_into_a_collage(red_box, seed):
    view = collage(lambda: (red_box, 0), lambda _: 1.0, (420, 308), random.Random(seed))
    assert len(view.pieces) >= 6
    assert_boxes_cover_the_red(view)


def test_a_box_mostly_outside_the_window_and_a_crowd_are_ignored():
    one = sample([[0, 0, 20, 20], [90, 0, 130, 20], [40, 40, 60, 60], [150, 0, 170, 20]], "abab", crowd=[2])
    marks = TargetEncoder("ab", "")(View.of(Crop(one, (0, 0, 100, 100), (100, 100))))
    assert marks.boxes.tolist() == [[0, 0, 20, 20]]
    assert marks.ignored.tolist() == [[90, 0, 100, 20], [40, 40, 60, 60]]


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


def marks_of(boxes, ignored=()):
    boxes = torch.tensor(boxes, dtype=torch.float).view(-1, 4)
    return Targets(
        boxes, torch.zeros(len(boxes), dtype=torch.long), torch.tensor(ignored).view(-1, 4), torch.ones(1) < 0
    )


def test_an_image_with_no_boxes_is_all_background():
    targets = cell_targets(marks_of([]), torch.zeros(3, 4), False, 16)
    assert targets[..., 4].max() == 0 and targets[..., 6].max() == 0
    assert targets[..., 5].min() > 0
    table = label_regions(torch.zeros(1, 2), torch.tensor([[0.0, 0, 9, 9]]), torch.tensor([0.5]), marks_of([]), 0)
    assert table.labels.tolist() == [1]


def test_crowds_and_likely_unmarked_objects_are_never_taught_as_background():
    likeness = torch.zeros(8, 8)
    likeness[6, 6] = 1
    weights = cell_targets(marks_of([], [0.0, 0, 32, 32]), likeness, False, 16)[..., 5]
    assert weights[:4, :4].max() == 0 and weights[12:14, 12:14].max() == 0
    assert weights[:8, 5:].min() > 0
    boxes = torch.tensor([[2.0, 2, 20, 20], [60, 60, 80, 80]])
    assert label_regions(boxes, boxes, torch.ones(2), marks_of([], [0.0, 0, 32, 32]), 0).features[:, 0].tolist() == [60]


def test_the_smallest_box_still_has_a_cell():
    assert cell_targets(marks_of([15, 15, 17, 17]), torch.zeros(2, 2), False, 16)[..., 4].sum() > 0


def test_a_fair_sample_keeps_small_groups_whole():
    groups = torch.tensor([0] * 100 + [1] * 3 + [2] * 50)
    assert torch.bincount(groups[balanced_subsample(groups, 23, torch.Generator().manual_seed(0))]).tolist() == [
        10,
        3,
        10,
    ]


@pytest.mark.parametrize(
    ("size_wh", "side", "image_size", "tile"),
    [
        ((416, 416), 200, 392, None),
        ((576, 768), 35, 518, None),
        ((200, 200), 80, 392, None),
        ((4000, 3000), 900, 448, None),
        ((2000, 2000), 20, 448, 358),
        ((4000, 3000), 60, 448, 800),
        ((300, 300), 6, 448, None),
    ],
)
def test_sizes_follow_from_the_boxes(size_wh, side, image_size, tile):
    data = Dataset([sample([0, 0, side, side], "a", size_wh)], ("a",))
    sized = auto_image_size(settings_from({}), data, 14)
    assert (sized.image_size, sized.tile) == (image_size, tile)


@pytest.mark.parametrize(("boxes", "room"), [(3, 100), (200, 300), (2000, 600)])
def test_crowded_data_gets_more_detections(boxes, room):
    data = Dataset([sample([[0, 0, 9, 9]] * boxes, "a" * boxes)], ("a",))
    assert auto_max_detections(settings_from({}), data).max_detections == room


def test_every_rare_box_gets_a_tile_whatever_the_budget():
    boxes = [[x, y, x + 20, y + 20] for x in range(100, 2000, 600) for y in range(100, 2000, 600)]
    data = Dataset([sample(boxes, "b" * 5 + "a" * 11, (2000, 2000))], ("a", "b"))
    groups, _ = plan_views(data, {"b"}, ResizeSpec(448, multiple=14), 358, ViewBudget(0, 1, 0, 0))
    labels = torch.cat([TargetEncoder("ab", "b")(view).labels for group in groups for view in group])
    assert (labels == 1).sum() == 5


def test_the_subsets_of_two_stage_methods():
    common = [sample([[0, 0, 9, 9]] * 4, "aaaa") for _ in range(10)]
    data = Dataset(
        [*common, sample([[0, 0, 9, 9]] * 3, "abb"), replace(sample([], ""), labelled=frozenset("ab"))], ("a", "b")
    )
    base = subset(data, "base", {"b"}, 0)
    assert base.box_counts() == {"a": 41, "b": 0}
    assert [set(one.labelled) for one in base.samples[-2:]] == [{"a"}, {"a", "b"}]
    assert subset(data, "novel", {"b"}, 0).box_counts() == {"a": 0, "b": 2}
    assert subset(data, "balanced", {"b"}, 0).box_counts() == {"a": 2, "b": 2}


def test_only_the_largest_classes_lose_regions():
    expected = torch.tensor([1000.0, 10, 100, 0])
    assert (keep_rates(expected, 170) * expected).tolist() == pytest.approx([80, 10, 80, 0])
    assert keep_rates(expected, 5000).tolist() == [1] * 4


def test_sources_that_each_label_their_own_classes_still_teach_background():
    is_novel = torch.tensor([False, False, True])
    base, shots, only_first, only_second = [0, 0, 1], [1, 1, 1], [0, 1, 1], [1, 0, 1]
    assert partially_labelled_views(torch.tensor([base, base, shots]).bool(), is_novel).tolist() == [False, False, True]
    assert not partially_labelled_views(torch.tensor([only_first, only_second, shots]).bool(), is_novel).any()


def test_a_class_that_colours_its_whole_image_leaves_some_background():
    weights = cell_targets(marks_of([]), 0.5 + torch.arange(100.0).view(10, 10), False, 16)[..., 5]
    assert 0.55 < (weights > 0).float().mean() < 0.65
