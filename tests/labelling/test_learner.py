"""The real learner, on small drawn scenes."""

import random
import sys
import time
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from PIL import Image

import rarebox
from rarebox.config.settings import settings_from
from rarebox.data.loading.load import load_dataset
from rarebox.data.synthetic import draw_scene
from rarebox.detections import Detections
from rarebox.evaluation.matching import box_iou
from rarebox.evaluation.metrics import evaluate
from rarebox.labelling.annotation import Annotation, Box, rounded
from rarebox.labelling.learner import InteractiveLearner
from rarebox.labelling.model_protocol import Fit
from rarebox.labelling.trained_model import TrainedModel
from rarebox.labelling.training_job import TrainingJob


@pytest.fixture(scope="module")
def drawn(scenes):
    return load_dataset(scenes.base), load_dataset(scenes.test)


def ap50(test, found, name):
    return evaluate(test, found, novel=[name]).to_dict()["novel"]["AP50"]


def test_proposals_start_with_the_first_box_and_become_good(drawn, pretrained, tmp_path):
    base, first = drawn[0], drawn[0].samples[0]
    test = replace(base, samples=base.samples[16:])
    learner = partial(
        InteractiveLearner, [first.path], settings=settings_from({"image_size": pretrained["image_size"]})
    )
    project = rarebox.Project(first.path.parent, tmp_path / "project", learner=learner)
    project.set_boxes(first.path, first.boxes[:1], first.labels[:1], complete=False)
    project.learn()
    model = project.assistant.model
    assert ap50(test, [model.detect(sample.path) for sample in test.samples], first.labels[0]) > 20

    for sample in base.samples[:7]:
        project.set_boxes(sample.path, sample.boxes, sample.labels)
    project.learn()
    project.learn()
    found = [model.detect(sample.path).filter(min_score=0.5) for sample in test.samples]
    assert min(ap50(test, found, name) for name in base.classes) > 60
    unseen = base.samples[-1]
    gains = []
    for sample in test.samples:
        rough = sample.boxes[0] + np.array([-5, -6, 7, 3])
        overlaps = box_iou(np.array([rough, model.snap(sample.path, rounded(rough))]), sample.boxes[:1])
        gains.append(overlaps[1, 0] - overlaps[0, 0])
    assert np.mean(gains) > 0.05

    project.editor.rename_class("disc", "coin")
    project.assistant.teach()
    assert model.fit(lambda: True) == Fit.BEHIND
    assert "disc" not in model.detect(unseen.path).labels


def test_small_objects_in_large_images_are_learned_and_found_in_tiles(pretrained, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    rng, shapes, truth = random.Random(0), ["disc", "star"] * 2, {}
    for number in range(5):
        photo, (scene, boxes) = Image.new("RGB", (400, 200), "white"), draw_scene(shapes, 112, rng)
        photo.paste(scene, corner := (rng.randrange(288), rng.randrange(88)))
        photo.save(path := photos / f"{number}.png")
        truth[path] = boxes + np.tile(corner, 2)
    learner = partial(InteractiveLearner, [*truth], settings=settings_from({"image_size": pretrained["image_size"]}))
    project, (unseen, boxes) = rarebox.Project(photos, tmp_path / "project", learner=learner), truth.popitem()
    for path, own in truth.items():
        project.set_boxes(path, own, shapes)
    project.learn()
    found = project.propose(unseen, min_score=0.2)[np.arange(4)]
    same_class = np.array(found.labels)[:, None] == shapes
    assert (same_class & (box_iou(found.boxes, boxes) >= 0.5)).any(axis=0).sum() >= 3


def test_the_online_detector_takes_over_a_model_s_class_only_where_it_does_better(good_model, drawn):
    model, samples = TrainedModel(good_model), drawn[0].samples[:8]
    online = Detections([[0, 0, 9, 9], [20, 0, 29, 9]], [0.9, 0.9], ["disc", "triangle"])
    assert not {*online.boxes[:, 2]} & {*model.merged_with(samples[0].path, online, Counter(disc=8)).boxes[:, 2]}
    for sample in samples:  # the person means something else by "disc"
        triangles = [Box(label, rounded(box)) for label, box, *_ in sample.objects() if label == "triangle"]
        model.record(sample.path, online, Annotation(sample.size_wh, (Box("disc", (0, 0, 9, 9)), *triangles)))
    merged = model.merged_with(samples[0].path, online, Counter(disc=8))
    assert merged.filter(["disc"]).boxes.tolist() == [[0, 0, 9, 9]] and [20, 0, 29, 9] not in merged.boxes.tolist()


def test_a_model_keeps_its_classes_while_it_learns_a_new_one(good_model, drawn):
    test = drawn[1]
    learner = InteractiveLearner([test.samples[0].path], good_model)
    before = [learner.detect(sample.path) for sample in test.samples]
    with_star = next(sample for sample in test.samples if "star" in sample.labels)
    star = Box("sun", rounded(with_star.boxes[with_star.labels.index("star")]))
    learner.set_labels(with_star.path, Annotation(with_star.size_wh, (star,)))
    while learner.fit(lambda: False) == Fit.BEHIND:
        pass
    after = [learner.detect(sample.path) for sample in test.samples]
    assert any("sun" in found.filter(min_score=0.5).labels for found in after)
    for name in ("disc", "triangle"):
        assert ap50(test, after, name) > ap50(test, before, name) - 5 > 60


def test_the_train_button_s_process_adds_to_a_model_and_counts(tiny_model, drawn, tmp_path):
    sample = drawn[0].samples[0]
    project = rarebox.Project(sample.path, tmp_path / "project", tiny_model)
    project.set_boxes(sample.path, sample.boxes[:1], ["new"], complete=False)
    command = [sys.executable, "-m", "rarebox.commands.label_training", str(sample.path), str(tiny_model)]
    job = TrainingJob(command, project.store.folder)
    job.start()
    job.wait()
    assert job.status.state == "finished", job.status
    counts = (job.counts_folder(project.store.folder / "models" / "model-1") / "counts.csv").read_text("utf-8-sig")
    assert counts.splitlines()[0].split(",") == ["file_name", *rarebox.load(job.status.model).classes]
    assert "new" in counts


def test_the_train_button_s_process_is_cancelled_and_leaves_nothing(pretrained, drawn, tmp_path):
    sample = drawn[0].samples[0]
    project = rarebox.Project(sample.path, tmp_path / "project")
    project.set_boxes(sample.path, sample.boxes, sample.labels)
    command = [sys.executable, "-m", "rarebox.commands.label_training", str(sample.path), ""]
    job = TrainingJob(command, project.store.folder)
    job.start()
    while job.status.state == "running" and not any(project.store.folder.glob("models/*")):
        time.sleep(0.05)
    job.cancel()
    assert job.status.state == "cancelled" and not any(project.store.folder.glob("models/*"))
