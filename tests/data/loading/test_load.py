import logging

import pytest
from data.builders import BOX, ROW, coco, coco_with_images, contents, kinds, picture, put, voc_pair

from rarebox.data.images import file_digest
from rarebox.data.loading.load import load_dataset
from rarebox.data.loading.problems import log_problems
from rarebox.errors import RareboxError

OTHER = (50, 10, 90, 40)
FAULTY = [(90, 70, 120, 95), (30, 60, 10, 20), (5, 5, 5, 9), (200, 5, 220, 9), OTHER, OTHER]


@pytest.fixture
def faulty(tmp_path):
    return coco_with_images(
        tmp_path / "x.json", {"a.jpg": [("cat", box) for box in FAULTY], "b.jpg": [("owl", (1,) * 4)]}
    )


def test_boxes_are_repaired_and_their_images_stay(faulty):
    dataset = load_dataset(faulty)
    assert contents(dataset) == {"a.jpg": [("cat", (90, 70, 100, 80)), ("cat", BOX), ("cat", OTHER)], "b.jpg": []}
    assert kinds(dataset) == ["clipped", "duplicate", "outside", "reordered", "zero-area", "zero-area"]
    assert dataset.classes == ("cat",)


def test_coco_boxes_stay_as_declared_for_evaluation(faulty):
    dataset = load_dataset(faulty, purpose="eval")
    assert (contents(dataset)["a.jpg"], dataset.problems) == ([("cat", box) for box in FAULTY], [])


def test_repairs_are_counted_and_a_rare_loss_is_a_warning(faulty, caplog):
    caplog.set_level(logging.INFO, "rarebox")
    log_problems(load_dataset(faulty))
    assert "boxes with no area dropped: 2" in caplog.text
    warnings = [record.getMessage().partition(".")[0] for record in caplog.records if record.levelname == "WARNING"]
    assert warnings == ["the rare class 'cat' LOST 3 of its 6 boxes", "the rare class 'owl' LOST 1 of its 1 boxes"]


def test_common_class_loses_a_box_quietly(tmp_path, caplog):
    objects = {"a.jpg": [("cat", (0, 0, width, 9)) for width in range(32)]}
    log_problems(load_dataset(coco_with_images(tmp_path / "x.json", objects)))
    assert "LOST" not in caplog.text


def test_same_box_of_another_class_or_image_is_no_duplicate(tmp_path):
    objects = {"a.jpg": [("cat", BOX), ("dog", BOX)], "b.jpg": [("cat", BOX)]}
    assert contents(load_dataset(coco_with_images(tmp_path / "x.json", objects))) == objects


def test_annotations_in_any_order_keep_their_images_and_areas(tmp_path):
    document = coco({"a.jpg": [("cat", BOX), ("dog", OTHER)], "b.jpg": [("dog", BOX)]})
    first, second, third = document["annotations"]
    document["annotations"] = [first | {"area": 7}, third | {"area": 9}, second]
    dataset = load_dataset(put(tmp_path / "x.json", document), open_images=False)
    assert [(s.labels, s.areas.tolist()) for s in dataset.samples] == [(("cat", "dog"), [7, 1200]), (("dog",), [9])]


def test_classes_match_by_name_and_each_source_labels_its_own(tmp_path):
    one = coco_with_images(tmp_path / "one.json", {"a.jpg": [("Car", BOX), ("bus", OTHER)]})
    two = coco_with_images(tmp_path / "two.json", {"b.jpg": [("van", BOX), ("car ", OTHER)], "c.jpg": []})
    dataset = load_dataset([one, two])
    assert dataset.box_counts() == {"bus": 1, "Car": 2, "van": 1}
    assert [sample.labelled for sample in dataset.samples] == [{"Car", "bus"}, {"van", "Car"}, {"van", "Car"}]
    assert [problem.message for problem in dataset.problems] == ["'car ' and 'Car' are read as one class, 'Car'."]
    assert [sample.id for sample in dataset.samples] == [None] * 3


