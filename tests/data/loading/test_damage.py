"""Damaged files load soundly or give our own one-line error."""

import json
import random
import re

import numpy as np
import pytest
from data.builders import BOX, ROW, coco, labelme, picture, put, voc

from rarebox.data.loading.load import load_dataset
from rarebox.errors import RareboxError

LVIS = coco({"a.jpg": [("cat", BOX), ("dog", BOX)]})
LVIS["images"][0] |= {"neg_category_ids": [1], "not_exhaustive_category_ids": [0], "coco_url": "x/a.jpg"}
LVIS["annotations"][0] |= {"area": 1, "iscrowd": 0, "attributes": {"rotation": 5}}
LVIS["annotations"][1] |= {"bbox": None, "segmentation": [[1, 2, 9, 4, 5, 9]]}
LABELME = labelme("a.jpg", ("cat", "circle", [[9, 9], [5, 5]], {"flags": {}, "group_id": 1}), ("x", "line", [[1, 2]]))
REGION = {"original_width": 100, "original_height": 80, "id": "r"}
REGION["value"] = {"x": 9, "y": 9, "width": 20, "height": 30, "rotation": 5, "rectanglelabels": ["cat"]}
LABELME["rarebox"] = [{"class": "cat", "complete": True, "proposed": [[40, 40, 60, 60]]}]
FILES = {
    "x.json": json.dumps(LVIS),
    "a.json": json.dumps(LABELME),
    "a.xml": '<?xml version="1.0" encoding="utf-8"?>' + voc("a.jpg", extra="<difficult>0</difficult>"),
    "x.xml": '<annotations><image name="a.jpg" width="100" height="80"><polygon label="cat" points="1,2;9,4;5,9"/>'
    '<box label="cat" xtl="1" ytl="2" xbr="9" ybr="8" rotation="5"/></image><track label="cat">'
    '<ellipse frame="0" outside="0" cx="5" cy="5" rx="2" ry="3"/></track></annotations>',
    "p.json": json.dumps([{"data": {"image": "a.jpg"}, "annotations": [{"result": [REGION]}]}]),
    "b.csv": "filename,class,xmin,ymin,xmax,ymax,width,height\na.jpg,cat,10,20,30,60,100,80\n",
    "a.txt": f"{ROW}\n1 0.1 0.2 0.5 0.2 0.3 0.7\n",
    "data.yaml": "path: here\ntrain: [.]\nval: val.txt\nkpt_shape: [1, 2]\nnames: {0: cat, 1: dog}\n",
}
VALUES = [
    None,
    True,
    -1,
    0,
    1e308,
    -1e308,
    10**400,
    float("nan"),
    "",
    "x",
    "\0/\ud800",
    "/",
    [],
    {},
    [[]],
    [None],
    {"a": 1},
]
TOKENS = ["", "-1", "1e308", "-1e308", "1e999", "9" * 5000, "nan", "é", "[]", "{a: b}", "<a/>", "*a", "\0"]


def with_odd_value(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(VALUES)
    copy, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = with_odd_value(value[key], rng)
    if rng.random() < 0.05:
        del copy[key]
    return copy


def with_odd_bytes(content, rng):
    at = rng.randrange(len(content))
    return content[:at] + rng.randbytes(rng.randrange(3)) + content[at + rng.choice([0, 1, 9, len(content)]) :]


def damaged(name, rng):
    text = FILES[name]
    if rng.random() < 0.25:
        return with_odd_bytes(text.encode(), rng)
    if name.endswith(".json"):
        return json.dumps(with_odd_value(json.loads(text), rng))
    word = rng.choice(list(re.finditer(r"[\w.]+", text)))
    return text[: word.start()] + rng.choice(TOKENS) + text[word.end() :]


def assert_sound_or_refused(folder, purpose="train"):
    try:
        dataset = load_dataset(folder, purpose=purpose)
    except RareboxError as error:
        assert str(folder) in str(error)
        assert len(str(error).splitlines()) == 1 and len(str(error)) < 1000
        return
    for sample in dataset.samples if purpose == "train" else []:
        corners = sample.boxes.reshape(-1, 2, 2)
        assert np.all((corners >= 0) & (corners <= sample.size_wh)) and np.all(corners[:, 0] < corners[:, 1])
        assert set(sample.labels) <= set(dataset.classes)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FILES)
def test_damaged_labels(tmp_path, name):
    picture(tmp_path / "a.jpg")
    for file in ("a.txt", "data.yaml") if name in ("a.txt", "data.yaml") else (name,):
        put(tmp_path / file, FILES[file])
    assert load_dataset(tmp_path).box_counts()["cat"] >= 1
    for seed in range(100):
        put(tmp_path / name, damaged(name, random.Random(seed)))
        assert_sound_or_refused(tmp_path, "eval" if seed % 5 == 0 else "train")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_damaged_images(tmp_path, suffix):
    content = picture(tmp_path / f"a{suffix}", (10, 8), orientation=6).read_bytes()
    put(tmp_path / "a.xml", voc("a", [("cat", (1, 1, 5, 5))], (10, 8)))
    for seed in range(40):
        put(tmp_path / f"a{suffix}", with_odd_bytes(content, random.Random(seed)))
        assert_sound_or_refused(tmp_path)
