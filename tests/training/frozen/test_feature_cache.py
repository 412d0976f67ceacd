from dataclasses import replace

import pytest
import torch
from PIL import Image

import rarebox
from rarebox.data.loading.load import load_dataset
from rarebox.model.serialization import load_detector
from rarebox.training.augment.views import Crop, View
from rarebox.training.frozen import spill_buffer
from rarebox.training.frozen.feature_cache import DiskFeatureCache
from rarebox.training.frozen.feature_source import BackboneFeatures, MemoryFeatureCache

CPU = torch.device("cpu")


@pytest.fixture
def features(tmp_path, tiny_model, monkeypatch):
    """Reads samples through a new cache object, and returns their features and how many were computed."""
    monkeypatch.setenv("RAREBOX_CACHE", str(tmp_path / "cache"))
    backbone, passes = load_detector(tiny_model)[1].backbone, []
    backbone.register_forward_hook(lambda *_: passes.append(1))

    def read(samples, side=64, source=None):
        passes.clear()
        views = [View.of(Crop(sample, (0, 0, *sample.size_wh), (side, side))) for sample in samples]
        return torch.stack(list((source or DiskFeatureCache(backbone, CPU)).read(views))), len(passes)

    read.backbone = backbone
    return read


@pytest.fixture
def samples(scenes):
    return load_dataset(scenes.shots).samples


def test_features_that_fit_in_a_devices_memory_stay_there_and_only_the_rest_get_files(features, samples):
    expected, _ = features(samples, source=BackboneFeatures(features.backbone))
    cache = DiskFeatureCache(features.backbone, CPU)
    cache.free_gpu_bytes = 2 * expected[0].nbytes
    assert features(samples[:2], source=cache)[1] == 2 and rarebox.cache().entries == 0
    found, passes = features(samples, source=cache)
    assert (passes, rarebox.cache().entries) == (3, 3) and torch.equal(found, expected)


def test_features_are_computed_once_for_each_content_size_and_backbone(features, samples, tmp_path):
    first, passes = features(samples)
    again, more = features(samples)
    assert (passes, more) == (5, 0) and torch.equal(first, again)
    assert features(samples, side=96)[1] == 5
    image = Image.open(samples[0].path)
    image.save(tmp_path / "copy.png")
    assert features([replace(samples[0], path=tmp_path / "copy.png")])[1] == 0
    image.paste("black", (0, 0, 9, 9))
    image.save(tmp_path / "copy.png")
    assert features([replace(samples[0], path=tmp_path / "copy.png", digest="edited")])[1] == 1
    features.backbone.network.norm.bias.data += 1
    assert features(samples)[1] == 5


def test_damaged_entries_are_computed_again(features, samples, tmp_path):
    first, _ = features(samples)
    cut, flipped, *_ = (tmp_path / "cache").iterdir()
    cut.write_bytes(cut.read_bytes()[:100])
    flipped.write_bytes(flipped.read_bytes()[:-9] + b"corrupted")
    again, passes = features(samples)
    assert passes == 2 and torch.equal(first, again)
    assert features(samples)[1] == 0


def test_the_cache_keeps_to_its_limit_and_clearing_spares_other_files(features, samples, tmp_path, monkeypatch):
    monkeypatch.setenv("RAREBOX_CACHE_GB", "0.00003")
    assert len(features(samples)[0]) == 5
    usage = rarebox.cache()
    assert 0 < usage.entries < 5 and usage.bytes <= 30_000
    (tmp_path / "cache/notes.txt").write_text("mine")
    assert rarebox.cache(clear=True).entries == 0
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["notes.txt"]


def test_data_that_fits_neither_cache_nor_memory_trains_the_same(tmp_path, scenes, tiny, tiny_model, monkeypatch):
    monkeypatch.setenv("RAREBOX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("RAREBOX_CACHE_GB", "0")
    monkeypatch.setattr(spill_buffer, "MEMORY_BYTES", 100_000)
    rarebox.train(scenes.base, scenes.shots, out=tmp_path / "m", **tiny)
    assert (tmp_path / "m/weights.safetensors").read_bytes() == (tiny_model / "weights.safetensors").read_bytes()


def test_the_memory_cache_gives_the_same_features_within_its_limit_and_writes_nothing(features, samples, tmp_path):
    source = MemoryFeatureCache(BackboneFeatures(features.backbone), 1e9)
    first, passes = features(samples, source=source)
    assert (passes, features(samples, source=source)[1]) == (5, 0) and not (tmp_path / "cache").exists()
    assert torch.equal(first, features(samples)[0])
    small = MemoryFeatureCache(BackboneFeatures(features.backbone), first[:2].nbytes)
    assert [features(some, source=small)[1] for some in (samples, samples[3:], samples[:1])] == [5, 0, 1]
