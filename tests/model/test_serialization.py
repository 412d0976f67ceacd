import json
import shutil
from pathlib import Path

import pytest
import torch

import rarebox
from rarebox import RareboxError
from rarebox.data.synthetic import write_scenes
from rarebox.model import device
from rarebox.model.tensor_file import read_tensors, write_tensors

RELEASED = Path(__file__).parent / "format1"


def test_a_model_of_format_1_detects_what_it_always_did(tmp_path, monkeypatch):
    """Never make this model again: users have ones like it. A later format must migrate it."""
    monkeypatch.setattr(device, "has_bf16", lambda _: False)
    (found,) = rarebox.load(RELEASED / "model").detect(RELEASED / "scene.png", min_score=0)
    expected = json.loads((RELEASED / "expected.json").read_text())
    assert list(found.labels[: len(expected)]) == [label for _, _, label in expected]
    for (box, score, _), (wanted_box, wanted_score, _) in zip(found, expected, strict=False):
        assert box == pytest.approx(wanted_box, abs=0.05) and score == pytest.approx(wanted_score, abs=1e-3)
    more = write_scenes(tmp_path / "gears.json", [["gear"]] * 2, ["gear"], 64)
    added = rarebox.add(RELEASED / "model", more, out=tmp_path / "m", effort=0.02)
    assert rarebox.load(added.model).classes == ["disc", "star", "gear"]


@pytest.fixture
def model(tmp_path, tiny_model):
    return shutil.copytree(tiny_model, tmp_path / "model")


def edit_card(model, **changes):
    card = model / "model.json"
    card.write_text(json.dumps(json.loads(card.read_text()) | changes))


def overwrite_end(path):
    path.write_bytes(path.read_bytes()[:-7] + b"damaged")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda m: (m / "weights.safetensors").write_bytes(b"cut"), "weights.safetensors: missing or damaged"),
        (lambda m: (m / "weights.safetensors").unlink(), "weights.safetensors: missing or damaged"),
        (lambda m: overwrite_end(m / "weights.safetensors"), "do not match its checksum"),
        (lambda m: write_tensors(m / "weights.safetensors", {"a": torch.ones(1)}), "belongs to another model"),
        (lambda m: (m / "model.json").write_text('{"classes": ['), "model.json"),
        (lambda m: (m / "model.json").write_text("[]"), "model.json: damaged"),
        (lambda m: (m / "model.json").unlink(), "has no model.json"),
        (lambda m: edit_card(m, format=2), "format 2.*Upgrade"),
        (lambda m: edit_card(m, classes=["triangle", "star", "disc"]), "was edited"),
        (lambda m: edit_card(m, classes=["disc"]), "damaged"),
        (lambda m: edit_card(m, thresholds={"disc": "high", "star": 0.5, "triangle": 0.5}), "damaged"),
        (lambda m: edit_card(m, size={"long_side": 640}), "was edited"),
        (lambda m: edit_card(m, settings=None), "damaged"),
    ],
)
def test_a_damaged_or_newer_model_is_refused(model, damage, cause):
    damage(model)
    with pytest.raises(RareboxError, match=cause):
        rarebox.load(model)


def test_thresholds_may_be_edited(model, scenes):
    edit_card(model, thresholds={"disc": 0, "star": 1, "triangle": 1})
    (found,) = rarebox.load(model).detect(min(scenes.test.with_suffix("").iterdir()))
    assert set(found.labels) == {"disc"}


def test_a_model_s_memory_is_bounded_and_has_no_pixels(tiny_model):
    memory = read_tensors(tiny_model / "memory.safetensors")
    assert all(len(column) <= 10_000 and column.dtype != torch.uint8 for column in memory.values())
