import random
import shutil
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
from data.builders import BOX, picture, put
from pycocotools.coco import COCO

from rarebox.data.dataset import Sample
from rarebox.data.formats.raw import Format
from rarebox.data.formats.write import write_labels
from rarebox.data.images import file_digest
from rarebox.data.loading.load import load_dataset
from rarebox.errors import RareboxError

FORMATS = get_args(Format)
CLASSES = ["<b>x</b>", "=1+1", "a/b", "[red]", "no", "007", "猫 é", 'say "&"', "# 1: x", "unused"]
NAMES = [
    *["a.jpg", "a.png", "A.jpg", "a-2.jpg", "a.jpg.png", "test/a.jpg", "train/a.jpg", "../../a.jpg", "/abs/a.jpg"],
    *["..\\a.jpg", ".hidden.jpg", "classes.jpg", "test.jpg", "train.png", "<i>&\n.jpg", "猫" * 90 + ".jpg", "x .JPG"],
]


def sample_of(path, name, size, boxes, labels):
    flags = np.zeros(len(labels), dtype=bool)
    return Sample(path, name, size, np.array(boxes, float).reshape(-1, 4), tuple(labels), flags, flags, frozenset())


def random_samples(folder, rng):
    for number, name in enumerate(rng.sample(NAMES, len(NAMES))):
        size, is_turned = (rng.randint(9, 300), rng.randint(9, 300)), rng.random() < 0.3
        path = picture(folder / f"{number}{name[-4:]}", size[::-1] if is_turned else size, 6 * is_turned)
        spans = [[sorted(rng.uniform(0, side) for _ in "ab") for side in size] for _ in range(rng.randrange(4))]
        boxes = [(x0, y0, x1, y1) for (x0, x1), (y0, y1) in spans] + [(0, 0, *size)] * rng.randrange(2)
        yield sample_of(path, name, size, boxes, rng.choices(CLASSES[:-1], k=len(boxes)))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("format", FORMATS)
def test_labels_read_back_the_same_after_a_move(tmp_path, format, seed):
    samples = list(random_samples(tmp_path / "in", random.Random(seed)))
    by_digest = {file_digest(sample.path): sample for sample in samples}
    draft = put(tmp_path / "out" / ".draft" / "detections.json", []).parent
    picture(draft / "drawn" / "a.jpg")
    write_labels(iter(samples), CLASSES, format, draft)
    shutil.rmtree(tmp_path / "in")
    folder = draft.rename(tmp_path / "out" / "found")
    assert [list(tmp_path.iterdir()), list(folder.parent.iterdir())] == [[folder.parent], [folder]]
    for purpose in ("train", "eval"):
        dataset = load_dataset(folder, purpose=purpose)
        assert {problem.kind for problem in dataset.problems} <= {"exif-assumed"}
        assert sorted(sample.digest for sample in dataset.samples) == sorted(by_digest)
        for sample in dataset.samples:
            original = by_digest[sample.digest]
            assert (sample.labels, sample.size_wh) == (original.labels, original.size_wh)
            np.testing.assert_allclose(sample.boxes, original.boxes, atol=1e-3)


@pytest.fixture
def sample(tmp_path):
    return sample_of(picture(tmp_path / "in" / "a.jpg"), "a.jpg", (100, 80), [BOX, (0, 0, 50, 40)], ["dog", "cat"])


@pytest.mark.parametrize("format", ["coco", "voc", "labelme", "cvat"])
def test_flags_survive(tmp_path, sample, format):
    flagged = replace(sample, crowd=np.array([True, False]), difficult=np.array([False, True]))
    write_labels([flagged], ["cat", "dog"], format, tmp_path / "out")
    assert list(load_dataset(tmp_path / "out").samples[0].objects()) == list(flagged.objects())


def test_other_tools_read_what_is_written(tmp_path, sample):
    for format in ("coco", "yolo"):
        write_labels([sample], ["cat", "dog"], format, tmp_path)
    reference = COCO(tmp_path / "annotations.json")
    assert (reference.anns[1]["bbox"], reference.cats[reference.anns[1]["category_id"]]["name"]) == (
        [10, 20, 20, 40],
        "dog",
    )
    assert (tmp_path / reference.imgs[1]["file_name"]).is_file()
    rows = np.loadtxt(tmp_path / "labels" / "a.txt").tolist()
    assert rows == [[1, 0.2, 0.5, 0.2, 0.5], [0, 0.25, 0.25, 0.5, 0.5]]


def test_name_that_xml_cannot_hold_is_refused(tmp_path, sample):
    with pytest.raises(RareboxError, match="XML cannot hold"):
        write_labels([replace(sample, labels=("a\x1b", "a\x1b"))], ["a\x1b"], "voc", tmp_path / "out")
