"""Files as particular tools write them, which must give the labelled boxes or a refusal that names the cause."""

import math
import random

import numpy as np
import pytest
from data.builders import BOX, ROW, bndbox, coco, kinds, labelme, picture, put, read, voc, voc_pair

from rarebox.data.loading.load import load_dataset
from rarebox.errors import RareboxError

CAT = {"a.jpg": [("cat", BOX)]}
KEYPOINTS = "0.15 0.3 0.28 0.4 0.2 0.7"


def yolo(folder, rows, settings="names: [cat, dog]"):
    picture(folder / "a.jpg")
    put(folder / "a.txt", rows)
    put(folder / "data.yaml", settings)
    return folder


@pytest.mark.parametrize(
    ("row", "shape"),
    [
        (f"{ROW} 0", ""),
        (f"{ROW} 17", ""),
        (f"{ROW} 0.1 0.25 0.3 0.25 0.3 0.75", ""),
        ("0 0.1 0.25 0.3 0.25 0.3 0.75 0.1 0.75 12", ""),
        (f"{ROW} {KEYPOINTS}", "kpt_shape: [3, 2]"),
        (f"{ROW} {KEYPOINTS} 4", "kpt_shape: [3, 2]"),
        (ROW, "kpt_shape: [3, 2]"),
    ],
)
def test_yolo_rows_with_track_ids_outlines_or_keypoints_give_their_box(tmp_path, row, shape):
    assert read(yolo(tmp_path, row, f"names: [cat]\n{shape}")) == CAT


@pytest.mark.parametrize(
    ("row", "shape", "cause"),
    [
        (f"{ROW} {KEYPOINTS}", "kpt_shape: [4, 2]", "has 6 values .* `kpt_shape` calls for 8"),
        (f"{ROW} {KEYPOINTS}", "", "kpt_shape"),
        ("0 0.8 0.8 0.1 0.1 0.79 0.79 0.81 0.78", "", "kpt_shape"),
        (f"{ROW} 0.15 0.3 2 0 0 0", "", "kpt_shape"),
        (f"{ROW} 0.15 0.3 1 0.2 0.6 1", "", "kpt_shape"),
        (f"{ROW} 0.93", "", "score"),
        (f"{ROW} 0.93 7", "", "score"),
    ],
)
def test_yolo_rows_that_do_not_fit_are_refused(tmp_path, row, shape, cause):
    with pytest.raises(RareboxError, match=rf"a\.txt:1: .*{cause}"):
        load_dataset(yolo(tmp_path, row, f"names: [cat]\n{shape}"))


@pytest.mark.parametrize("corners", [3, 4, 8, 30])
def test_true_polygons_are_not_taken_for_keypoints(tmp_path, corners):
    rng = random.Random(corners)
    for _ in range(15):
        x, y, rx, ry, start = (rng.uniform(*span) for span in [(0.3, 0.7)] * 2 + [(0.02, 0.3)] * 2 + [(0, 7)])
        angles = start + math.tau * np.arange(corners) / corners
        points = np.column_stack([x + rx * np.cos(angles), y + ry * np.sin(angles)])
        (sample,) = load_dataset(yolo(tmp_path, f"0 {' '.join(map(str, points.flatten()))}")).samples
        assert np.allclose(sample.boxes[0], np.r_[points.min(0), points.max(0)] * [100, 80, 100, 80])


