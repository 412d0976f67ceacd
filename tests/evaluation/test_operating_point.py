from dataclasses import replace

import pytest
from evaluation.made_data import StandIn, dataset_of, found

from rarebox.evaluation.evaluator import evaluate_model

A, B, C = ((100 * n, 0, 100 * n + 50, 50) for n in range(3))
CARD = StandIn([], {"Cat": 99, "dog": 5}).card  # both thresholds are 0.3


def scored(truth, detections, card=CARD):
    detections = [replace(one, classes=("Cat", "dog")) for one in detections]
    return evaluate_model(truth, detections, path=None, card=card, novel=["dog"], metric="coco").scores


def test_precision_recall_and_count_error_by_hand():
    truth = dataset_of([("cat", A), ("cat", B), ("dog", C)], [("cat", A), ("cat", B, "crowd")], [])
    detections = [
        found(("Cat", A, 0.9), ("Cat", B, 0.2), ("dog", C, 0.3)),
        found(("Cat", A, 0.8), ("Cat", B, 0.8)),
        found(("Cat", A, 0.7), ("Cat", B, 0.6)),
    ]
    scores = scored(truth, detections)
    cat = {"precision": 50, "recall": 200 / 3, "F1": 400 / 7, "count_error": 1, "best_F1": 80, "best_threshold": 0.8}
    assert {key: scores["classes"]["cat"][key] for key in cat} == pytest.approx(cat)
    assert scores["base"] == scores["classes"]["cat"]
    assert [scores["all"][key] for key in ("precision", "recall", "count_error")] == [60, 75, 0.5]
    curve = dict(zip(scores["f1_by_score"]["score"], scores["f1_by_score"]["base"], strict=True))
    assert [curve[score] for score in (0.2, 0.3, 0.8, 0.95)] == pytest.approx([75, 400 / 7, 80, 0])
    of_file = scored(truth, detections, card=None)["classes"]["cat"]
    assert (of_file["precision"], of_file["recall"], of_file["threshold"]) == (60, 100, None)


def test_counts_are_compared_only_where_the_class_is_fully_marked():
    truth = dataset_of([("cat", A)], [("dog", A)])
    truth.samples[1] = replace(truth.samples[1], labelled=frozenset({"dog"}))
    cat = scored(truth, [found(), found(("Cat", B, 0.9))])["classes"]["cat"]
    assert (cat["count_error"], cat["precision"], cat["recall"]) == (1, None, 0)


@pytest.mark.parametrize(("objects", "is_lowered"), [(100, False), (180, True)])
def test_cocos_limit_lowers_only_ap_and_is_reported(objects, is_lowered):
    boxes = [(60 * n, 0, 60 * n + 50, 50) for n in range(objects)]
    detections = found(*[("Cat", box, 0.9) for box in boxes], *[("Cat", (0, 90, 9, 99), 0.01)] * 50)
    scores = scored(dataset_of([("cat", box) for box in boxes]), [detections]).to_dict()
    assert (scores["all"]["recall"], scores["all"]["count_error"], scores["all"]["AP"] < 60) == (100, 0, is_lowered)
    assert scores.get("uncapped") == ({"cat": {"AP": 100, "AP50": 100, "AP75": 100}} if is_lowered else None)
