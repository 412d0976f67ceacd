"""Every method and ablation on the paper's detector, with a tiny random ResNet."""

import contextlib
import copy
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import rarebox
from rarebox.config.architecture import RCNNArchitecture
from rarebox.config.methods import Stage, stages_of
from rarebox.config.presets import PRESETS
from rarebox.config.settings import settings_from
from rarebox.data.loading.training_data import load_training_data
from rarebox.model import device
from rarebox.training.engine import loop
from rarebox.training.engine.checkpoints import MemoryStore
from rarebox.training.engine.run import Run
from rarebox.training.pipeline import init_model
from rarebox.training.rcnn.criterion import DetectorCriterion
from rarebox.training.rcnn.trainer import PaperTrainer
from rarebox.training.roi.criterion import ClassCounts
from rarebox.training.subsets import subset

PAPER = PRESETS["paper"]
TINY = {"preset": "paper", "image_size": 64, "steps": 1, "batch_size": 2, "regions_per_image": 16, "rate": 0.002}
BODY = {"backbone", "proposer"}
HEAD = {"head.trunk", "head.classifier", "head.box"}
LAST = {"head.classifier", "head.box"}


@pytest.fixture(scope="module")
def small(random_backbone):
    return TINY | {"backbone": random_backbone("test_resnet")}


@pytest.fixture(scope="module")
def dataset(scenes):
    return load_training_data([scenes.base, scenes.shots], None)


@pytest.fixture(autouse=True)
def narrow_trunk(monkeypatch):
    """Most of a tiny detector's weights are in the first layer of its head."""
    monkeypatch.setitem(PRESETS, "paper", replace(PAPER, architecture=RCNNArchitecture(head_dim=16)))


@pytest.fixture
def trainer_with(small, dataset):
    def make(store=None, data=dataset, **values):
        card, detector = init_model(data, settings_from(small | values))
        return PaperTrainer(detector, card, Run(0, torch.device("cpu"), store or MemoryStore()))

    return make


def first_step(trainer, stage, dataset):
    """Return the stage's criterion, with the gradients of its first images, and their losses."""
    data = subset(dataset, stage.data, ["star"], 0)
    criterion = DetectorCriterion(trainer.detector, stage, ClassCounts.of(data, 10), 16, torch.manual_seed(0)).train()
    trainer.detector.zero_grad()
    losses = criterion(next(trainer.batches(stage, data).from_step(0))[0])
    sum(losses.values()).backward()
    return criterion, losses


def parts_with_gradients(detector):
    names = (name.split(".") for name, weight in detector.named_parameters() if weight.grad is not None)
    return {".".join(n[:2]) if n[0] == "head" or n[1] == "tuned_objectness" else n[0] for n in names}


@pytest.mark.parametrize(
    ("values", "learners"),
    [
        ({"method": "digeo"}, [BODY | HEAD, HEAD]),
        ({"method": "tfa"}, [BODY | HEAD, LAST]),
        ({"method": "retentive"}, [BODY | HEAD, LAST | {"proposer.tuned_objectness"}]),
        ({"method": "defrcn", "start": "prior"}, [BODY | HEAD | {"pooler"}] * 2),
        ({"method": "acsl"}, [BODY | HEAD, {"head.classifier"}]),
        ({"method": "mpsr", "tune_on": "novel"}, [BODY | HEAD] * 2),
        ({"method": "joint", "centres": "online", "shared_feature": True}, [BODY | HEAD]),
        ({"method": "prior", "margins": "learned", "loss": "dot-regression", "start": "base"}, [BODY | HEAD] * 2),
        ({"method": "prior", "learned_background": True, "background_centres": 3}, [BODY | HEAD]),
    ],
)
def test_each_stage_teaches_what_its_method_says(trainer_with, dataset, values, learners):
    trainer = trainer_with(**values)
    for stage, wanted in zip(stages_of(trainer.settings), learners, strict=True):
        criterion, losses = first_step(trainer, stage, dataset)
        assert parts_with_gradients(trainer.detector) == wanted
        # DDP stops at a parameter that waits for a gradient in vain.
        assert all(w.grad is not None and w.grad.isfinite().all() for w in criterion.parameters() if w.requires_grad)
        assert stage.object_pyramids == bool(losses.get("close-up class", 0) > 0)
        resnet = trainer.detector.backbone.resnet
        assert not any(weight.requires_grad for weight in [*resnet.stem.parameters(), *resnet.stages[0].parameters()])


def test_defrcn_keeps_the_proposers_gradient_from_the_backbone(trainer_with, dataset):
    trainer = trainer_with(method="defrcn", tuning_gradient_scale=0)
    first_step(trainer, stages_of(trainer.settings)[1], dataset)
    assert trainer.detector.proposer.conv.weight.grad.any()
    assert not any(w.grad.any() for w in trainer.detector.backbone.parameters() if w.requires_grad)


