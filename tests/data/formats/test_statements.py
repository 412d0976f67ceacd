import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from data.builders import BOX, coco, coco_with_images, kinds, labelme, picture, put, voc

from rarebox import RareboxError
from rarebox.data.dataset import Sample
from rarebox.data.formats.write import write_labels
from rarebox.data.loading.load import load_dataset

FORMATS = ["coco", "yolo", "voc", "labelme", "cvat"]
OWL, FOX = (50.0, 10.0, 70.0, 40.0), (60.0, 50.0, 90.0, 70.0)


def sample(folder, objects, **stated):
    labels, plain = tuple(name for name, _ in objects), np.zeros(len(objects), bool)
    boxes, path = np.array([box for _, box in objects], float).reshape(-1, 4), picture(folder / "photos" / "a.jpg")
    stated = {key: value if isinstance(value, tuple) else frozenset(value) for key, value in stated.items()}
    return Sample(path, "a.jpg", (100, 80), boxes, labels, plain, plain, stated.get("complete", frozenset()), **stated)


def written(folder, format, objects, **stated):
    write_labels([sample(folder, objects, **stated)], ["cat", "fox", "owl"], format, folder / "out")
    return folder / "out"


def state(sample):
    return set(sample.labelled), set(sample.complete), set(sample.not_exhaustive), sample.rejected


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_carries_completeness_and_rejections(tmp_path, format):
    # The cat was adjusted, the owl relabelled as a fox, and the fox was rejected in an earlier round.
    stated = {"proposed": (("cat", (12, 25, 33, 64)), ("owl", OWL)), "rejected": (("fox", FOX),)}
    out = written(
        tmp_path, format, [("cat", BOX), ("fox", OWL)], complete={"cat"}, not_exhaustive={"fox", "owl"}, **stated
    )
    dataset = load_dataset(out)
    assert state(dataset.samples[0]) == ({"cat"}, {"cat"}, {"fox", "owl"}, (("fox", FOX), ("owl", OWL)))
    assert dataset.classes == ("cat", "fox") and not dataset.problems


@pytest.mark.parametrize("format", FORMATS)
def test_deleting_every_box_leaves_only_rejections_in_the_model_s_spelling(tmp_path, format):
    out = written(tmp_path, format, [], not_exhaustive={"owl"}, proposed=(("owl", OWL),))
    (read,) = load_dataset(out, known_classes=["cat", "Owl"]).samples
    assert state(read) == (set(), set(), {"Owl"}, (("Owl", OWL),))


@pytest.mark.parametrize("format", FORMATS)
def test_evaluation_sees_only_the_boxes(tmp_path, format):
    out = written(tmp_path, format, [("cat", BOX)], not_exhaustive={"cat"}, proposed=(("owl", OWL),))
    (read,) = load_dataset(out, purpose="eval").samples
    assert state(read) == ({"cat"}, set(), set(), ()) and read.absent is None


def test_other_libraries_read_the_files(tmp_path):
    sv = pytest.importorskip("supervision")
    stated = {"not_exhaustive": {"owl"}, "proposed": (("owl", OWL),)}
    a, b, c = (written(tmp_path / name, name, [("owl", OWL)], **stated) for name in ("coco", "yolo", "voc"))
    for dataset in (
        sv.DetectionDataset.from_coco(str(a), str(a / "annotations.json")),
        sv.DetectionDataset.from_yolo(str(b / "images"), str(b / "labels"), str(b / "data.yaml")),
        sv.DetectionDataset.from_pascal_voc(str(c / "images"), str(c / "images")),
    ):
        (found,) = dataset.annotations.values()
        assert dataset.classes[found.class_id[0]] == "owl" and np.allclose(found.xyxy, [OWL], atol=1)


def test_ticking_a_flag_in_labelme_makes_a_class_complete(tmp_path):
    file = written(tmp_path, "labelme", [("owl", OWL)], not_exhaustive={"cat", "owl"}) / "images" / "a.json"
    document = json.loads(file.read_text())
    assert document["flags"] == {"complete: cat": False, "complete: owl": False}
    put(file, document | {"flags": {"complete: cat": False, "complete: owl": True, "blurred": True}})
    assert state(load_dataset(file).samples[0]) == ({"owl"}, {"owl"}, {"cat"}, ())


def test_cvat_keeps_many_proposals_within_what_a_task_declares_and_stores(tmp_path):
    proposed = tuple(("owl", (1.1234 + n / 8, 2.1234, 30.1234 + n / 8, 40.1234)) for n in range(300))
    out = written(tmp_path, "cvat", [], proposed=proposed)
    root = ElementTree.parse(out / "annotations.xml")
    values = root.findall("image/tag/attribute")
    in_meta = {name.text for name in root.iterfind("meta//label[name='rarebox-status']//attribute/name")}
    in_editor = {a["name"] for a in json.loads((out / "cvat-labels.json").read_text())[-1]["attributes"]}
    assert {value.get("name") for value in values} == in_meta == in_editor
    assert max(len(value.text or "") for value in values) < 4096
    assert len(load_dataset(out).samples[0].rejected) == 300


