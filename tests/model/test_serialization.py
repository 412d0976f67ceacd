import json
import shutil
from dataclasses import replace

import pytest
import torch

import rarebox
from rarebox import RareboxError
from rarebox.config.architecture import ViTArchitecture
from rarebox.config.presets import PRESETS
from rarebox.model.tensor_file import write_tensors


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
        (lambda m: edit_card(m, format=99), "format 99.*Upgrade"),
        (lambda m: edit_card(m, classes=["triangle", "star", "disc"]), "was edited"),
        (lambda m: edit_card(m, classes=["disc"]), "damaged"),
        (lambda m: edit_card(m, thresholds={"disc": "high", "star": 0.5, "triangle": 0.5}), "damaged"),
        (lambda m: edit_card(m, size={"long_side": 640}), "was edited"),
        (lambda m: edit_card(m, architecture={"family": "vit", "core_scale": 0.5}), "was edited"),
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


def test_a_model_is_built_from_its_own_constants_whatever_the_preset_s_are(tmp_path, scenes, tiny, monkeypatch):
    with monkeypatch.context() as patch:
        spec = ViTArchitecture(proposer_dim=16, dilations=(1, 3), head_dim=32, core_scale=0.5)
        patch.setitem(PRESETS, "fast", replace(PRESETS["fast"], architecture=spec))
        model = rarebox.train(scenes.shots, out=tmp_path / "m", **tiny | {"effort": 0.02})
    picture = scenes.test.parent / "test/test-000.png"
    assert list(*rarebox.load(tmp_path / "m").detect(picture, min_score=0)) == list(*model.detect(picture, min_score=0))
