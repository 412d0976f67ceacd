"""The paper preset's matching, sampling, batches and MPSR crops."""

import random
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.models.detection._utils import Matcher
from torchvision.ops import box_iou

from rarebox.config.methods import Stage, stages_of
from rarebox.config.settings import settings_from
from rarebox.data.dataset import Dataset, Sample
from rarebox.training.augment.views import Crop, TargetEncoder
from rarebox.training.engine import distributed
from rarebox.training.rcnn.batches import Batches, training_sizes
from rarebox.training.rcnn.extract_rois import select_images
from rarebox.training.rcnn.matcher import fill_empty_slots, match, sample_pos_neg
from rarebox.training.rcnn.mpsr import object_pyramids_of
from rarebox.training.rcnn.trainer import schedule_of


def random_boxes(*shape):
    corners = torch.randint(60, (*shape, 2))
    return torch.cat([corners, corners + torch.randint(8, 40, (*shape, 2))], dim=-1) + torch.rand(*shape, 4)


def sample_of(label, box=(10, 20, 30, 40), size_wh=(90, 60), path=Path("none.png")):
    no = np.zeros(1, dtype=bool)
    return Sample(path, path.name, size_wh, np.array([box], dtype=float), (label,), no, no, frozenset({label}))


def white_box(folder, box, size_wh):
    image, path = Image.new("RGB", size_wh), folder / f"{box}{size_wh}.png"
    image.paste((255, 255, 255), box)
    image.save(path)
    return sample_of("box", box, size_wh, path)


@pytest.mark.parametrize(("thresholds", "closest"), [((0.3, 0.7), True), ((0.5, 0.5), False)])
def test_matches_are_torchvisions(thresholds, closest):
    torch.manual_seed(0)
    candidates, objects = random_boxes(3, 500), random_boxes(3, 40)
    objects[1, 3:], objects[2] = 0, 0
    found = match(candidates, objects, torch.zeros(3, 0, 4), thresholds, allow_low_quality=closest)
    for image, count in enumerate((40, 3)):
        wanted = Matcher(*thresholds[::-1], closest)(box_iou(objects[image, :count], candidates[image]))
        assert torch.equal(found.is_object[image], wanted >= 0)
        assert torch.equal(found.is_background[image], wanted == Matcher.BELOW_LOW_THRESHOLD)
        assert torch.equal(found.nearest[image][wanted >= 0], wanted[wanted >= 0])
    assert found.is_background[2].all()


def test_nothing_on_a_crowd_is_background():
    candidates = torch.tensor([[[10, 10, 20, 20], [40, 40, 60, 60], [0, 0, 110, 110], [200, 0, 220, 20.0]]])
    found = match(candidates, candidates[:, :1], torch.tensor([[[0, 0, 100, 100.0]]]), (0.5, 0.5))
    assert found.is_object.tolist() == [[True, False, False, False]]
    assert found.is_background.tolist() == [[False, False, False, True]]


@pytest.mark.parametrize(("objects", "others", "wanted"), [(50, 50, (4, 12)), (1, 50, (1, 15)), (50, 3, (4, 3))])
def test_objects_take_at_most_their_share_of_a_draw(objects, others, wanted):
    is_object, is_background = torch.arange(120)[None] < objects, torch.arange(120)[None] >= 120 - others
    chosen, filled = sample_pos_neg(is_object, is_background, 16, 0.25)
    drawn = chosen[filled]
    assert (is_object[0, drawn].sum(), is_background[0, drawn].sum()) == wanted
    assert len(set(drawn.tolist())) == sum(wanted)


def test_filled_rows_stand_in_evenly_for_the_others():
    assert fill_empty_slots(torch.tensor([0, 1, 0, 0, 1, 1]) > 0).tolist() == [1, 1, 4, 4, 5, 5]
    assert fill_empty_slots(torch.ones(3) > 0).tolist() == [0, 1, 2]


