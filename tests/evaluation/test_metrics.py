import contextlib
import io
import json
from dataclasses import replace

import numpy as np
import pytest
from evaluation.made_data import dataset_of, found
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from rarebox.data.loading.load import load_dataset
from rarebox.errors import RareboxError
from rarebox.evaluation import matching
from rarebox.evaluation.coco_results import read_results
from rarebox.evaluation.metrics import IOU_THRESHOLDS, evaluate
from rarebox.evaluation.per_class import pair_by_class

A, B, C, NOWHERE = (0, 0, 100, 100), (200, 0, 300, 100), (0, 200, 100, 300), (400, 400, 450, 450)
NOT_MEASURED = {"AP": None, "AP50": None, "AP75": None}


def score_files(truth, detections, metric="coco"):
    dataset = load_dataset([truth], purpose="eval", open_images=False)
    return evaluate(dataset, read_results(detections, dataset), novel=(), metric=metric)


def six_figures(scores):
    return [*scores["all"].values(), *scores["sizes"].values()]


def noisy_copies(truth, seed, copies):
    """Shifted copies of the true boxes with tied scores, a third of them under another class of the file."""
    rng = np.random.RandomState(seed)
    classes = sorted({a["category_id"] for a in truth["annotations"]})
    absent = {image["id"]: image.get("neg_category_ids") or classes for image in truth["images"]}
    records = []
    for true in truth["annotations"] * copies:
        x, y, w, h = true["bbox"]
        dx, dy, dw, dh = rng.uniform(-0.15, 0.15, 4)
        others = classes if rng.rand() < 0.5 else absent[true["image_id"]]
        records.append(
            {
                "image_id": true["image_id"],
                "category_id": true["category_id"] if rng.rand() < 0.67 else int(rng.choice(others)),
                "bbox": [x + dx * w, y + dy * h, w * (1 + dw), h * (1 + dh)],
                "score": round(rng.rand(), 2),
            }
        )
    return records


