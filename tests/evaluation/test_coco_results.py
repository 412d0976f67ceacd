import json
from dataclasses import replace

import pytest
from evaluation.made_data import dataset_of, found

from rarebox.errors import RareboxError
from rarebox.evaluation.coco_results import read_results, write_results

RECORD = {"image_id": 1, "category_id": 7, "bbox": [1, 2, 10, 20], "score": 0.5}


def read(tmp_path, records, names=("0.jpg", "1.jpg")):
    data = dataset_of([], [], category_ids={"cat": 0, "dog": 7})
    data.samples[:] = [replace(sample, name=name) for sample, name in zip(data.samples, names, strict=True)]
    (tmp_path / "d.json").write_text(json.dumps(records))
    return [list(of_image) for of_image in read_results(tmp_path / "d.json", data)]


def test_records_carry_the_sources_ids_and_a_new_class_takes_none_of_them(tmp_path):
    detections = found(("dog", (1, 2, 11, 22), 0.5), ("emu", (0, 0, 1, 1), 0.25), classes=("emu", "dog"))
    with write_results(tmp_path / "d.json") as results:
        results.add(found(), file_name="a.jpg", image_id=0, category_ids={"cat": 1, "dog": 0})
        results.add(detections, file_name="é/b.jpg", image_id="b", category_ids={"cat": 1, "dog": 0})
    dog, emu = json.loads((tmp_path / "d.json").read_text())
    assert dog == RECORD | {"image_id": "b", "category_id": 0, "file_name": "é/b.jpg", "category": "dog"}
    assert emu["category_id"] == 2


def test_frames_are_numbered_where_the_source_has_no_ids(tmp_path):
    with write_results(tmp_path / "d.json") as results:
        for frame in range(2):
            results.add(found(("dog", (0, 0, 1, 1), 1), classes=("cat", "dog")), file_name="v.mp4", frame=frame)
    records = json.loads((tmp_path / "d.json").read_text())
    assert [(r["image_id"], r["frame"], r["category_id"]) for r in records] == [(1, 0, 2), (2, 1, 2)]


def test_an_interrupted_run_leaves_no_file(tmp_path):
    with pytest.raises(KeyboardInterrupt), write_results(tmp_path / "d.json"):
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_ids_serve_without_names_and_names_win_over_ids(tmp_path):
    named = RECORD | {"file_name": "0.jpg", "category": "cat"}
    assert read(tmp_path, [RECORD, named]) == [[((1, 2, 11, 22), 0.5, "cat")], [((1, 2, 11, 22), 0.5, "dog")]]


@pytest.mark.parametrize("name", ["x.jpg", "a/x.jpg", "data\\a\\x.jpg"])
def test_an_image_may_be_named_from_another_folder(tmp_path, name):
    assert list(map(len, read(tmp_path, [RECORD | {"file_name": name}], ["a/x.jpg", "a/y.jpg"]))) == [1, 0]


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        ({"images": []}, "not a detections file"),
        ([RECORD, 3], "record 2: it is not an object"),
        ([RECORD | {"score": None}], "score a number"),
        ([RECORD | {"category_id": None}], "no category_id or category"),
        ([RECORD | {"score": float("nan")}], "finite"),
        ([RECORD | {"bbox": [1, 2, 3]}], "width, height"),
        ([RECORD | {"bbox": [1, 2, -3, 4]}], "negative"),
        ([RECORD | {"image_id": 99}], "an image that is not in the data, such as 99"),
        ([RECORD | {"file_name": "c/x.jpg"}], "an image that is not in the data"),
        ([RECORD | {"category_id": 99}], "a category id that is not in the data"),
        ([RECORD | {"file_name": "x.jpg"}], "any of 2 images"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, records, cause):
    with pytest.raises(RareboxError, match=f"d.json: .*{cause}"):
        read(tmp_path, records, ["a/x.jpg", "b/x.jpg"])


def test_some_strays_are_left_out_with_a_warning(tmp_path, caplog):
    assert list(map(len, read(tmp_path, [RECORD, RECORD | {"image_id": 99}]))) == [0, 1]
    assert "1 of 2 detections" in caplog.text