def test_a_cvat_task_that_drops_the_attributes_leaves_nothing_complete(tmp_path):
    file = written(tmp_path, "cvat", [("owl", OWL)], complete={"owl"}) / "annotations.xml"
    put(file, re.sub(r"<attribute name.*", "", file.read_text()))
    assert state(load_dataset(file).samples[0]) == (set(), set(), {"owl"}, ())


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_a_cvat_export_that_drops_the_tags_leaves_nothing_complete(tmp_path, format):
    picture(tmp_path / "a.jpg")
    if format == "coco":
        put(tmp_path / "instances.json", coco({"a.jpg": [("owl", OWL), ("rarebox-status", BOX)]}))
    else:
        put(tmp_path / "obj.names", "owl\nrarebox-status\n")
        put(tmp_path / "a.txt", "0 .5 .5 .2 .2\n1 .5 .5 .4 .4")
    dataset = load_dataset(tmp_path)
    assert (dataset.classes, kinds(dataset)) == (("owl",), ["lost-tags"])
    assert state(dataset.samples[0]) == (set(), set(), {"owl"}, ())


def test_merging_keeps_what_other_sources_label_and_drops_rejections_that_they_contradict(tmp_path):
    out = written(tmp_path, "voc", [], not_exhaustive={"cat", "owl"}, proposed=(("cat", BOX), ("owl", OWL)))
    base = coco_with_images(tmp_path / "photos" / "base.json", {"a.jpg": [("cat", BOX)]})
    (merged,) = load_dataset([base, out]).samples
    assert state(merged) == ({"cat"}, set(), {"owl"}, (("owl", OWL),))


def test_rejections_turn_with_the_image(tmp_path):
    picture(tmp_path / "a.jpg", orientation=6)
    put(tmp_path / "a.xml", voc("a.jpg").replace("<size>", '<rarebox class="owl" proposed="10,20,30,60"/><size>'))
    (read,) = load_dataset(tmp_path).samples
    assert read.rejected == (("owl", (20, 10, 60, 30)),) and read.boxes.tolist() == [[20, 10, 60, 30]]


def test_lvis_fields_and_a_source_with_no_boxes_state_completeness(tmp_path):
    document = coco({"a.jpg": [("cat", BOX), ("owl", OWL)], "b.jpg": [("fox", FOX)]})
    document["images"][0] |= {"neg_category_ids": [2], "not_exhaustive_category_ids": [1]}
    sources = [put(tmp_path / "lvis.json", document), put(tmp_path / "empty.json", coco({"c.jpg": []}))]
    a, b, c = load_dataset(sources, open_images=False).samples
    assert state(a) == ({"cat", "fox"}, {"cat", "fox"}, {"owl"}, ())
    assert not b.complete and b.labelled == c.complete == {"cat", "fox", "owl"}


def test_select_withdraws_what_is_no_longer_true(tmp_path):
    whole = sample(tmp_path, [("cat", BOX), ("owl", OWL)], complete={"cat", "owl"}, rejected=(("fox", FOX),))
    selected = replace(whole, proposed=(("cat", BOX), ("owl", OWL))).select([0])
    assert state(selected) == ({"cat"}, {"cat"}, {"owl"}, (("fox", FOX),)) and selected.proposed == (("cat", BOX),)


def test_a_project_is_its_labels_and_its_complete_images_are_complete_for_every_class(tmp_path):
    project, shape = tmp_path / "project", ("cat", "rectangle", [[10, 20], [30, 60]])
    put(project / "project.json", {"rarebox_project": 1})
    coco_with_images(project / "exports" / "old.json", {"a.jpg": [("stale", BOX)]})
    for name, folder, complete in (("a", "day", True), ("a-2", "night", False)):
        picture(tmp_path / folder / "a.jpg")
        put(
            project / "labels" / f"{name}.json",
            labelme(f"../../{folder}/a.jpg", shape) | {"flags": {"complete": complete}},
        )
    dataset = load_dataset(project, known_classes=["owl"])
    assert {s.path.parent.name: state(s) for s in dataset.samples} == {
        "day": ({"cat", "owl"}, {"cat", "owl"}, set(), ()),
        "night": (set(), set(), {"cat", "owl"}, ()),
    }
    assert not dataset.problems


@pytest.mark.parametrize("rows", ["yes", [3], [{"proposed": [[1, 2]]}], [{"proposed": "1,2,3,x"}], [{"class": []}]])
def test_a_faulty_statement_names_its_file(tmp_path, rows):
    with pytest.raises(RareboxError, match=r"a\.json"):
        load_dataset(put(tmp_path / "a.json", labelme("a.jpg") | {"rarebox": rows}), open_images=False)
