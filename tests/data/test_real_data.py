import json

import numpy as np
import pytest
from pycocotools.coco import COCO

from rarebox.data.loading.load import load_dataset
from rarebox.errors import RareboxError


def assert_same_boxes(dataset, reference, tolerance):
    expected = {sample.path.name: sample for sample in reference.samples}
    for sample in dataset.samples:
        other = expected.pop(sample.path.name)
        assert sorted(sample.labels) == sorted(other.labels)
        for name, box, _, _ in sample.objects():
            assert abs(other.boxes[np.array(other.labels) == name] - box).max(axis=1).min() <= tolerance
    return expected


@pytest.mark.parametrize("format", ["voc", "darknet", "cvat", "labelme", ""])
def test_five_formats_give_the_same_273_boxes(real_data, format):
    dataset = load_dataset(real_data / "voc100" / format, open_images=False)
    reference = load_dataset(real_data / "voc100" / "coco", open_images=False)
    assert sum(len(sample.labels) for sample in dataset.samples) == 273
    assert not assert_same_boxes(dataset, reference, 0.01) and not dataset.problems


@pytest.mark.parametrize(("task", "images"), [("vehicles", 439), ("aquarium", 448), ("chess", 202), ("cards", 296)])
def test_original_folders_agree_with_their_coco_copies(real_data, task, images):
    original = real_data / task / "original"
    assert len(load_dataset(original, open_images=False).samples) == images
    test, copy = load_dataset(original, purpose="eval"), load_dataset(real_data / task / "test.json", open_images=False)
    left = assert_same_boxes(test, copy, 1.001)  # the copies count VOC's pixels from 1
    assert all("/valid/" in sample.name for sample in left.values())


@pytest.mark.parametrize("file", ["coco-metric/truth.json", "lvis100/lvis_val_100.json"])
def test_evaluation_sees_what_pycocotools_sees(real_data, file):
    dataset, reference = load_dataset(real_data / file, purpose="eval", open_images=False), COCO(real_data / file)
    assert [sample.id for sample in dataset.samples] == list(reference.imgs)
    assert dataset.category_ids == {category["name"]: key for key, category in reference.cats.items()}
    for sample in dataset.samples:
        annotations = reference.imgToAnns[sample.id]
        assert [dataset.category_ids[name] for name in sample.labels] == [a["category_id"] for a in annotations]
        assert sample.areas.tolist() == [a["area"] for a in annotations]
        assert sample.crowd.tolist() == [a.get("iscrowd", 0) for a in annotations]
        assert sample.boxes.tolist() == [[x, y, x + w, y + h] for x, y, w, h in (a["bbox"] for a in annotations)]


def test_gzipped_voc_boxes_load_without_images(real_data):
    dataset = load_dataset(real_data / "voc-boxes" / "val2007.json.gz", purpose="eval", open_images=False)
    assert (len(dataset.samples), sum(dataset.box_counts().values()), len(dataset.classes)) == (2510, 7818, 20)


def test_each_tool_s_dialect_is_read_rightly_or_refused_with_its_cause(real_data):
    def outcome(source, expected):
        try:
            dataset = load_dataset(source)
        except RareboxError as error:
            named = expected.get("refusal_names", "\0") in str(error) and "empty .txt" not in str(error)
            return "right" if named else str(error)
        taught = sorted(
            (sample.name, name, [round(value, 1) for value in (x0, y0, x1 - x0, y1 - y0)])
            for sample in dataset.samples
            for name, (x0, y0, x1, y1), crowd, difficult in sample.objects()
            if not crowd and not difficult
        )
        boxes = sorted((box["file_name"], box["category"], box["bbox"]) for box in expected.get("boxes", []))
        return "right" if boxes and taught == boxes else taught

    cases = {file.parent: json.loads(file.read_text()) for file in real_data.glob("dialects/*/expected.json")}
    outcomes = {folder.name: outcome(folder / expected["source"], expected) for folder, expected in cases.items()}
    assert cases and outcomes == dict.fromkeys(outcomes, "right")
