import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rarebox
from rarebox.data.loading.load import load_dataset
from rarebox.data.synthetic import write_scenes
from rarebox.training.augment.views import image_id
from rarebox.training.engine.run import Cancelled, Run
from rarebox.training.frozen.feature_source import BackboneFeatures, MemoryFeatureCache
from rarebox.training.incremental.learner import IncrementalLearner

CPU = torch.device("cpu")


@pytest.fixture
def gears(tmp_path):
    return write_scenes(tmp_path / "gears.json", [["gear", "gear"]] * 3, ["gear"], 112)


def test_labels_are_set_replaced_and_removed_without_the_disk(tiny_model, gears, tmp_path, monkeypatch):
    monkeypatch.setenv("RAREBOX_CACHE", str(tmp_path / "cache"))
    learner, samples = IncrementalLearner.load(tiny_model), load_dataset(gears).samples
    learner.features = MemoryFeatureCache(BackboneFeatures(learner.detector.backbone), 1e9)
    for sample in samples:
        learner.set_labels(sample)
    calls = itertools.count()
    with pytest.raises(Cancelled):
        learner.fit(Run(0, CPU, cancelled=lambda: next(calls) > 3), 0.05)
    learner.fit(Run(0, CPU), 0.05)
    assert learner.card.counts["gear"] == 6
    learner.set_labels(samples[0].select([0]))
    learner.remove(image_id(samples[1]))
    learner.fit(Run(0, CPU), 0.05)
    assert learner.card.counts["gear"] == 3 and image_id(samples[1]) not in learner.replay.rois.image
    assert not (tmp_path / "cache").exists()


def test_other_threads_and_the_caller_s_torch_state_have_no_effect(tiny_model, gears, tmp_path):
    def weights(name):
        return (
            rarebox.add(tiny_model, gears, out=tmp_path / name, effort=0.05).model / "weights.safetensors"
        ).read_bytes()

    alone, state = weights("alone"), torch.get_rng_state()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(weights, "ab")) == [alone] * 2
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            assert weights("no-grad") == alone and torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), state)