def test_the_schedule_is_the_papers_and_effort_scales_all_of_it():
    full, tenth = (schedule_of(settings_from({"preset": "paper", "effort": e}), Stage("s")) for e in (1.0, 0.1))
    assert (full.steps, tenth.steps) == (20_000, 2_000)
    rates = pytest.approx([0.01, 0.02, 0.02, 0.002, 0.0002])
    assert [full.lr_at(step) for step in (99, 199, 11_999, 12_000, 16_000)] == rates
    assert [tenth.lr_at(step) for step in (9, 19, 1_199, 1_200, 1_600)] == rates
    assert [size.short_side for size in training_sizes(1333, (480, 800))] == list(range(480, 801, 32))
    assert [size.short_side for size in training_sizes(333, (768, 800))] == [192, 200]


def test_defrcns_gradient_scale_in_tuning_can_be_set():
    stages = stages_of(settings_from({"preset": "paper", "method": "defrcn", "tuning_gradient_scale": 0.01}))
    assert [stage.gradient_scales for stage in stages] == [(0, 0.75), (0, 0.01)]


@pytest.fixture
def batches(tmp_path):
    samples = [white_box(tmp_path, (n, 8, 30, 40), size) for n in range(4) for size in ((90, 60), (60, 90))]
    return Batches(samples, np.ones(8), training_sizes(200, (480, 800)), 5, 2, [], TargetEncoder({"box": 8}), seed=0)


def test_boxes_follow_the_flips_and_sizes_of_their_images(batches):
    parts = [part for step in islice(batches.from_step(0), 3) for part in step]
    for part in parts:
        for pixels, (box,), (width, height) in zip(part.pixels, part.boxes, part.sizes_wh.long(), strict=True):
            ys, xs = (pixels[:height, :width, 0] > 127).nonzero().T
            assert (box - torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])).abs().max() <= 1
        assert len({bool(width > height) for width, height in part.sizes_wh}) == 1
    assert {bool(part.boxes[0, 0, 0] > part.sizes_wh[0, 0] / 3) for part in parts} == {True, False}


def test_processes_share_the_same_batches_and_every_image_counts_the_same(batches, monkeypatch):
    whole, shares = list(islice(batches.crops(0), 3))[2], []
    monkeypatch.setattr(distributed, "world_size", lambda: 2)
    for rank in range(2):
        monkeypatch.setattr(distributed, "rank", lambda rank=rank: rank)
        shares += next(batches.crops(2))
        parts = next(batches.from_step(2))
        assert all(len(part.pixels) <= 2 for part in parts)
        assert [part.weight / len(part.pixels) / len(parts) / 2 for part in parts] == pytest.approx([0.2] * len(parts))
    assert sorted(map(repr, shares)) == sorted(map(repr, whole))


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("box", [(30, 10, 50, 50), (0, 0, 20, 40), (70, 20, 90, 60)])
def test_a_closeup_has_its_object_in_the_middle(tmp_path, box, mirrored):
    piece = Crop(white_box(tmp_path, box, (90, 60)), (0, 0, 90, 60), (90, 60), mirrored)
    closeups = object_pyramids_of([piece], [32, 64], {"box": 7}, random.Random(0))
    assert closeups.labels.tolist() == [7]
    for side, pixels in zip((32, 64), closeups.pixels, strict=True):
        ys, xs = (pixels[0, :, :, 0] > 200).nonzero().T / side
        edges = torch.stack([xs.min(), ys.min(), xs.max(), ys.max()])
        assert edges.tolist() == pytest.approx([0.25, 0, 0.75, 1], abs=0.1)


def test_a_bounded_sample_takes_the_novel_images_and_every_class():
    samples = [*(sample_of("common") for _ in range(50)), *map(sample_of, ["less"] * 9 + ["rare"] * 5)]
    samples[0] = replace(samples[0], crowd=np.ones(1, dtype=bool))
    chosen = select_images(
        Dataset(samples, ("common", "less", "rare")), {"common": 0.0, "less": 0.0, "rare": 1.0}, max_count=12
    )
    assert sorted(sample.labels[0] for sample in chosen) == ["common"] * 4 + ["less"] * 3 + ["rare"] * 5
