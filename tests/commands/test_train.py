import json
import shutil
import subprocess
import sys

import pytest

import rarebox
from rarebox import RareboxError
from rarebox.cli import main
from rarebox.commands.findings import advice
from rarebox.data.synthetic import write_scenes
from rarebox.model import pretrained as hub
from rarebox.output.figures import read_geometry


def test_a_model_learns_common_and_rare_shapes(good_model, scenes):
    scores = rarebox.eval(good_model, scenes.test)
    assert scores["base"]["AP50"] > 90
    assert scores["novel"]["AP50"] > 80


def test_common_classes_get_an_estimate_and_a_rare_one_gets_advice(good_model):
    card = rarebox.load(good_model).card
    estimates = {name: check.estimated_ap50 for name, check in card.checks.items()}
    assert estimates.pop("star") is None and all(ap50 > 70 for ap50 in estimates.values())
    assert "more boxes" in advice(card, "star")


def test_any_size_that_train_picks_gives_a_model_that_loads(tmp_path, scenes, tiny):
    model = rarebox.train(scenes.shots, out=tmp_path / "m", **tiny | {"image_size": 34, "effort": 0.01})
    assert model.card.settings["image_size"] == 32 and model.detect(scenes.test.parent / "test/test-000.png")


def test_the_folder_describes_the_model(tiny_model):
    card = json.loads((tiny_model / "model.json").read_text())
    assert (card["format"], card["classes"], card["counts"]["star"]) == (2, ["disc", "star", "triangle"], 5)
    assert card["backbone"]["licence"] == "apache-2.0"
    names = {"model.json", "weights.safetensors", "memory.safetensors", "geometry.json", "log.jsonl"}
    assert {path.name for path in tiny_model.iterdir()} == names
    stages = [json.loads(line)["stage"] for line in (tiny_model / "log.jsonl").read_text().splitlines()]
    assert list(dict.fromkeys(stages)) == ["prior proposer", "prior", "distillation"]
    read_geometry(tiny_model)
    geometry = json.loads((tiny_model / "geometry.json").read_text())
    assert geometry["centre_cosines"][0] == pytest.approx([1, -1 / 3, -1 / 3, -1 / 3], abs=1e-3)
    assert geometry["learned_margins"] != geometry["prior_margins"]


def test_the_command_lists_the_classes_first_and_trains_on_nothing_but_shots(tmp_path, scenes, tiny, capsys):
    with pytest.raises(SystemExit) as stop:
        main(
            [
                "train",
                str(scenes.shots),
                "--out",
                str(tmp_path / "m"),
                *(f"--{k.replace('_', '-')}={v}" for k, v in tiny.items()),
            ]
        )
    assert not stop.value.code
    lines = capsys.readouterr().err.splitlines()
    assert [line.split() for line in lines[:2]] == [
        ["5", "images,", "5", "boxes,", "1", "classes:"],
        ["star", "5", "novel"],
    ]
    assert rarebox.load(tmp_path / "m").card.novel == ["star"]


def test_validation_is_logged_and_background_images_train(tmp_path, scenes, tiny):
    empty = write_scenes(tmp_path / "empty.json", [[]] * 3, [], 112)
    model = rarebox.train([scenes.base, empty], out=tmp_path / "m", val=scenes.test, tensorboard=True, **tiny)
    assert model.card.novel == []
    last = json.loads((tmp_path / "m/log.jsonl").read_text().splitlines()[-1])
    assert last["val"]["classes"]["disc"]["AP"] == pytest.approx(
        rarebox.eval(model, scenes.test)["classes"]["disc"]["AP"]
    )
    assert b"prior/class" in next((tmp_path / "m/tensorboard").iterdir()).read_bytes()


def test_validation_on_the_training_images_is_refused(tmp_path, scenes, tiny):
    with pytest.raises(RareboxError, match="no boxes outside the training images"):
        rarebox.train(scenes.base, out=tmp_path / "m", val=scenes.base, **tiny)


