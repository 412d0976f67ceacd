import io
import subprocess
import sys

import pytest
from PIL import Image

from rarebox import Detections, RareboxError


@pytest.fixture
def pets():
    boxes = [[0, 0, 10, 10], [20, 20, 40, 40], [5, 5, 30, 30]]
    return Detections(boxes, [0.3, 0.9, 0.6], ("cat", "dog", "cat"), ("cat", "dog", "emu"), Image.new("L", (64, 48)))


@pytest.mark.parametrize(
    ("arguments", "scores"),
    [
        ({}, [0.3, 0.9, 0.6]),
        ({"classes": "cat"}, [0.3, 0.6]),
        ({"classes": ["emu"]}, []),
        ({"min_score": 0.6}, [0.9, 0.6]),
        ({"min_score": {"dog": 0.95}}, [0.3, 0.6]),
        ({"classes": {"cat"}, "min_score": 0.5}, [0.6]),
    ],
)
def test_filter_by_class_and_score(pets, arguments, scores):
    kept = pets.filter(**arguments)
    assert [one.score for one in kept] == scores
    assert (len(kept), kept.classes, kept.image) == (len(scores), pets.classes, pets.image)


def test_a_misspelled_class_is_refused(pets):
    with pytest.raises(RareboxError, match=r"'cta'.*cat, dog, emu"):
        pets.filter("cta")


def test_prints_counts_and_the_best_first(pets):
    assert repr(pets).splitlines()[:2] == ["Detections: 2 cat, 1 dog", "  dog  0.90  [20, 20, 40, 40]"]
    assert repr(Detections([], [], (), image="a/b.jpg").filter(min_score={})) == "Detections in b.jpg: none"


def test_a_notebook_gets_the_drawn_image_where_there_is_one(pets):
    assert Image.open(io.BytesIO(pets._repr_jpeg_())).size == (64, 48)
    assert Detections([], [], ())._repr_jpeg_() is None


def test_converts_to_supervision(pets):
    pytest.importorskip("supervision")
    converted = pets.to_supervision()
    assert converted.class_id.tolist() == [0, 1, 0]
    assert converted["class_name"].tolist() == ["cat", "dog", "cat"]
    assert converted.area.tolist() == [100, 400, 625]
    assert len(pets.filter("emu").to_supervision()) == 0


def test_results_and_metrics_need_no_torch():
    code = "import sys, rarebox.detections, rarebox.evaluation.metrics; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