def test_model_spelling_wins(tmp_path):
    dataset = load_dataset(
        coco_with_images(tmp_path / "x.json", {"a.jpg": [("\ufeffcar ", BOX)]}), known_classes=["Car", "x"]
    )
    assert (dataset.classes, dataset.category_ids, dataset.samples[0].labelled) == (("Car",), {"Car": 0}, {"Car"})


def test_case_tells_classes_apart_only_where_that_is_meant(tmp_path):
    objects = [("Pawn", BOX), ("pawn", OTHER), ("K", BOX), ("k", OTHER)]
    assert load_dataset(voc_pair(tmp_path / "a.jpg", objects)).classes == ("K", "k", "Pawn")
    numbered = load_dataset(coco_with_images(tmp_path / "x.json", {"a.jpg": objects}))
    assert (numbered.classes, kinds(numbered)) == (("K", "k", "Pawn", "pawn"), ["similar-classes"])


def test_source_with_no_boxes_is_background_for_every_class(tmp_path):
    put(picture(tmp_path / "empty" / "b.jpg").with_suffix(".txt"), "")
    dataset = load_dataset([voc_pair(tmp_path / "a.jpg"), tmp_path / "empty"], known_classes=["dog"])
    assert [sample.labelled for sample in dataset.samples] == [{"cat"}, {"cat", "dog"}]
    assert load_dataset(tmp_path / "empty").classes == ()


def test_formats_in_one_folder_are_one_source(tmp_path):
    voc_pair(tmp_path / "cats" / "a.jpg")
    put(picture(tmp_path / "cats" / "b.jpg").with_suffix(".txt"), "")
    dataset = load_dataset([tmp_path / "cats", voc_pair(tmp_path / "c.jpg", [("dog", BOX)])])
    assert [sample.labelled for sample in dataset.samples] == [{"cat"}, {"cat"}, {"dog"}]


def test_same_bytes_in_two_sources_are_one_image(tmp_path):
    one = coco_with_images(tmp_path / "one" / "x.json", {"a.jpg": [("cat", BOX), ("hen", BOX)]})
    two = voc_pair(tmp_path / "two" / "copy.jpg", [("dog", OTHER), ("cat", (11, 21, 30, 60))])
    put(two.with_suffix(".jpg"), (one.parent / "a.jpg").read_bytes())
    dataset = load_dataset([one, two])
    assert contents(dataset) == {"a.jpg": [("cat", BOX), ("hen", BOX), ("dog", OTHER)]}
    (sample,) = dataset.samples
    assert (sample.labelled, sample.digest) == ({"cat", "dog", "hen"}, file_digest(sample.path))
    assert (sample.areas.tolist(), kinds(dataset)) == ([800, 800, 1200], ["merged-image"])


def test_copies_within_one_source_stay_apart_and_are_reported(tmp_path):
    put(tmp_path / "b.jpg", picture(tmp_path / "a.jpg").read_bytes())
    dataset = load_dataset(coco_with_images(tmp_path / "x.json", {"a.jpg": [("cat", BOX)], "b.jpg": []}))
    assert (len(dataset.samples), kinds(dataset)) == (2, ["copied-image"])


def test_two_formats_of_one_folder_must_agree(tmp_path):
    voc_pair(tmp_path / "a.jpg")
    put(tmp_path / "classes.txt", "cat")
    put(tmp_path / "a.txt", ROW)
    assert contents(load_dataset(tmp_path)) == {"a.jpg": [("cat", BOX)]}
    put(tmp_path / "a.txt", f"{ROW}\n0 0.7 0.7 0.1 0.1")
    with pytest.raises(RareboxError, match=r"a\.jpg: has different boxes in the voc labels .* and the yolo labels"):
        load_dataset(tmp_path)


def test_unknown_file_among_labels_is_reported(tmp_path):
    voc_pair(tmp_path / "a.jpg")
    put(tmp_path / "other.json", {"boxes": []})
    assert kinds(load_dataset(tmp_path)) == ["unknown-file"]