@pytest.mark.parametrize(
    "config",
    [
        pytest.param({"method": "joint", "centres": "online", "background_centres": 3}, marks=pytest.mark.slow),
        {"method": "tfa"},
        pytest.param({"method": "retentive"}, marks=pytest.mark.slow),
        pytest.param({"method": "acsl"}, marks=pytest.mark.slow),
        pytest.param(
            {"method": "prior", "centres": "iterative", "learned_background": True, "shared_feature": True},
            marks=pytest.mark.slow,
        ),
        pytest.param({"start": "base", "loss": "dot-regression", "repeat_threshold": 0}, marks=pytest.mark.slow),
    ],
    ids=lambda config: "-".join(map(str, config.values())),
)
def test_each_method_gives_a_model_that_finds_base_and_novel_objects(tmp_path, scenes, pretrained, config):
    model = rarebox.train(scenes.base, scenes.shots, out=tmp_path / "m", config=config, **pretrained | {"effort": 0.15})
    scores = rarebox.eval(model, scenes.test)
    assert scores["base"]["AP50"] > 60 and scores["novel"]["AP50"] > 30


def test_the_same_command_is_finished_and_another_is_refused(tiny_model, scenes, tiny):
    before = {path: path.stat().st_mtime_ns for path in tiny_model.iterdir()}
    assert rarebox.train(scenes.base, scenes.shots, out=tiny_model, **tiny).classes == ["disc", "star", "triangle"]
    with pytest.raises(RareboxError, match="differs in seed"):
        rarebox.train(scenes.base, scenes.shots, out=tiny_model, seed=1, **tiny)
    with pytest.raises(RareboxError, match="differs in data"):
        rarebox.train(scenes.base, out=tiny_model, **tiny)
    assert before == {path: path.stat().st_mtime_ns for path in tiny_model.iterdir()}


def test_a_folder_that_holds_anything_else_is_refused(tmp_path, scenes, tiny):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(RareboxError, match="already holds something"):
        rarebox.train(scenes.base, out=tmp_path, **tiny)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


def edited(scenes, folder, change):
    shutil.copytree(scenes.shots.with_suffix(""), folder / "shots")
    content = json.loads(scenes.shots.read_text())
    change(content)
    (folder / "data.json").write_text(json.dumps(content))
    return folder / "data.json"


def fails_in_one_line(capsys, out, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["train", *map(str, arguments), "--out", str(out)])
    assert stop.value.code == 1 and not out.exists()
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error: ")]
    return line


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data["annotations"][0].update(image_id=99), "99"),
        (lambda data: data["annotations"][0].update(category_id=77), "77"),
        (lambda data: data.update(annotations=[]), "no boxes"),
    ],
)
def test_bad_labels_are_named(tmp_path, scenes, capsys, change, cause):
    line = fails_in_one_line(capsys, tmp_path / "m", edited(scenes, tmp_path, change))
    assert "data.json" in line and cause in line


def test_missing_and_malformed_files_are_named(tmp_path, capsys):
    assert "gone.json: there is no such file" in fails_in_one_line(capsys, tmp_path / "m", tmp_path / "gone.json")
    (tmp_path / "cut.json").write_text('{"images": [')
    assert "cut.json" in fails_in_one_line(capsys, tmp_path / "m", tmp_path / "cut.json")


def test_weights_are_asked_for_by_commit_and_named_if_they_cannot_be_downloaded(tmp_path, scenes, capsys, monkeypatch):
    def offline(*_, revision):
        asked.append(revision)
        raise ConnectionError

    asked = []
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *_, revision: asked.append(revision))
    monkeypatch.setattr(hub, "hf_hub_download", offline)
    line = fails_in_one_line(capsys, tmp_path / "m", scenes.shots)
    assert "dinov2" in line and "cannot be downloaded" in line
    assert [len(commit) for commit in asked] == [40, 40]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("efort = 2", "Is it 'effort'"),
        ("effort = 'lots'", "Expected `float"),
        ("effort = 0", ">= 0.0001"),
        ("effort = nan", "effort is nan"),
        ("centres = 'round'", "one of etf"),
        ("effort =", "not valid TOML"),
        ("method = 'defrcn'", "needs --preset paper"),
        ("method = 'tfa'", "stage on base classes"),
        ("backbone = 'no_such_net'", "neither a pretrained timm model"),
    ],
)
def test_bad_settings_are_explained(tmp_path, scenes, capsys, text, cause):
    (tmp_path / "c.toml").write_text(text)
    assert cause in fails_in_one_line(capsys, tmp_path / "m", scenes.shots, "--config", tmp_path / "c.toml")


def test_help_does_not_import_torch():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "rarebox", "train", "--help"], capture_output=True)
    assert b"--effort" in done.stdout
    assert b" torch" not in done.stderr
