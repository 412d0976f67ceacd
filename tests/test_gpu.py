import pytest
import torch

import rarebox
from rarebox.training.engine import loop

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(autouse=True)
def own_choice_of_device(monkeypatch):
    monkeypatch.delenv("RAREBOX_DEVICE")


def test_a_model_trained_on_the_gpu_scores_the_same_on_the_cpu(tmp_path, scenes, pretrained, monkeypatch):
    model = rarebox.train(scenes.base, scenes.shots, out=tmp_path / "model", val=scenes.test, **pretrained)
    assert model.batch_size > 1
    on_gpu = rarebox.eval(model, scenes.test)["all"]
    monkeypatch.setenv("RAREBOX_DEVICE", "cpu")
    assert on_gpu["AP50"] > 85
    assert rarebox.eval(tmp_path / "model", scenes.test)["all"]["AP"] == pytest.approx(on_gpu["AP"], abs=3)


def test_a_class_is_added_on_the_gpu(tmp_path, scenes, pretrained):
    rarebox.train(scenes.base, out=tmp_path / "base", **pretrained)
    added = rarebox.add(tmp_path / "base", scenes.shots, out=tmp_path / "more")
    assert rarebox.eval(added.model, scenes.test)["novel"]["AP50"] > 60


@pytest.mark.parametrize("method", ["digeo", "retentive", "acsl"])
@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_the_host_never_waits_for_the_gpu_inside_a_step(
    tmp_path, scenes, tiny, random_backbone, monkeypatch, preset, method
):
    accumulate, steps = loop._accumulate, []

    def watched(network, parts):
        steps.append(network)
        # A stage's first step may set up kernels.
        torch.cuda.set_sync_debug_mode("error" if steps.count(network) > 1 else "default")
        try:
            return accumulate(network, parts)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(loop, "_accumulate", watched)
    paper = {"backbone": random_backbone("resnet18"), "image_size": 160, "config": {"steps": 12, "batch_size": 2}}
    options = paper if preset == "paper" else tiny
    rarebox.train(scenes.base, scenes.shots, out=tmp_path / "model", preset=preset, method=method, **options)
    assert len(steps) > 12
