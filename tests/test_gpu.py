import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rarebox
from rarebox.config.presets import PRESETS
from rarebox.model import cuda_graphs
from rarebox.model.build import build_backbone
from rarebox.model.cuda_graphs import Graphed, read_count
from rarebox.training.engine import loop
from rarebox.training.engine.checkpoints import MemoryStore
from rarebox.training.engine.run import Cancelled, Run
from rarebox.training.frozen import feature_cache, feature_source
from rarebox.training.frozen.train_proposer import optimisers_for

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(autouse=True)
def own_choice_of_device_with_graphs(monkeypatch):
    monkeypatch.delenv("RAREBOX_DEVICE")
    monkeypatch.setenv("RAREBOX_CUDA_GRAPHS", "1")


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


@pytest.fixture
def replays(monkeypatch):
    """The graphs that were replayed, in order."""
    replay, seen = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (seen.append(id(graph)), replay(graph))[1])
    return seen


class NoisyRegression(torch.nn.Module):
    def __init__(self, generator):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.generator = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 1)), generator

    def forward(self, batch):
        noise = torch.randn(batch[0].shape, device="cuda", generator=self.generator)
        return {"error": (self.layers(batch[0] + noise) - batch[1]).square().mean()}


def regression_weights(store, cancel_at=None):
    steps = itertools.count()
    run = Run(0, torch.device("cuda", 0), store, lambda: next(steps) == cancel_at)
    criterion = NoisyRegression(run.generator).cuda()

    def batches(first):
        for _ in range(first, 60):
            inputs = torch.randn(32, 8, device="cuda", generator=run.generator)
            yield [(inputs, inputs.sum(dim=1, keepdim=True))]

    loop.fit("stage", criterion, batches, optimisers_for(criterion, 0.01), loop.Schedule(60, 0.01, 5, None, 1.0), run)
    return torch.nn.utils.parameters_to_vector(criterion.parameters())


def test_training_by_replayed_graphs_and_resuming_it_give_the_weights_of_plain_steps(monkeypatch, replays):
    replayed, store = regression_weights(MemoryStore()), MemoryStore()
    assert len(replays) == 60 - cuda_graphs.CALLS_BEFORE_CAPTURE
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0.0)
    with pytest.raises(Cancelled):
        regression_weights(store, cancel_at=30)
    torch.testing.assert_close(regression_weights(store), replayed)
    monkeypatch.setattr(cuda_graphs, "MAX_GRAPHS", 0)
    torch.testing.assert_close(regression_weights(MemoryStore()), replayed)


def test_a_call_that_needs_more_rows_than_its_graph_has_gets_them(replays):
    positives = Graphed(lambda values: values.topk(read_count((values > 0).sum(), usual=2)).values.relu().sum())
    for count in [1, 2, 1, 2, 5, 0, 3, 1]:
        assert positives((torch.arange(6, device="cuda") < count) * 2.0 - 1) == count
    assert len(replays) == 5


def test_threads_share_a_bounded_number_of_graphs_while_others_come_and_go(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MAX_GRAPHS", 3)
    square = Graphed(lambda matrix: matrix @ matrix)

    def work(number):
        side = 64 + number % 5
        matrix, own = torch.full((side, side), float(number), device="cuda"), Graphed(lambda one: one @ one)
        return all((function(matrix) == side * number**2).all() for function in [own, square] * 5)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(60)))
    assert len(square.graphs) == 3


@pytest.mark.parametrize(
    "architecture", ["vit_small_patch16_dinov3", "eva02_tiny_patch14_224", "vit_tiny_r_s16_p8_224"]
)
@torch.no_grad()
def test_other_backbones_can_be_replayed(architecture, replays):
    facts = {"name": "test", "architecture": architecture, "mean": [0.5] * 3, "std": [0.25] * 3}
    backbone = build_backbone(PRESETS["fast"].architecture, facts, None).cuda()
    graphed = Graphed(backbone)
    for pixels in torch.randint(256, (5, 1, 4 * backbone.patch, 6 * backbone.patch, 3), device="cuda"):
        torch.testing.assert_close(graphed(pixels), backbone(pixels))
    assert replays


def test_replayed_detections_are_those_of_plain_calls(tiny_model, scenes, replays):
    model, images = rarebox.load(tiny_model), sorted(scenes.test.with_suffix("").iterdir())[:2]
    plain, *_, replayed = ([model.detect(image, min_score=0.01)[0] for image in images] for _ in range(4))
    assert replays
    for one, other in zip(plain, replayed, strict=True):
        assert one.labels == other.labels and one.scores == pytest.approx(other.scores, abs=1e-4)


def test_only_the_features_that_do_not_fit_on_the_gpu_get_files(tmp_path, scenes, tiny, monkeypatch):
    monkeypatch.setenv("RAREBOX_CACHE", str(tmp_path / "cache"))
    rarebox.train(scenes.base, out=tmp_path / "roomy", **tiny)
    assert rarebox.cache().entries == 0
    monkeypatch.setattr(feature_cache, "GPU_MEMORY_FRACTION", 1e-9)
    monkeypatch.setattr(feature_source, "CUDA_LOOK_AHEAD", 2)
    rarebox.train(scenes.base, out=tmp_path / "cramped", **tiny)
    assert rarebox.cache().entries > 0
