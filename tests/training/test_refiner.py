import numpy as np
import pytest
import torch
from PIL import Image

import rarebox
from rarebox.config.architecture import RefinerArchitecture
from rarebox.data.loading.load import load_dataset
from rarebox.data.synthetic import write_scenes
from rarebox.data.transforms import box_crops
from rarebox.evaluation.matching import box_iou
from rarebox.inference.refining import refined
from rarebox.model.serialization import load_detector


@pytest.fixture(scope="module")
def refining(tmp_path_factory, scenes, tiny, pretrained):
    folder = tmp_path_factory.mktemp("refining") / "model"
    options = tiny | {"refiner": "resnet18.a1_in1k", "effort": 0.15}
    rarebox.train(scenes.base, scenes.shots, out=folder, **options)
    return folder


def rough_and_refined(folder, data):
    """Return the true boxes, copies with each side moved by up to a tenth, and what the refiner makes of those."""
    model, generator, parts = rarebox.load(folder), np.random.default_rng(0), []
    for sample in load_dataset(data).samples:
        sizes = np.tile(sample.boxes[:, 2:] - sample.boxes[:, :2], 2)
        rough = sample.boxes + sizes * generator.uniform(-0.1, 0.1, sizes.shape)
        rows = np.column_stack([rough, np.ones(len(rough)), [model.classes.index(name) for name in sample.labels]])
        moved = refined(rows, Image.open(sample.path), model.refiner, model.card.architecture.refiner)
        parts.append(np.stack([sample.boxes, rough, moved[:, :4]]))
    return np.concatenate(parts, axis=1)


def test_a_crop_shows_the_box_with_its_surroundings_and_black_outside_the_image():
    image = Image.new("RGB", (100, 60), "white")
    image.paste("red", (0, 20, 40, 40))
    (crop,) = box_crops(image, np.array([[0.0, 20, 40, 40]]), 2.0, 16)
    assert crop[8, [1, 8, 14]].tolist() == [[0, 0, 0], [255, 0, 0], [255, 255, 255]]
    assert crop[[1, 14], 8].tolist() == [[255, 255, 255]] * 2


def test_only_boxes_that_score_enough_cost_a_crop_and_they_stay_in_the_image():
    rows, seen = np.array([[10, 10, 30, 50, 0.9, 1], [0, 0, 9, 9, 0.01, 0]]), []

    def widen(crops, classes):
        seen.append(classes.tolist())
        return np.array([[-1, 0.25, 0.5, 1]])

    moved = refined(rows, Image.new("RGB", (100, 60)), widen, RefinerArchitecture())
    assert seen == [[1]] and moved.tolist() == [[0, 20, 40, 60, 0.9, 1], rows[1].tolist()]


def test_the_refiner_tightens_rough_boxes_of_unseen_images(refining, scenes):
    truth, rough, moved = rough_and_refined(refining, scenes.test)
    before, after = (np.diag(box_iou(boxes, truth)).mean() for boxes in (rough, moved))
    assert after > before + 0.04


def test_add_and_edit_leave_the_boxes_of_other_classes_as_they_were(refining, scenes, tmp_path):
    gears = write_scenes(tmp_path / "gears.json", [["gear"]] * 4, ["gear"], 112)
    added = rarebox.add(refining, gears, out=tmp_path / "added", effort=0.2).model
    rarebox.edit(added, out=tmp_path / "edited", remove=["disc"])
    assert np.array_equal(rough_and_refined(refining, scenes.test), rough_and_refined(added, scenes.test))
    assert np.array_equal(rough_and_refined(added, gears), rough_and_refined(tmp_path / "edited", gears))
    assert load_detector(added)[1].refiner.class_sides[:, -1].any()


def test_a_backbone_in_a_folder_needs_no_download_for_the_refiner(scenes, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("rarebox.training.refiner.weights_path", None)
    model = rarebox.train(scenes.shots, out=tmp_path / "m", **tiny | {"refiner": "auto", "effort": 0.01})
    assert model.refiner and all(map(torch.isfinite, map(torch.sum, load_detector(tmp_path / "m")[1].parameters())))
