import json
import shutil
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

import rarebox
from rarebox import RareboxError
from rarebox.cli import main
from rarebox.data.loading.load import load_dataset
from rarebox.data.synthetic import write_scenes
from rarebox.evaluation.matching import box_iou
from rarebox.model.tensor_file import read_tensors


@pytest.fixture(scope="module")
def more(tmp_path_factory):
    """Five gears and five squares among unmarked old classes, and test scenes of everything."""
    folder, shapes = tmp_path_factory.mktemp("more"), ["disc", "triangle", "star", "gear", "square"]
    for shape in ("gear", "square"):
        write_scenes(folder / f"{shape}.json", [[shape, "triangle"]] * 5, [shape], 112)
    write_scenes(folder / "mixed.json", [[shapes[(n + k) % 5] for k in range(3)] for n in range(15)], shapes, 112)
    return folder


@pytest.fixture(scope="module")
def with_squares(good_model, more):
    before = {path.name: path.read_bytes() for path in good_model.iterdir()}
    added = rarebox.add(good_model, more / "square.json", out=more / "with-squares", effort=0.5)
    assert before == {path.name: path.read_bytes() for path in good_model.iterdir()}
    return added


def test_classes_are_added_one_after_another_without_forgetting(good_model, with_squares, more):
    assert (with_squares.classes["square"].boxes, with_squares.classes["square"].earlier_boxes) == (5, 0)
    added = rarebox.add(with_squares.model, more / "gear.json", out=more / "with-gears", effort=0.5)
    assert added.classes["gear"].nearest in ("disc", "star")
    before, after = (rarebox.eval(model, more / "mixed.json")["classes"] for model in (good_model, added.model))
    assert all(after[name]["AP50"] >= before[name]["AP50"] - 1 for name in ("disc", "triangle", "star"))
    assert min(after["gear"]["AP50"], after["square"]["AP50"]) > 70
    old, new = (read_tensors(model / "weights.safetensors") for model in (good_model, added.model))
    assert all(torch.equal(value, new[name]) for name, value in old.items())


def test_known_classes_take_more_boxes(good_model, scenes, tmp_path):
    data = write_scenes(tmp_path / "again.json", [["star", "disc"]] * 4, ["star", "disc"], 112)
    added = rarebox.add(good_model, data, out=tmp_path / "m", effort=0.5)
    model = rarebox.load(added.model)
    assert model.classes == ["disc", "star", "triangle"]
    assert (added.classes["star"].earlier_boxes, model.card.counts["star"]) == (5, 9)
    before, after = (rarebox.eval(path, scenes.test)["all"]["AP50"] for path in (good_model, model))
    assert after >= before - 1


def test_thresholds_follow_the_counts_unless_they_were_chosen(tiny_model, tmp_path):
    shutil.copytree(tiny_model, model := tmp_path / "0")
    card = json.loads((model / "model.json").read_text())
    card["thresholds"]["star"] = 0.6
    (model / "model.json").write_text(json.dumps(card))
    data = write_scenes(tmp_path / "more.json", [["gear", "star"]], ["gear", "star"], 112)
    before, after = (
        card["thresholds"],
        rarebox.load(rarebox.add(model, data, out=tmp_path / "m", effort=0.02)).card.thresholds,
    )
    assert after == before | {"gear": after["gear"]} and 0.1 <= after["gear"] <= 0.21


def test_images_without_boxes_lower_the_false_alarms_on_them(good_model, scenes, tmp_path):
    empty = write_scenes(tmp_path / "squares.json", [["square", "square"]] * 5, [], 112)
    added = rarebox.add(good_model, empty, out=tmp_path / "m", effort=0.5)
    pictures = sorted((tmp_path / "squares").iterdir())
    before, after = (sum(map(len, rarebox.load(m).detect(pictures))) for m in (good_model, added.model))
    assert added.corrections == 5
    assert before >= 3 and after <= before / 3
    assert rarebox.eval(added.model, scenes.test)["base"]["AP50"] > 90


def test_validation_data_is_scored_and_a_model_can_be_replaced_in_place(tiny_model, scenes, more, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "m")
    rarebox.add(model, more / "gear.json", out=model, val=more / "mixed.json", effort=0.02, overwrite=True)
    assert "gear" in rarebox.load(model).classes
    assert "gear" in json.loads((model / "log.jsonl").read_text().splitlines()[-1])["val"]["classes"]


def test_unusable_data_or_a_damaged_model_writes_nothing(tiny_model, more, tmp_path):
    (tmp_path / "none.json").write_text('{"images": [], "annotations": [], "categories": []}')
    with pytest.raises(RareboxError, match=r"none\.json"):
        rarebox.add(tiny_model, tmp_path / "none.json", out=tmp_path / "m")
    with pytest.raises(RareboxError, match="new folder outside it"):
        rarebox.add(tiny_model, more / "gear.json", out=tiny_model)
    shutil.copytree(tiny_model, tmp_path / "damaged")
    (tmp_path / "damaged/memory.safetensors").write_bytes(b"cut")
    with pytest.raises(RareboxError, match=r"memory\.safetensors"):
        rarebox.add(tmp_path / "damaged", more / "gear.json", out=tmp_path / "m")
    assert not (tmp_path / "m").exists()