def test_an_empty_image_is_background_and_a_crowd_teaches_the_head_nothing(trainer_with, dataset):
    trainer, sample = trainer_with(), dataset.samples[0]
    no, whole = np.zeros(0, dtype=bool), np.array([[0.0, 0, *sample.size_wh]])
    empty = replace(sample, boxes=whole[:0], labels=(), crowd=no, difficult=no)
    crowd = replace(sample, boxes=whole, labels=("disc",), crowd=np.ones(1, bool), difficult=np.zeros(1, bool))
    stage = Stage("any", object_pyramids=True)
    _, losses = first_step(trainer, stage, replace(dataset, samples=[empty]))
    assert {name for name, loss in losses.items() if loss != 0} == {"class", "objectness"}
    _, losses = first_step(trainer, stage, replace(dataset, samples=[crowd]))
    assert {name for name, loss in losses.items() if loss != 0} <= {"objectness"}


def test_a_step_never_reads_a_value_back(trainer_with, dataset, monkeypatch):
    """Tensors on the meta device have no values, so any wait for one fails."""
    trainer, stage = trainer_with(), Stage("any", margins="learned", distil=True, object_pyramids=True)
    part = next(trainer.batches(stage, dataset).from_step(0))[0]
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    criterion = DetectorCriterion(trainer.detector.to("meta"), stage, ClassCounts.of(dataset, 10), 16).train()
    sum(criterion(part).values()).backward()


def test_the_head_of_lvis_takes_a_step(trainer_with, dataset, monkeypatch):
    monkeypatch.setitem(PRESETS, "paper", PAPER)
    many = replace(dataset, classes=(*dataset.classes, *map(str, range(1230 - len(dataset.classes)))))
    trainer = trainer_with(data=many)
    classifier = trainer.detector.head.classifier
    before = classifier.projector.weight.clone()
    trainer.train(stages_of(trainer.settings)[0], many, ClassCounts.of(many, 10))
    assert classifier.centres.shape == (1231, 1280)
    assert not torch.equal(classifier.projector.weight, before)


def test_resumed_run_matches_uninterrupted_run(trainer_with, dataset, monkeypatch):
    def weights(store):
        trainer = trainer_with(store, steps=3, warmup_steps=0)
        trainer.train(stages_of(trainer.settings)[0], dataset, ClassCounts.of(dataset, 10))
        return trainer.detector.state_dict()

    def write_and_stop(*arguments, write=MemoryStore.save, **options):
        write(*arguments, **options)
        raise KeyboardInterrupt

    unbroken, broken = weights(MemoryStore()), MemoryStore()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", -1)
        patch.setattr(MemoryStore, "save", write_and_stop)
        weights(broken)
    torch.testing.assert_close(weights(broken), unbroken, rtol=0, atol=0)


def test_extraction_finds_every_labelled_box_and_leaves_the_detector_alone(trainer_with, dataset):
    trainer = trainer_with()
    few = replace(dataset, samples=[next(s for s in dataset.samples if "star" not in s.labels and s.labels)])
    before = copy.deepcopy(trainer.detector.state_dict())
    table = trainer.extract_rois(few).table
    exact = table[(table.objectness < 0) & (table.gt_iou > 0.999) & (table.view == 0)]
    assert [dataset.classes[number] for number in exact.labels] == list(few.samples[0].labels)
    assert 0 < table.objectness.max() < 1
    torch.testing.assert_close(trainer.detector.state_dict(), before, rtol=0, atol=0)


@pytest.mark.slow
def test_a_retentive_model_is_saved_loaded_and_detects(small, scenes, tmp_path):
    config = small | {"method": "retentive", "min_score": 0.01}
    model = rarebox.train(scenes.base, scenes.shots, out=tmp_path / "model", config=config)
    log = [json.loads(line) for line in (tmp_path / "model" / "log.jsonl").read_text().splitlines()]
    assert [line["stage"] for line in log] == ["base", "tuning"]
    (found,) = model.detect(np.zeros((37, 90, 3), dtype=np.uint8), min_score=0)
    assert 0 < len(found) <= 1000
    assert (found.boxes >= 0).all() and (found.boxes[:, 2:] <= (90.01, 37.01)).all()


def test_mixed_precision_gives_every_weight_a_gradient_and_nearly_the_same_losses(trainer_with, dataset, monkeypatch):
    trainer, losses = trainer_with(method="defrcn", image_size=48), []
    stage = replace(stages_of(trainer.settings)[0], object_pyramids=True)
    for mixed in (False, True):
        monkeypatch.setattr(device, "has_bf16", lambda _, mixed=mixed: mixed)
        criterion, own = first_step(trainer, stage, dataset)
        losses.append(own)
    assert all(w.grad is not None and w.grad.isfinite().all() for w in criterion.parameters() if w.requires_grad)
    for name in ("objectness", "close-up objectness", "close-up class"):
        torch.testing.assert_close(losses[1][name], losses[0][name], rtol=0.05, atol=0)