def test_label_studio_s_ids_beat_the_order_of_its_list(tmp_path):
    yolo(tmp_path, ROW, "")
    put(tmp_path / "classes.txt", "dog\ncat")
    put(tmp_path / "notes.json", {"categories": [{"id": "1", "name": "dog"}, {"id": "0", "name": "cat"}]})
    assert read(tmp_path) == CAT and not load_dataset(tmp_path).problems
    put(tmp_path / "data.yaml", "names: [dog, cat]")
    with pytest.raises(RareboxError, match=r"data\.yaml and .*notes\.json number the classes differently"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("given", ["", "train"])
def test_a_list_among_the_labels_must_agree_with_the_configuration(tmp_path, given):
    picture(tmp_path / "train" / "images" / "a.jpg")
    put(tmp_path / "train" / "labels" / "a.txt", ROW)
    put(tmp_path / "data.yaml", "train: train/images\nnames: [cat]")
    put(tmp_path / "train" / "labels" / "classes.txt", "Cat\ndog")
    assert len(load_dataset(tmp_path / given).classes) == 1
    put(tmp_path / "train" / "labels" / "classes.txt", "dog\ncat")
    with pytest.raises(RareboxError, match=r"classes\.txt and .*data\.yaml"):
        load_dataset(tmp_path / given)
    assert load_dataset(tmp_path / "data.yaml").classes == ("cat",)


def test_nc_alone_names_classes_by_number_and_empty_names_are_refused(tmp_path):
    assert read(yolo(tmp_path, ROW, "train: .\nnc: 2")) == {"a.jpg": [("0", BOX)]}
    put(tmp_path / "classes.txt", "cat\ndog")
    assert read(tmp_path) == CAT
    with pytest.raises(RareboxError, match="`names` is empty"):
        load_dataset(yolo(tmp_path, ROW, "train: .\nnc: 1\nnames:\n0: cat"))


@pytest.mark.parametrize("place", ["images/val", "val.txt"])
def test_a_listed_image_with_no_label_file_is_background(tmp_path, place):
    for name in ("images/val/a.jpg", "images/val/b.jpg", "spare/c.jpg"):
        picture(tmp_path / name)
    put(tmp_path / "labels/val/a.txt", ROW)
    put(tmp_path / "val.txt", "./images/val/a.jpg\n./images/val/b.jpg")
    put(tmp_path / "data.yaml", f"val: {place}\nnames: [cat]")
    dataset = load_dataset(tmp_path, purpose="all")
    assert [(s.path.name, s.labels, s.labelled) for s in dataset.samples] == [
        ("a.jpg", ("cat",), {"cat"}),
        ("b.jpg", (), {"cat"}),
    ]
    assert kinds(dataset) == ["background-image"]


@pytest.mark.parametrize("pattern", ["Drone2019-DET-{}", "birds_{}_v2", "{}_birds", "all/My birds {}"])
def test_sibling_folders_with_one_name_are_splits(tmp_path, pattern):
    for split in ("train", "val", "test-dev" if pattern.endswith("{}") else "test"):
        voc_pair(tmp_path / pattern.format(split) / "x" / f"{split}.jpg")
    put(tmp_path / pattern.format("train") / "x" / "val.xml", voc("val.jpg"))  # which must not reach into another split
    assert [sample.path.name for sample in load_dataset(tmp_path).samples] == ["train.jpg"]
    assert [sample.path.name[:4] for sample in load_dataset(tmp_path, purpose="eval").samples] == ["test"]


def test_unrelated_names_are_not_splits(tmp_path):
    for name in ("blood_test", "freight-train"):
        voc_pair(tmp_path / name / "a.jpg")
    assert len(load_dataset(tmp_path).samples) == 2


@pytest.mark.parametrize(("attributes", "crowd"), [({"occluded": False}, False), (None, True)])
def test_cvat_s_masks_are_objects_and_coco_s_crowds_are_not(tmp_path, attributes, crowd):
    document = coco(CAT)
    document["annotations"][0] |= {"iscrowd": 1, "segmentation": {"counts": [1]}, "attributes": attributes}
    assert load_dataset(put(tmp_path / "a.json", document), open_images=False).samples[0].crowd.tolist() == [crowd]


@pytest.mark.parametrize(
    ("mark", "boxes"),
    [
        ("<deleted>1</deleted>", []),
        ("<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>", [(0, 30, 40, 50)]),
        ("<deleted>0</deleted><attributes>colour=red, rotation=90.0</attributes>", [(0, 30, 40, 50)]),
    ],
)
def test_marks_on_voc_objects(tmp_path, mark, boxes):
    put(tmp_path / "a.xml", voc("a.jpg", extra=mark))
    assert read(tmp_path, open_images=False) == {"a.jpg": [("cat", box) for box in boxes]}


def test_a_rotated_ellipse_is_not_its_rectangle_and_an_unknown_shape_is_refused(tmp_path):
    corners = [[50, 20], [70, 40], [50, 60], [30, 40]]
    put(tmp_path / "a.json", labelme("a.jpg", ("coin", "ellipse", corners)))
    assert read(tmp_path, open_images=False) == {"a.jpg": [("coin", (35.858, 25.858, 64.142, 54.142))]}
    with pytest.raises(RareboxError, match="'spiral'"):
        load_dataset(put(tmp_path / "a.json", labelme("a.jpg", ("coin", "spiral", corners))))


def test_widths_in_place_of_corners_are_refused_and_a_few_slips_are_reordered(tmp_path):
    sizes = [("cat", (x, 30, 25, 35)) for x in (5, 10, 15, 30, 40, 50)]
    with pytest.raises(RareboxError, match="widths and heights"):
        load_dataset(voc_pair(tmp_path / "a.jpg", sizes))
    slips = [("cat", (90, 70, 60 + n, 50)) for n in range(3)] + [("cat", (n, 5, 50, 50)) for n in range(3)]
    assert kinds(load_dataset(voc_pair(tmp_path / "a.jpg", slips))) == ["reordered"] * 3


@pytest.mark.parametrize("stem", ["1a2b3c4d-for%C3%AAt%20(1)", "1a2b3c4d-forêt_1", "1a2b3c4d__forêt%20%281%29"])
def test_label_studio_s_file_names_find_the_one_image_that_fits(tmp_path, stem):
    put(tmp_path / "export" / "labels" / f"{stem}.txt", ROW)
    put(tmp_path / "export" / "classes.txt", "cat")
    photos = picture(tmp_path / "photos" / "other.jpg").parent
    with pytest.raises(RareboxError, match=r"not in .*photos either"):
        load_dataset(tmp_path / "export", images=photos)
    picture(photos / "day" / "forêt (1).jpg")
    assert read(tmp_path / "export", images=photos) == {"day/forêt (1).jpg": [("cat", BOX)]}
    picture(photos / "night" / "forêt (1).jpg")
    with pytest.raises(RareboxError, match=r"may be .*day.* or .*night"):
        load_dataset(tmp_path / "export", images=photos)


@pytest.mark.parametrize("with_empty_file", [False, True])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("createml.json", [{"image": "a.jpg", "annotations": []}]),
        ("dlib.xml", f"<dataset>{bndbox(BOX)}</dataset>"),
        ("labelTxt/a.txt", "8 6 24 6 24 18 8 18 ship 0"),
        ("via.csv", "filename,region_shape_attributes\na.jpg,{}"),
        ("output.manifest", "{}"),
    ],
)
def test_a_format_that_is_not_read_is_named_and_never_becomes_background(tmp_path, name, content, with_empty_file):
    for image in ("a.jpg", "b.jpg"):
        picture(tmp_path / image)
    put(tmp_path / name, content)
    if with_empty_file:
        put(tmp_path / "labelTxt" / "b.txt", "")
    with pytest.raises(RareboxError, match=rf"{name}: .*Give COCO") as refusal:
        load_dataset(tmp_path)
    assert "empty" not in str(refusal.value).replace(str(tmp_path), "")


def test_a_yolo_copy_with_no_names_yields_to_other_labels(tmp_path):
    voc_pair(tmp_path / "a.jpg")
    put(tmp_path / "labels" / "a.txt", ROW)
    assert read(tmp_path) == CAT and kinds(load_dataset(tmp_path)) == ["unknown-file"]


def test_each_track_of_a_cvat_project_has_its_own_task_s_size(tmp_path):
    tasks = tracks = ""
    for task, (width, height) in enumerate([(100, 80), (200, 90)]):
        picture(tmp_path / "images" / "default" / f"frame_00000{task}.png", (width, height))
        size = f"<original_size><width>{width}</width><height>{height}</height></original_size>"
        tasks += f"<task><id>{task}</id>{size}</task>"
        box = f'<box frame="{task}" xtl="10" ytl="20" xbr="30" ybr="60"/>'
        tracks += f'<track label="cat" task_id="{task}" subset="default">{box}</track>'
    put(
        tmp_path / "a.xml", f"<annotations><meta><project><tasks>{tasks}</tasks></project></meta>{tracks}</annotations>"
    )
    assert [sample.size_wh for sample in load_dataset(tmp_path).samples] == [(100, 80), (200, 90)]
