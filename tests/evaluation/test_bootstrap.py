import numpy as np
import pytest
from evaluation.made_data import dataset_of, found

from rarebox.evaluation import bootstrap
from rarebox.evaluation.bootstrap import Intervals, weighted_ap
from rarebox.evaluation.metrics import evaluate
from rarebox.evaluation.per_class import pair_by_class

BOX = (0, 0, 50, 50)


def interval(truth, detections, estimate):
    by_class = pair_by_class(dataset_of(*truth), detections, "coco")
    return Intervals(by_class, len(truth), "coco").around(estimate, ["cat"], "AP50")


@pytest.mark.parametrize(
    ("hits", "boxes", "jeffreys"), [(3, 3, (46.4, 100)), (0, 3, (0, 53.6)), (50, 100, (40.3, 59.7))]
)
def test_without_false_alarms_it_is_the_jeffreys_interval(hits, boxes, jeffreys):
    detections = [found(("cat", BOX, 1))] * hits + [found()] * (boxes - hits)
    assert interval([[("cat", BOX)]] * boxes, detections, 100 * hits / boxes) == pytest.approx(jeffreys, abs=6)


def test_many_boxes_in_two_images_are_little_evidence():
    flock = [("cat", (60 * n, 0, 60 * n + 50, 50)) for n in range(50)]
    low, high = interval([flock, flock], [found(*[(*row, 1) for row in flock]), found()], 50)
    assert low < 10 and high > 90


@pytest.mark.parametrize("metric", ["coco", "voc07"])
def test_whole_weights_give_the_metric_of_repeated_images(metric):
    rng = np.random.default_rng(1)
    corners = rng.uniform(0, 100, (5, 8, 2))
    boxes = np.concatenate([corners, corners + 50], axis=2)
    truth = [[("cat", box, *["crowd"] * (row == 0)) for row, box in enumerate(own)] for own in boxes]
    detections = [found(*[("cat", b + rng.normal(0, 5, 4), rng.random()) for b in [*own, *own[:4]]]) for own in boxes]
    repeated = [0, 0, 0, 1, 3, 3, 4]
    scores = evaluate(
        dataset_of(*[truth[n] for n in repeated]), [detections[n] for n in repeated], novel=(), metric=metric
    )

    cat = pair_by_class(dataset_of(*truth), detections, metric)["cat"]
    weighted = weighted_ap(cat, metric, np.array([[3.0, 1, 0, 2, 1]]), np.arange(5), np.zeros((2, 1)))

    assert weighted[:, 0] == pytest.approx(100 * scores.precision["cat"].mean(axis=1))


def test_groups_of_images_and_long_steps_give_the_interval_of_the_plain_bootstrap(monkeypatch):
    rng, truth = np.random.default_rng(0), [[("cat", BOX)]] * 800
    detections = [found(("cat", BOX if rng.random() < score else (90, 90, 99, 99), score)) for score in rng.random(800)]
    estimate = evaluate(dataset_of(*truth), detections, novel=())["all"]["AP50"]
    quick = interval(truth, detections, estimate)
    monkeypatch.setattr(bootstrap, "MAX_GROUPS", 800)
    monkeypatch.setattr(bootstrap, "MAX_STEPS", 800)
    assert quick == pytest.approx(interval(truth, detections, estimate), abs=1) and quick[1] - quick[0] > 5
