import logging
import re
from pathlib import Path

import pytest
from data.builders import BOX, ROW, coco_with_images, kinds, picture, put, read, voc, voc_pair

from rarebox.data.loading.load import load_dataset
from rarebox.errors import RareboxError


def stems(source, purpose="train"):
    return sorted(sample.path.stem for sample in load_dataset(source, purpose=purpose).samples)


def yolo_pair(root, image):
    picture(root / image)
    put(root / Path(image.replace("images/", "labels/")).with_suffix(".txt"), ROW)


def folders(root):
    for folder, stem in (("Training", "a"), ("val_set", "b"), ("test2017", "c")):
        voc_pair(root / folder / f"{stem}.jpg")


def coco_files(root):
    for name, stem in (("instances_train2017", "a"), ("val", "b"), ("petsTest", "c")):
        coco_with_images(root / f"{name}.json", {f"{stem}.jpg": [("cat", BOX)]})
    coco_with_images(root / "trainval.json", {"a.jpg": [("cat", BOX)], "b.jpg": [("cat", BOX)]})


def one_coco_file(root):
    images = ("train/a.jpg", "valid/b.jpg", "test/c.jpg")
    coco_with_images(root / "annotations.json", {image: [(image, BOX)] for image in reversed(images)})


def labels_in_one_folder(root):
    for split, stem in (("train", "a"), ("valid", "b"), ("test", "c")):
        picture(root / "images" / split / f"{stem}.jpg")
        put(root / "annotations" / f"{stem}.xml", voc(f"{stem}.jpg"))


def roboflow(root):
    put(root / "data.yaml", "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: [cat]")
    for image in ("train/images/a.jpg", "valid/images/b.jpg", "test/images/c.jpg", "../train/images/z.jpg"):
        yolo_pair(root, image)


def oddly_named(root):
    put(
        root / "data.yaml", "path: D:\\pets\ntrain: [images\\may]\nval: images/june\ntest: /x/images/july\nnames: [cat]"
    )
    for image in ("images/may/a.jpg", "images/june/b.jpg", "images/july/c.jpg"):
        yolo_pair(root, image)


def elsewhere(root):
    put(root / "data.yaml", "path: ../sets\ntrain: images/train\nval: images/val\ntest: images/test\nnames: [cat]")
    put(root / "README.txt", "Cats.")
    for image in ("images/train/a.jpg", "images/val/b.jpg", "images/test/c.jpg"):
        yolo_pair(root.parent / "sets", image)


def darknet(root):
    put(root / "obj.names", "cat")
    put(root / "obj.data", "names = data/obj.names\ntrain = data/1.txt\nvalid = data/2.txt\ntest = data/3.txt")
    for number, stem in enumerate("abc", 1):
        yolo_pair(root, f"obj/{stem}.jpg")
        put(root / f"{number}.txt", f"data/obj/{stem}.jpg\n")


def bare_lists(root):
    put(root / "classes.txt", "cat")
    for split, stem in (("train", "a"), ("val", "b"), ("test", "c")):
        yolo_pair(root, f"images/{stem}.jpg")
        put(root / "splits" / f"{split}.txt", f"C:\\old\\images\\{stem}.jpg\r\n")


def devkit(root):
    for stem in "abc":
        picture(root / "VOC2007" / "JPEGImages" / f"{stem}.jpg")
        put(root / "VOC2007" / "Annotations" / f"{stem}.xml", voc(f"{stem}.jpg"))
    lists = {"train": "a", "val": "b", "trainval": "a\nb", "test": "c", "train_train": "b 1", "cat_val": "a -1\nb  1"}
    for name, text in (lists | {"../Segmentation/train": "b"}).items():
        put(root / "VOC2007" / "ImageSets" / "Main" / f"{name}.txt", text)


def cvat_project(root):
    images = ""
    for subset, stem in (("Train", "a"), ("Validation", "b"), ("Test", "c")):
        picture(root / "images" / subset / f"{stem}.jpg")
        box = '<box label="cat" xtl="10" ytl="20" xbr="30" ybr="60"/>'
        images += f'<image name="{stem}.jpg" subset="{subset}" width="100" height="80">{box}</image>'
    put(root / "annotations.xml", f"<annotations>{images}</annotations>")


