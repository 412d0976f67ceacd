import json
import subprocess
import sys

import pytest
from evaluation.made_data import StandIn, run, write_scenes

import rarebox
from rarebox.data.loading.load import load_dataset


@pytest.fixture
def scenes(tmp_path):
    return write_scenes(tmp_path / "data", ("cat", "[red]dog"))


def write_detections(path, **fields):
    records = [{"image_id": f"im{n}", "category_id": 0, "bbox": [10, 20, 40, 50], "score": 0.5} for n in range(4)]
    path.write_text(json.dumps([record | fields for record in records]))
    return path


def test_a_models_rare_and_unknown_classes_are_novel(tmp_path, caplog):
    data, boxes = write_scenes(tmp_path, ("cat", "dog", "emu"))
    model = StandIn([("Cat", boxes["cat"], 0.9), ("dog", boxes["dog"], 0.01)], {"Cat": 31, "dog": 30, "yak": 99})
    scores = rarebox.eval(model, data)
    assert (scores["base"]["AP"], scores["novel"]["AP"], scores["classes"]["yak"]["AP"]) == (100, 50, None)
    assert "score 0: emu" in caplog.text


def test_images_that_the_model_trained_on_are_reported_beside_the_score(scenes, monkeypatch, capsys):
    digest = load_dataset(scenes[0]).samples[2].digest[:16]
    monkeypatch.setattr("rarebox.commands.eval.load", lambda path: StandIn([], {"cat": 99, "[red]dog": 5}, [digest]))
    run(["eval", str(scenes[0].parent), str(scenes[0])])
    printed = capsys.readouterr()
    assert "flatter these scores: 1" in printed.out
    assert "[red]dog (novel)" in printed.out
    assert "1 of the 4 images, such as 2.png" in printed.err


def test_a_detections_file_needs_neither_images_nor_torch(scenes, tmp_path):
    for image in scenes[0].parent.glob("*.png"):
        image.unlink()
    arguments = ["eval", str(write_detections(tmp_path / "d.json")), str(scenes[0]), "--novel", "CAT", "--json"]
    code = f"import sys; sys.modules['torch'] = None; from rarebox.cli import main; main({arguments!r})"
    scores = json.loads(subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout)
    assert (scores["novel"]["AP"], scores["base"]["AP"], scores["all"]["AP50"]) == (100, 0, 50)


def test_compare_gives_the_scores_before(scenes, tmp_path, capsys):
    after = write_detections(tmp_path / "after.json", category="CAT ")
    before = write_detections(tmp_path / "before.json", bbox=[0, 0, 5, 5])
    scores = rarebox.eval(after, scenes[0], compare=before)
    assert (scores["classes"]["cat"]["AP"], scores["before"]["classes"]["cat"]["AP"]) == (100, 0)
    run(["eval", str(after), str(scenes[0]), "--compare", str(before), "--novel", "cat", "[red]dog"])
    assert ["novel", "8", "50.0", "50.0", "50.0", "0.0", "+50.0"] in map(
        str.split, capsys.readouterr().out.splitlines()
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["none.json", "data/test.json"], "none.json: there is no such file"),
        (["data/test.json", "data/test.json"], "not a detections file"),
        (["data/0.png", "data/test.json"], "0.png: is not"),
        (["d.json", "data/test.json", "--novel", "cta"], "--novel cta: there is no such class"),
        (["d.json", "data/test.json", "--metric", "lvis"], "neg_category_ids"),
        (["d.json", "data/test.json", "--report", "d.json"], "d.json: is not an earlier report"),
        (["d.json", "data/test.json", "--report", "data"], "data: is not an earlier report"),
    ],
)
def test_bad_input_is_one_line(scenes, tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    written = write_detections(tmp_path / "d.json").read_text()
    assert run(["eval", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert (tmp_path / "d.json").read_text() == written


def test_the_command_shows_the_results_at_the_models_thresholds(scenes, monkeypatch, capsys):
    data, boxes = scenes
    rows = [("cat", boxes["cat"], 0.9), ("cat", (0, 0, 5, 5), 0.5), ("[red]dog", boxes["[red]dog"], 0.2)]
    monkeypatch.setattr("rarebox.commands.eval.load", lambda path: StandIn(rows, {"cat": 99, "[red]dog": 5}))
    run(["eval", str(data.parent), str(data)])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "cat 0.30 50.0 100.0 66.7 1.00 0.90 100.0" in lines and "[red]dog 0.30 – 0.0 0.0 1.00 0.20 100.0" in lines
    assert "novel 100.0 100.0 0.0 0.0 0.0 0.0 0.0 0.0 0.0" in lines
