import json
import subprocess
import sys

import pytest
from data.builders import BOX, coco_with_images, put, run, voc, voc_pair
from PIL import Image

import rarebox
from rarebox.output.contact_sheet import GAP, SIDE, Cell, contact_sheet


@pytest.fixture
def data(tmp_path):
    common = [("[red]", (0, 0, side, side)) for side in range(1, 32)]
    voc_pair(tmp_path / "data" / "train" / "a.jpg", [*common, ("owl", (0, 0, 4, 9)), ("owl", (5, 5, 5, 5))])
    voc_pair(tmp_path / "data" / "train" / "b.jpg", [("owl", (0, 0, 8, 8))])
    put(voc_pair(tmp_path / "data/test/c.jpg").with_suffix(".jpg"), (tmp_path / "data/train/b.jpg").read_bytes())
    return tmp_path / "data"


def test_json_shows_what_training_would_see(data, capsys):
    assert run("check", data, "--json") == 0
    output = capsys.readouterr()
    report = json.loads(output.out)
    assert report == rarebox.check([data]).to_dict()
    assert report["images"] == 2
    assert report["classes"] == {
        "[red]": {"boxes": 31, "images": 1, "ignored": 0, "novel": False, "smallest": 1, "median": 16, "largest": 31},
        "owl": {"boxes": 2, "images": 2, "ignored": 0, "novel": True, "smallest": 6, "median": 7, "largest": 8},
    }
    assert [(problem["kind"], problem["file"]) for problem in report["problems"]] == [
        ("zero-area", str(data / "train/a.xml")),
        ("shared-image", str(data / "test/c.jpg")),
    ]
    assert "taking the train split" in output.err and "warning: the rare class 'owl' LOST 1" in output.err


def test_table_keeps_names_as_text(data, capsys):
    assert run("check", data) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["[red]", "base", "31", "1", "0", "1", "16", "31"] in lines


def test_every_fatal_problem_is_listed_before_the_failure(data, capsys):
    put(data / "train" / "a.jpg", "text")
    put(data / "train" / "b.xml", voc("b.jpg", size=(50, 40)))
    assert run("check", data, "--json") == 1
    problems = json.loads(capsys.readouterr().out)["problems"]
    assert sorted(problem["kind"] for problem in problems if problem["fatal"]) == ["bad-image", "wrong-size"]


def test_check_leaves_data_alone_and_does_not_import_torch(data, tmp_path):
    before = sorted(data.rglob("*"))
    code = "import sys; sys.modules['torch'] = None; from rarebox.cli import main; main()"
    subprocess.run([sys.executable, "-c", code, "check", data, "--sheet", tmp_path / "sheet.png"], check=True)
    assert Image.open(tmp_path / "sheet.png").width == 2 * (SIDE + GAP) + GAP
    assert sorted(data.rglob("*")) == before


def test_sheet_never_replaces_a_file(data):
    with pytest.raises(rarebox.RareboxError, match="already holds something"):
        rarebox.check(data, sheet=data / "train" / "a.jpg")


def test_background_alone_has_no_classes(tmp_path):
    assert rarebox.check(coco_with_images(tmp_path / "x.json", {"a.jpg": []}))["classes"] == {}


def test_sheet_centres_each_box(tmp_path):
    image = Image.new("RGB", (100, 80))
    image.paste("lime", BOX)
    image.save(tmp_path / "a.png")
    sheet = contact_sheet([Cell(tmp_path / "a.png", box, "猫\n<b>") for box in (BOX, (60, 20, 90, 60), (500,) * 4)])
    centres = [sheet.getpixel((GAP + column * (SIDE + GAP) + SIDE // 2, GAP + SIDE // 2)) for column in (0, 1)]
    assert centres == [(0, 255, 0), (0, 0, 0)]
