"""The models in tests/model/format1 come from a released version. Never make them again: users have such models."""

import json
import shutil
from pathlib import Path

import pytest

import rarebox
from rarebox.config.migrations import migrate_card
from rarebox.config.settings import settings_from
from rarebox.data.synthetic import write_scenes
from rarebox.model.device import full_precision

RELEASED = Path(__file__).parents[1] / "model" / "format1"


@pytest.fixture(params=["fast after add", "paper with retentive, after add"])
def released(request, tmp_path):
    """A model folder of format 1, and what it found in the scene."""
    if request.param.startswith("fast"):
        return RELEASED / "model", json.loads((RELEASED / "expected.json").read_text())
    shutil.unpack_archive(RELEASED / "paper.tar.xz", tmp_path)
    return tmp_path / "paper", json.loads((tmp_path / "paper/expected.json").read_text())


def test_a_model_of_format_1_detects_what_it_always_did(released):
    with full_precision():
        (found,) = rarebox.load(released[0]).detect(RELEASED / "scene.png", min_score=0)
    for name in found.classes:
        expected = [one for one in released[1] if one[2] == name]
        for (box, score, _), (wanted_box, wanted_score, _) in zip(
            found.filter(name).best(len(expected)), expected, strict=True
        ):
            assert box == pytest.approx(wanted_box, abs=0.05) and score == pytest.approx(wanted_score, abs=1e-3)


def test_a_model_of_format_1_takes_another_class_and_keeps_its_counts(released, tmp_path):
    counts = json.loads((released[0] / "model.json").read_text())["counts"]
    more = write_scenes(tmp_path / "squares.json", [["square"]] * 2, ["square"], 64)
    added = rarebox.add(released[0], more, out=tmp_path / "m", effort=0.2)
    assert rarebox.load(added.model).card.counts == counts | {"square": 2}


def test_train_recognises_its_own_command_in_a_card_of_format_1():
    card = json.loads((RELEASED / "model/model.json").read_text())
    given = {"backbone": "random-vit", "image_size": 64, "effort": 0.04, "steps": 2000}
    card["run"] = card["settings"] | {"max_detections": None, "data": "digest", "val": None}
    assert migrate_card(card)["settings"]["max_detections"] == 2000
    assert migrate_card(card)["run"] == settings_from(given).overrides() | {"data": "digest"}
