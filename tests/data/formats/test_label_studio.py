import pytest
from data.builders import BOX, kinds, picture, put, read

from rarebox.data.loading.load import load_dataset
from rarebox.errors import RareboxError

SIZE = {"original_width": 100, "original_height": 80}
RECTANGLE = {"x": 10, "y": 25, "width": 20, "height": 50}


def annotation(*values, **fields):
    return {"result": [SIZE | {"id": "r", "value": value} for value in values], **fields}


def task(image, *annotations):
    return {"id": 1, "data": {"image": image}, "annotations": list(annotations)}


@pytest.mark.parametrize(
    ("values", "box"),
    [
        ([RECTANGLE | {"rectanglelabels": ["cat"]}], BOX),
        ([RECTANGLE, RECTANGLE | {"labels": ["cat"]}, RECTANGLE | {"choices": ["asleep"]}], BOX),
        # A quarter turn clockwise about the corner (50, 20) lays the 20 by 40 box to its left.
        ([RECTANGLE | {"x": 50, "rotation": 90, "rectanglelabels": ["cat"]}], (10, 20, 50, 40)),
        ([{"points": [[10, 25], [30, 50], [20, 75]], "polygonlabels": ["cat"]}], BOX),
        ([{"x": 20, "y": 50, "radiusX": 10, "radiusY": 25, "ellipselabels": ["cat"]}], BOX),
    ],
)
def test_regions_become_pixels(tmp_path, values, box):
    picture(tmp_path / "a.jpg")
    put(tmp_path / "project-1.json", [task("/data/upload/1/0a1b2c3d-a.jpg", annotation(*values))])
    assert read(tmp_path) == {"a.jpg": [("cat", box)]}


@pytest.mark.parametrize(
    "path", ["/data/local-files/?d=day/a%20b.jpg", "s3://b/day/a b.jpg", "https://b/day/a%20b.jpg?k=1"]
)
def test_the_minimal_export_and_each_kind_of_storage(tmp_path, path):
    for folder in ("day", "night"):
        picture(tmp_path / folder / "a b.jpg")
    put(
        tmp_path / "p.json",
        [{"image": path, "annotation_id": 1, "label": [SIZE | RECTANGLE | {"rectanglelabels": ["cat"]}]}],
    )
    assert read(tmp_path) == {"day/a b.jpg": [("cat", BOX)]}


def test_only_a_person_s_last_word_is_a_label(tmp_path):
    cat, dog = (RECTANGLE | {"rectanglelabels": [name]} for name in ("cat", "dog"))
    tasks = [
        task("a.jpg", annotation(cat, updated_at="2025-02"), annotation(dog, updated_at="2025-01")),
        task("empty.jpg", annotation()),
        task("skipped.jpg", annotation(dog, was_cancelled=True)),
        task("waiting.jpg") | {"predictions": [annotation(dog)]},
    ]
    for one in tasks:
        picture(tmp_path / one["data"]["image"])
    put(tmp_path / "p.json", tasks)
    assert read(tmp_path) == {"a.jpg": [("cat", BOX)], "empty.jpg": []}
    assert kinds(load_dataset(tmp_path)) == ["unlabelled-image"] * 2


@pytest.mark.parametrize(("value", "cause"), [({"rle": [1], "brushlabels": ["cat"]}, "brush"), (RECTANGLE, "label")])
def test_regions_that_give_no_labelled_box_are_refused(tmp_path, value, cause):
    with pytest.raises(RareboxError, match=rf"p\.json: task 1: .*{cause}"):
        load_dataset(put(tmp_path / "p.json", [task("a.jpg", annotation(value))]))
