"""A class is never lost because some of its objects were left unmarked. On drawn scenes, with the real backbone."""

import json
import random

import numpy as np
import pytest
from PIL import Image

import rarebox
from rarebox.data.dataset import Sample
from rarebox.data.formats import coco
from rarebox.data.synthetic import draw_scene, write_scenes


def recall(model, data, name):
    return rarebox.eval(model, data).to_dict()["classes"][name]["recall"]


@pytest.fixture(scope="module")
def base_with_stars(tmp_path_factory):
    """Discs and triangles are marked. Every scene also has a star, which is not."""
    path = tmp_path_factory.mktemp("unmarked") / "base.json"
    return write_scenes(path, [["disc", "triangle", "star"]] * 24, ["disc", "triangle"], 112)


@pytest.mark.slow
def test_train_and_add_find_a_class_that_lies_unmarked_in_every_base_image(
    base_with_stars, scenes, pretrained, tmp_path
):
    rarebox.train(base_with_stars, scenes.shots, out=tmp_path / "joint", **pretrained)
    rarebox.train(base_with_stars, out=tmp_path / "base", **pretrained)
    rarebox.add(tmp_path / "base", scenes.shots, out=tmp_path / "added", effort=0.5)
    joint, base, added = (
        rarebox.eval(tmp_path / name, scenes.test, novel="star") for name in ("joint", "base", "added")
    )
    assert joint["novel"]["AP50"] > 90 and added["novel"]["AP50"] > joint["novel"]["AP50"] - 5
    assert added["base"]["AP50"] > base["base"]["AP50"] - 0.5
    assert min(joint["novel"]["recall"], added["novel"]["recall"]) > 70


def test_a_class_with_every_second_box_removed_is_found_and_named(scenes, pretrained, tmp_path, caplog):
    data = json.loads((half := write_scenes(tmp_path / "half.json", [["disc"] * 4] * 20, ["disc"], 112)).read_text())
    half.write_text(json.dumps(data | {"annotations": data["annotations"][::2]}))
    with caplog.at_level("INFO", "rarebox"):
        model = rarebox.train(half, out=tmp_path / "m", **pretrained)
    assert "look partly marked" in caplog.text and 0.3 < model.card.checks["disc"].unmarked < 0.6
    assert recall(model, scenes.test, "disc") > 85


def test_fully_marked_classes_are_not_called_partly_marked(good_model):
    checks = rarebox.load(good_model).card.checks
    assert all(check.found for check in checks.values()) and max(checks[n].unmarked for n in ("disc", "triangle")) < 0.1


def write_large(path, count, marked):
    """Pictures of 448 pixels that hold one large disc and one star of about 20."""
    generator, samples, plain = random.Random(path.stem), [], np.zeros(len(marked), dtype=bool)
    for number in range(count):
        (image, disc), (small, star) = draw_scene(["disc"], 448, generator), draw_scene(["star"], 64, generator)
        corner = np.where(disc[0, :2] < 200, 300, 40) + generator.randrange(60)
        x0, y0, x1, y1 = star[0].round().astype(int).tolist()
        image.paste(Image.Image.crop(small, (x0, y0, x1, y1)), tuple(corner))
        boxes = {"disc": disc[0], "star": [*corner, *(corner + np.array([x1 - x0, y1 - y0]))]}
        image.save(file := path.with_name(f"{path.stem}-{number}.png"), compress_level=1)
        boxes = np.array([boxes[name] for name in marked], dtype=float)
        samples.append(Sample(file, file.name, image.size, boxes, tuple(marked), plain, plain, frozenset(marked)))
    coco.write(path, samples, {name: number for number, name in enumerate(marked, 1)})
    return path


@pytest.mark.slow
def test_a_rare_class_that_is_tiny_beside_large_base_objects_gets_tiles_in_train_and_in_add(pretrained, tmp_path):
    base, shots = write_large(tmp_path / "base.json", 20, ["disc"]), write_large(tmp_path / "shots.json", 5, ["star"])
    test = write_large(tmp_path / "test.json", 4, ["disc", "star"])
    rarebox.train(base, shots, out=tmp_path / "joint", **pretrained)
    assert rarebox.train(base, out=tmp_path / "base", **pretrained).card.settings["tile"] == 0
    rarebox.add(tmp_path / "base", shots, out=tmp_path / "added", effort=0.5)
    for name in ("joint", "added"):
        scores = rarebox.eval(tmp_path / name, test)["classes"]
        assert scores["star"]["AP50"] > 60 and scores["disc"]["AP50"] > 90