@pytest.mark.parametrize(
    ("layout", "file"),
    [
        (folders, ""),
        (coco_files, ""),
        (one_coco_file, ""),
        (labels_in_one_folder, ""),
        (roboflow, "data.yaml"),
        (oddly_named, "data.yaml"),
        (elsewhere, "data.yaml"),
        (darknet, "obj.data"),
        (bare_lists, "classes.txt"),
        (devkit, "VOC2007"),
        (cvat_project, "annotations.xml"),
    ],
)
def test_training_never_sees_the_held_out_splits(tmp_path, caplog, layout, file):
    layout(tmp_path / "data")
    caplog.set_level(logging.INFO, "rarebox")
    for source in (tmp_path / "data", tmp_path / "data" / file):
        assert [stems(source, purpose) for purpose in ("train", "eval", "all")] == [["a"], ["c"], ["a", "b", "c"]]
        assert {problem.kind for problem in load_dataset(source).problems} <= {"found-by-name"}
    assert re.search("taking the train split.*, and leaving out the valid split", caplog.text)


def test_boxes_stay_with_their_images_when_one_file_spans_splits(tmp_path):
    one_coco_file(tmp_path)
    assert read(tmp_path) == {"train/a.jpg": [("train/a.jpg", BOX)]}
    assert len(read(tmp_path / "annotations.json")) == 3


def test_list_can_be_the_data(tmp_path):
    devkit(tmp_path)
    assert stems(tmp_path / "VOC2007/ImageSets/Main/trainval.txt") == ["a", "b"]
    assert stems(tmp_path / "VOC2007/ImageSets/Main/cat_val.txt") == ["b"]


def test_trainval_serves_where_there_is_no_train_list(tmp_path):
    devkit(tmp_path)
    (tmp_path / "VOC2007/ImageSets/Main/train.txt").unlink()
    assert stems(tmp_path) == ["a"]


def test_label_file_in_no_list_is_left_out_and_reported(tmp_path):
    darknet(tmp_path)
    yolo_pair(tmp_path, "obj/new.jpg")
    assert (stems(tmp_path), kinds(load_dataset(tmp_path))) == (["a"], ["unlisted"])


def test_lists_tell_apart_images_of_one_name(tmp_path):
    put(tmp_path / "classes.txt", "cat")
    for split, video in (("train", "day"), ("test", "night")):
        yolo_pair(tmp_path, f"images/{video}/1.jpg")
        put(tmp_path / f"{split}.txt", f"./images/{video}/1.jpg")
    assert [sample.name for sample in load_dataset(tmp_path).samples] == ["images/day/1.jpg"]


def test_held_out_folder_that_the_yaml_omits_stays_held_out(tmp_path):
    put(tmp_path / "data.yaml", "train: images\nval: ../valid/images\nnames: [cat]")
    yolo_pair(tmp_path, "images/a.jpg"), yolo_pair(tmp_path, "test/images/c.jpg")
    assert (stems(tmp_path), stems(tmp_path, "eval")) == (["a"], ["c"])


def test_a_folder_that_the_yaml_names_and_that_is_not_there_is_reported(tmp_path):
    yolo_pair(tmp_path, "monday/images/a.jpg"), yolo_pair(tmp_path, "friday/images/b.jpg")
    config = put(tmp_path / "data.yaml", "train: [monday, tuesdy]\nval: friday\nnames: [cat]")
    assert [problem.message for problem in load_dataset(config).problems] == [
        "has `train: tuesdy`, which is not found."
    ]
    put(config, "train: tuesdy\nval: [monday, friday]\nnames: [cat]")
    with pytest.raises(RareboxError, match="`train: tuesdy`, which is not found"):
        load_dataset(config)


def test_evaluation_takes_valid_where_test_has_no_boxes(tmp_path):
    for split, objects in (("train", [("cat", BOX)]), ("valid", [("cat", BOX)]), ("test", [])):
        coco_with_images(tmp_path / split / "_annotations.coco.json", {f"{split}.jpg": objects})
    assert stems(tmp_path, "eval") == ["valid"]


def test_names_that_only_look_like_splits(tmp_path):
    voc_pair(tmp_path / "test_tubes" / "a.jpg"), voc_pair(tmp_path / "test_1.jpg"), voc_pair(tmp_path / "test.jpg")
    assert stems(tmp_path) == stems(tmp_path, "eval") == ["a", "test", "test_1"]


def test_held_out_split_trains_only_when_it_is_named(tmp_path):
    voc_pair(tmp_path / "valid" / "b.jpg")
    with pytest.raises(RareboxError, match="only in the valid split"):
        load_dataset(tmp_path)
    assert stems(tmp_path / "valid") == ["b"]