def test_coco_equals_pycocotools_with_crowds_ties_and_more_than_100_boxes(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    images = [{"id": int(n), "file_name": f"{n}.jpg", "width": 900, "height": 900} for n in rng.permutation(6)]
    annotations = [
        {
            "id": number + 1,
            "image_id": 0 if number < 60 else int(rng.integers(5)),
            "category_id": 1 if number < 60 else int(rng.choice([1, 4, 9])),
            "bbox": [*rng.uniform(0, 600, 2).tolist(), side, side * 1.2],
            "area": side * side * 0.8,
            "iscrowd": int(number % 11 == 0),
        }
        for number, side in enumerate(rng.uniform(10, 200, 150).tolist())
    ]
    categories = [{"id": number, "name": f"c{number}"} for number in (1, 4, 9, 12)]
    truth = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    (tmp_path / "found.json").write_text(json.dumps(noisy_copies(truth, 0, copies=3)))
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(tmp_path / "truth.json")
        reference = COCOeval(coco, coco.loadRes(str(tmp_path / "found.json")), "bbox")
        reference.evaluate(), reference.accumulate(), reference.summarize()

    scores = score_files(tmp_path / "truth.json", tmp_path / "found.json")

    assert six_figures(scores) == pytest.approx(100 * reference.stats[:6], abs=1e-5)
    # The matcher behind precision, recall and the intervals is another, and must agree too.
    monkeypatch.setattr(matching, "PAIRS_AT_ONCE", 100)
    dataset = load_dataset([tmp_path / "truth.json"], purpose="eval", open_images=False)
    for name, boxes in pair_by_class(dataset, read_results(tmp_path / "found.json", dataset), "coco").items():
        own = matching.precision_at_recalls(matching.rank(boxes, "coco", IOU_THRESHOLDS), "coco")
        assert own == pytest.approx(scores.precision[name])


def test_coco_gives_the_fixtures_known_figures(real_data):
    scores = score_files(real_data / "coco-metric/truth.json", real_data / "coco-metric/detections.json")
    assert scores["all"] == pytest.approx({"AP": 50.36, "AP50": 69.70, "AP75": 57.17}, abs=0.005)


def test_lvis_equals_the_lvis_package(real_data, tmp_path):
    truth = real_data / "lvis100/lvis_val_100.json"
    (tmp_path / "found.json").write_text(json.dumps(noisy_copies(json.loads(truth.read_text()), 0, copies=4)))

    scores = score_files(truth, tmp_path / "found.json", "lvis")

    # What LVISEval of lvis 0.5.3 gives for these files: AP, AP50, AP75, APs, APm, APl, then APr, APc, APf.
    assert six_figures(scores) == pytest.approx([44.49753, 85.49422, 41.08749, 48.0955, 48.87177, 50.967], abs=1e-4)
    assert list(scores["frequencies"].values()) == pytest.approx([50.0, 47.22003, 43.94924], abs=1e-4)


@pytest.mark.parametrize(
    ("fields", "ap"),
    [({"absent": frozenset(), "labelled": frozenset({"dog"})}, 100), ({"absent": frozenset({"cat"})}, 50)],
    ids=["not checked", "checked and absent"],
)
def test_lvis_counts_a_false_alarm_only_where_its_class_was_looked_for(fields, ap):
    data = dataset_of([("cat", A)], [("dog", A)])
    data.samples[1] = replace(data.samples[1], **fields)
    scores = evaluate(data, [found(("cat", A, 0.5)), found(("cat", B, 0.9))], novel=(), metric="lvis")
    assert scores["classes"]["cat"]["AP"] == pytest.approx(ap)


@pytest.mark.parametrize(("metric", "ap"), [("lvis", 100), ("coco", 50)])
def test_only_lvis_excuses_extra_boxes_of_a_class_that_is_not_fully_marked(metric, ap):
    data = dataset_of([("cat", A)])
    data.samples[0] = replace(data.samples[0], absent=frozenset(), not_exhaustive=frozenset({"cat"}))
    scores = evaluate(data, [found(("cat", B, 0.9), ("cat", A, 0.5))], novel=(), metric=metric)
    assert scores["all"]["AP"] == pytest.approx(ap)


def test_lvis_is_refused_on_other_data():
    with pytest.raises(RareboxError, match="neg_category_ids"):
        evaluate(dataset_of([("cat", A)]), [found()], novel=(), metric="lvis")


@pytest.mark.parametrize(
    ("truth", "boxes", "ap50"),
    [
        # Precision is 1 up to recall 0.5, which is six of the eleven levels, and 2/3 up to recall 1.
        ([("cat", A), ("cat", B)], [A, NOWHERE, B], 100 * (6 + 5 * 2 / 3) / 11),
        ([("cat", A), ("cat", B)], [A, A, B], 100 * (6 + 5 * 2 / 3) / 11),
        ([("cat", A), ("cat", B, "difficult"), ("cat", C, "difficult")], [B, B, A], 100),
        ([("cat", A)], [(0, 0, 100, 50)], 0),
        ([("cat", A)], [(0, 0, 100, 51)], 100),
        ([("cat", A), ("cat", (10, 0, 110, 100))], [A, (1, 0, 101, 100)], 100 * 6 / 11),
        (
            [("cat", (20 * n, 0, 20 * n + 9, 9)) for n in range(10)],
            [(20 * n, 0, 20 * n + 9, 9) for n in range(3)],
            300 / 11,  # as in FsDet, whose fourth level is 0.30000000000000004
        ),
        ([("cat", A)], [], 0),
    ],
    ids=["miss", "repeat", "difficult", "exactly half", "over half", "no second choice", "recall 0.3", "nothing"],
)
def test_voc07_by_hand(truth, boxes, ap50):
    detections = found(*[("cat", box, 1 - rank / 10) for rank, box in enumerate(boxes)])
    assert evaluate(dataset_of(truth), [detections], novel=(), metric="voc07")["all"]["AP50"] == pytest.approx(ap50)


def test_coco_takes_a_difficult_box_as_any_other():
    scores = evaluate(dataset_of([("cat", A), ("cat", B, "difficult")]), [found(("cat", A, 1))], novel=())
    assert scores["all"]["AP"] == pytest.approx(100 * 51 / 101)


@pytest.mark.parametrize("metric", ["coco", "voc07"])
def test_a_class_without_a_box_is_not_measured(metric):
    detections = found(("cat", A, 0.9), ("dog", B, 0.9), ("emu", C, 0.9))
    scores = evaluate(dataset_of([("cat", A)]), [detections], novel={"dog"}, metric=metric).to_dict()
    assert scores["all"] == scores["base"] == {"AP": 100, "AP50": 100, "AP75": 100}
    assert scores["novel"] == scores["classes"]["dog"] == scores["classes"]["emu"] == NOT_MEASURED


def test_no_detections_score_zero_and_unknown_groups_are_not_measured():
    scores = evaluate(dataset_of([("cat", A)], []), [found(), found()], novel=None)
    assert scores["all"]["AP"] == 0
    assert scores["base"] == scores["novel"] == NOT_MEASURED


def test_a_class_is_not_judged_in_an_image_whose_source_does_not_label_it():
    data = dataset_of([("cat", A)], [("dog", A)])
    data.samples[1] = replace(data.samples[1], labelled=frozenset({"dog"}))
    assert evaluate(data, [found(("cat", A, 0.5)), found(("cat", B, 0.9))], novel=())["classes"]["cat"]["AP"] == 100