def test_suggestions_are_unmarked_objects_and_go_back_as_corrected(good_model, tmp_path):
    scenes = [["star", "disc"]] * 6
    partly = write_scenes(tmp_path / "a/pool.json", scenes, ["disc"], 112)
    fully = write_scenes(tmp_path / "b/pool.json", scenes, ["star"], 112)
    found = rarebox.suggest(good_model, partly, out=tmp_path / "s", top=4)
    truth = {sample.path.name: sample.boxes for sample in load_dataset(fully).samples}
    assert [one.score for one in found] == sorted((one.score for one in found), reverse=True)
    assert len(found) == 4 and all(box_iou(np.array([s.box]), truth[s.image[-12:]]).max() > 0.5 for s in found)
    assert Image.open(tmp_path / "s/sheet.jpg").width > 400
    assert "annotations.xml" in zipfile.ZipFile(tmp_path / "s/cvat.zip").namelist()
    assert all(one.score < 0.3 for one in rarebox.suggest(good_model, fully, out=tmp_path / "none"))

    rejected = min((tmp_path / "s/images").glob("*.json"))
    rejected.write_text(json.dumps(json.loads(rejected.read_text()) | {"shapes": []}))
    added = rarebox.add(good_model, tmp_path / "s", out=tmp_path / "m", effort=0.1)
    assert (added.classes["star"].boxes, added.corrections, added.rejections) == (3, 0, 1)
    again = rarebox.suggest(added.model, partly, out=tmp_path / "again", top=4)
    assert again and not {one.image for one in again if one.score > 0.3} & {one.image for one in found}


def test_rejecting_every_suggestion_corrects_that_class_alone(good_model, tmp_path):
    pool = write_scenes(tmp_path / "pool.json", [["gear", "disc", "triangle"]] * 5, [], 112).with_suffix("")
    found = rarebox.suggest(good_model, pool, out=tmp_path / "s", top=5)
    for file in (tmp_path / "s/images").glob("*.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"shapes": []}))
    added = rarebox.add(good_model, tmp_path / "s", out=tmp_path / "m")
    pictures = sorted({one.image for one in found})
    before, after = (rarebox.load(model).detect(pictures, min_score=0.05) for model in (good_model, added.model))
    for old, new in zip(before, after, strict=True):
        assert new.filter(["disc", "triangle"]).scores == pytest.approx(old.filter(["disc", "triangle"]).scores)
    assert sum(new.filter("star").scores.sum() for new in after) < 0.3 * sum(one.score for one in found)


def test_the_same_labels_again_change_nothing(good_model, with_squares, scenes, more, tmp_path):
    for name, model, data in (
        ("added", with_squares.model, more / "square.json"),
        ("trained", good_model, scenes.shots),
    ):
        again = rarebox.add(model, data, out=tmp_path / name, seed=1).model
        assert (again / "weights.safetensors").read_bytes() == (model / "weights.safetensors").read_bytes()
        old, new = (rarebox.load(folder).card for folder in (model, again))
        assert (new.counts, new.thresholds) == (old.counts, old.thresholds)


def test_a_class_that_cannot_be_found_is_a_failure_with_its_cause(tiny_model, tmp_path, capsys):
    data = json.loads((specks := write_scenes(tmp_path / "specks.json", [["gear"]], ["gear"], 112)).read_text())
    data["annotations"][0]["bbox"][2:] = [1, 1]
    specks.write_text(json.dumps(data))
    with pytest.raises(SystemExit, match="1"):
        main(["add", str(tiny_model), str(specks), "--out", str(tmp_path / "m")])
    shown = capsys.readouterr()
    assert "too small" in shown.err and "FAILED on gear" in shown.out and "Learned" not in shown.out


def test_suggest_leaves_the_held_out_parts_alone(good_model, tmp_path):
    for part in ("train", "test"):
        write_scenes(tmp_path / f"data/{part}/{part}.json", [["star", "disc"]] * 2, ["disc"], 112)
    found = rarebox.suggest(good_model, tmp_path / "data", out=tmp_path / "s")
    assert found and all("/data/train/" in one.image for one in found)
    with pytest.raises(RareboxError, match="no class 'yak'"):
        rarebox.suggest(good_model, tmp_path / "data", out=tmp_path / "t", classes=["yak"])


@pytest.mark.slow
def test_a_model_of_the_paper_preset_takes_a_class_and_corrections(tmp_path, scenes, more, random_backbone):
    config = {"steps": 2, "batch_size": 1, "min_score": 0.0}
    options = {"preset": "paper", "method": "prior", "backbone": random_backbone("test_resnet"), "image_size": 96}
    rarebox.train(scenes.shots, out=tmp_path / "first", config=config, **options)
    empty = write_scenes(tmp_path / "empty.json", [[]] * 2, [], 112)
    added = rarebox.add(tmp_path / "first", more / "gear.json", empty, out=tmp_path / "m", effort=0.3)
    before, after = (rarebox.load(model) for model in (tmp_path / "first", added.model))
    assert "gear" in after.detect(more / "gear/gear-000.png", min_score=0)[0].best(5).labels
    alarms = [
        model.detect(tmp_path / "empty/empty-000.png", min_score=0)[0].filter("star") for model in (before, after)
    ]
    assert alarms[1].scores.sum() < alarms[0].scores.sum() / 2
