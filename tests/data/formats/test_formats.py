import base64
import gzip
import json

import pytest
from data.builders import BOX, ROW, bndbox, coco, contents, kinds, labelme, picture, put, read, voc

from rarebox.data.loading.load import load_dataset
from rarebox.errors import RareboxError

CAT = {"a.jpg": [("cat", BOX)]}


@pytest.fixture
def folder(tmp_path):
    return picture(tmp_path / "data" / "a.jpg").parent


def coco_file(folder, image=(), annotation=(), category=(), **top):
    document = coco(CAT)
    for key, changes in (("images", image), ("annotations", annotation), ("categories", category)):
        document[key][0].update(changes)
    return put(folder / "labels.json", document | top)


@pytest.mark.parametrize(("declared", "used"), [(0, 0), ("a-1", "a-1"), (2**70 + 1, 2**70 + 1), (7, "7"), (7, 7.0)])
def test_coco_ids_are_opaque(folder, declared, used):
    file = coco_file(folder, {"id": declared}, {"image_id": used, "category_id": used, "id": 0}, {"id": declared})
    dataset = load_dataset(file)
    assert (contents(dataset), dataset.samples[0].id, dataset.category_ids) == (CAT, declared, {"cat": declared})


@pytest.mark.parametrize(
    "annotation",
    [
        {"bbox": ["10", "20", "20.0", "40"]},
        {"bbox": [], "segmentation": [[10, 20, 15, 25, 12, 30], [30, 60, 25, 55, 20, 58]]},
        {"bbox": [0, 30, 40, 20], "attributes": {"rotation": 90}},
        {"iscrowd": "0", "area": None, "file_name": "a.jpg"},
    ],
)
def test_other_spellings_of_a_coco_box(folder, annotation):
    dataset = load_dataset(coco_file(folder, annotation=annotation))
    assert (contents(dataset), dataset.box_counts()) == (CAT, {"cat": 1})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_may_be_gzipped_or_have_a_byte_order_mark(folder, encoding):
    assert read(put(folder / "labels.json.gz", gzip.compress(json.dumps(coco(CAT)).encode(encoding)))) == CAT


@pytest.mark.parametrize("parent", ["pieces", "cat", "Cat"])
def test_roboflow_parent_category_is_not_a_class(folder, parent):
    categories = [{"id": 0, "name": parent}, {"id": 5, "name": "cat"}]
    dataset = load_dataset(coco_file(folder, annotation={"category_id": 5}, categories=categories))
    assert (dataset.classes, dataset.category_ids["cat"], dataset.problems) == (("cat",), 5, [])
    assert dataset.category_ids.get("pieces", 0) == 0


def test_coco_image_record_may_repeat(folder):
    assert read(coco_file(folder, images=coco(CAT)["images"] * 2)) == CAT


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"annotation": {"image_id": 9}}, "id 9, which is not among its `images`"),
        ({"annotation": {"category_id": 9}}, "id 9, which is not among its `categories`"),
        ({"annotation": {"bbox": [1, 2, 3]}}, r"\[x, y, width, height\] is expected"),
        ({"annotation": {"bbox": [1, 2, 3, float("nan")]}}, "nan, where a number"),
        ({"annotation": {"bbox": [0.1, 0.2, 0.3, 0.4]}}, "fractions of the image"),
        ({"annotations": [{"image_id": 0, "bbox": [1, 2, 3, 4]}]}, "needs `image_id`, `category_id` and `bbox`"),
        ({"annotations": None}, "has no `annotations`"),
        ({"images": [{"id": 0, "file_name": "a.jpg"}, {"id": 0, "file_name": "b.jpg"}]}, "both a.jpg and b.jpg"),
        ({"categories": [{"id": 0, "name": "cat"}, {"id": 0, "name": "dog"}]}, "both 'cat' and 'dog'"),
    ],
)
def test_faulty_coco_is_explained(folder, changes, message):
    with pytest.raises(RareboxError, match=rf"labels\.json: .*{message}"):
        load_dataset(coco_file(folder, **changes))


def test_corners_in_place_of_width_and_height_are_suspected(folder):
    boxes = [{"image_id": 0, "category_id": 0, "bbox": [50 + i, 40, 90, 70]} for i in range(5)]
    assert "suspect" in kinds(load_dataset(coco_file(folder, annotations=boxes)))


def test_detections_are_not_data(folder):
    file = put(folder / "detections.json", [{"image_id": 0, "category_id": 0, "bbox": [1, 2, 3, 4], "score": 1}])
    with pytest.raises(RareboxError, match="as detections are"):
        load_dataset(file)


def test_lvis_lists_say_what_each_image_labels(tmp_path):
    document = coco({"a": [("cat", BOX), ("dog", BOX)], "b": [("cow", BOX), ("hen", BOX)]})
    document["categories"][0]["frequency"] = "r"
    for image, negative, partial in zip(document["images"], ([2], []), ([1], []), strict=True):
        url = f"http://images.invalid/val2017/{image.pop('file_name')}.jpg"
        image |= {"coco_url": url, "neg_category_ids": negative, "not_exhaustive_category_ids": partial}
        picture(tmp_path / "val2017" / url[-5:])
    dataset = load_dataset(put(tmp_path / "lvis" / "lvis_v1_val.json", document))
    first, second = dataset.samples
    assert (first.labelled, first.absent, first.not_exhaustive) == ({"cat", "cow"}, {"cow"}, {"dog"})
    assert (second.labelled, second.name, dataset.frequencies) == ({"cow", "hen"}, "val2017/b.jpg", {"cat": "r"})


def test_crowd_and_difficult_boxes_are_kept_but_not_counted(folder):
    crowd = load_dataset(coco_file(folder, annotation={"iscrowd": 1}))
    difficult = load_dataset(put(folder / "a.xml", voc("a.jpg", extra="<difficult> 1 </difficult>")))
    assert [flags for _, _, *flags in crowd.samples[0].objects()] == [[True, False]]
    assert [flags for _, _, *flags in difficult.samples[0].objects()] == [[False, True]]
    assert crowd.box_counts() == difficult.box_counts() == {"cat": 0}


def test_voc_keeps_decimals_and_passes_over_parts(folder):
    part = f"<part><name>head</name>{bndbox((1, 2, 3, 4))}</part>"
    put(folder / "a.xml", voc("a.jpg", [("cat", (10.5, 20.25, 30, 60))], extra=part))
    assert read(folder) == {"a.jpg": [("cat", (10.5, 20.25, 30, 60))]}


@pytest.mark.parametrize(
    "text",
    [
        "\n " + '<?xml version="1.0"?>' + voc("a.jpg"),
        voc("a.jpg").replace("<annotation>", '<annotation xmlns="urn:x" verified="yes">'),
        voc("a.jpg").replace("<object>", "<objects><object>").replace("</object>", "</object></objects>"),
        voc("\n a.jpg\n", [("\n  cat\n", BOX)]),
        voc("a.jpg").replace(
            bndbox(BOX), "<robndbox><cx>20</cx><cy>40</cy><w>40</w><h>20</h><angle>1.5707963</angle></robndbox>"
        ),
        voc("a.jpg").encode("utf-16"),
    ],
)
def test_other_spellings_of_voc(folder, text):
    assert read(put(folder / "a.xml", text)) == CAT


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (voc("a.jpg", [("cat", ("10,5", 20, 30, 60))]), "object 1: <xmin> is '10,5'"),
        (voc("a.jpg").replace(bndbox(BOX), ""), "object 1 has no <bndbox>"),
        (voc("a.jpg", [("", BOX)]), "object 1: a class's name"),
        (voc("a.jpg").replace("object>", "item>"), "in no <object>"),
    ],
)
def test_faulty_voc_is_explained(folder, text, message):
    put(folder / "a.xml", text)
    with pytest.raises(RareboxError, match=rf"a\.xml: .*{message}"):
        load_dataset(folder)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("classes.txt", "\ufeffcat\r\nno\r\n\r\n"),
        ("obj.names", "cat \nno"),
        ("_darknet.labels", "cat\nno"),
        ("data.yaml", "names: [cat, no]"),
        ("pets.yml", "names:\n  1: no\n  0: cat"),
        ("../data.yaml", "names: [cat, no]"),
        ("config/data.yaml", "names: [cat, no]"),
    ],
)
def test_yolo_rows_and_names_as_they_come(folder, file, text):
    put(folder / file, text)
    put(folder / "a.txt", f"\ufeff{ROW}\r\n\r\n  \r\n1.0\t0.1 0.25  0.5 0.25 0.3 7.5e-1 # a triangle\r\n")
    assert read(folder) == {"a.jpg": [("cat", BOX), ("no", (10, 20, 50, 60))]}


@pytest.mark.parametrize(
    "files",
    [
        {"A.TXT": ROW, "Classes.TXT": "cat"},
        {"a.jpg.txt": ROW, "DATA.YML": "names: [cat]"},
        {"a.XML": voc("a")},
        {"X.JSON": coco(CAT)},
    ],
)
def test_label_file_names_in_any_case(folder, files):
    for name, content in files.items():
        put(folder / name, content)
    assert read(folder) == CAT


def test_yolo_keypoints_are_not_a_polygon(folder):
    put(folder / "data.yaml", "names: [cat]\nkpt_shape: [2, 3]")
    put(folder / "a.txt", f"{ROW} 0.9 0.9 1 0.1 0.1 1")
    assert read(folder) == CAT


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0,0.2,0.5,0.2,0.5", "class x_centre y_centre width height"),
        ("0 0,2 0,5 0,2 0,5", "class x_centre y_centre width height"),
        ("0 20 40 20 40", "in pixels.*fractions"),
        ("0 0.2 0.5 0.2", "not a YOLO row"),
        (f"{ROW} 0.9", "not a YOLO row"),
        ("cat 0.2 0.5 0.2 0.5", "not a YOLO row"),
        ("0 nan 0.5 0.2 0.5", "not a YOLO row"),
        ("9 0.2 0.5 0.2 0.5", "class 9 is not in classes.txt, which lists 0-1"),
        ("-1 0.2 0.5 0.2 0.5", "class -1 is not in"),
    ],
)
def test_faulty_yolo_row_names_file_and_line(folder, row, message):
    put(folder / "classes.txt", "cat\ndog")
    put(folder / "a.txt", f"\n\n{row}")
    with pytest.raises(RareboxError, match=rf"a\.txt:3: .*{message}"):
        load_dataset(folder)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no data.yaml, classes.txt or obj.names"),
        ({"classes.txt": "cat\n\ndog"}, r"classes\.txt:2: a blank line"),
        ({"classes.txt": "cat\ndog", "data.yaml": "names: [dog, cat]"}, "number the classes differently"),
        ({"data.yaml": "names: [cat"}, "not valid YAML"),
    ],
)
def test_yolo_class_numbers_are_never_guessed(folder, files, message):
    for name, text in (files | {"a.txt": ROW}).items():
        put(folder / name, text)
    with pytest.raises(RareboxError, match=message):
        load_dataset(folder)


def test_yolo_file_that_makes_no_sense_is_not_passed_over(tmp_path, folder):
    for name, text in {"classes.txt": "cat", "a.txt": ROW, "README.txt": "Cats.", "b.txt": "cat, left"}.items():
        put(tmp_path / "rows" / name, text)
    with pytest.raises(RareboxError, match=r"b\.txt:1"):
        load_dataset(tmp_path / "rows", images=folder)


@pytest.mark.parametrize(
    ("shapes", "boxes"),
    [
        ([("cat", "rectangle", [[30, 20], [10, 60]])], [BOX]),
        ([("cat", "rectangle", [[10, 20], [30, 20], [30, 60], [10, 60]])], [BOX]),
        ([("cat", None, [[10, 30], [30, 20], [20, 60]])], [BOX]),
        ([("cat", "circle", [[20, 30], [23, 34]])], [(15, 25, 25, 35)]),
        (
            [("cat", "polygon", [[x, y], [x + 5, y], [x, y + 5]], {"group_id": 0}) for x, y in [(10, 20), (25, 55)]],
            [BOX],
        ),
        ([("cat", "rectangle", [[1, 1], [x, 9]], {"group_id": 0}) for x in (5, 9)], [(1, 1, 5, 9), (1, 1, 9, 9)]),
    ],
)
def test_labelme_shapes_give_their_extent(folder, shapes, boxes):
    put(folder / "a.json", labelme("a.jpg", *shapes))
    dataset = load_dataset(folder)
    assert (contents(dataset), dataset.problems) == ({"a.jpg": [("cat", box) for box in boxes]}, [])


def test_labelme_point_is_reported_as_lost_and_its_image_is_not_background(folder):
    put(folder / "a.json", labelme("a.jpg", ("cat", "point", [[5, 5]])))
    dataset = load_dataset(folder, known_classes=["Cat"])
    assert [(problem.kind, problem.lost) for problem in dataset.problems] == [("not-a-box", ("Cat",))]
    assert dataset.samples[0].labelled == set()


def test_labelme_file_can_stand_for_its_image(tmp_path, monkeypatch):
    monkeypatch.setenv("RAREBOX_CACHE", str(tmp_path / "cache"))
    content = picture(tmp_path / "elsewhere" / "x.jpg").read_bytes()
    document = labelme("a.jpg", ("cat", "rectangle", [BOX[:2], BOX[2:]]))
    file = put(tmp_path / "sent" / "a.json", document | {"imageData": base64.b64encode(content).decode()})
    dataset = load_dataset(file.parent)
    assert (contents(dataset), kinds(dataset)) == (CAT, ["embedded-image"])
    assert (dataset.samples[0].path.read_bytes(), list(file.parent.iterdir())) == (content, [file])


@pytest.mark.parametrize(
    "shape",
    [
        '<box label="cat" xtl="10" ytl="20" xbr="30" ybr="60"/><tag label="indoors"/>',
        '<box label="cat" xtl="0" ytl="30" xbr="40" ybr="50" rotation="90"/>',
        '<ellipse label="cat" cx="20" cy="40" rx="20" ry="10" rotation="270"/>',
        '<polygon label="cat" points="10,30;30,20;20,60"/>',
        '<polygon label="cat" points="10,20;12,20;11,22" group_id="1"/>'
        '<polygon label="cat" points="30,60;28,60;29,58" group_id="1"/>',
        '<mask label="cat" rle="0, 800" left="10" top="20" width="20" height="40"/>',
    ],
)
def test_cvat_shapes_give_their_extent(folder, shape):
    text = f'<annotations><image id="0" name="a.jpg" width="100" height="80">{shape}</image></annotations>'
    assert read(put(folder / "annotations.xml", text)) == CAT


def test_cvat_tracks_label_frames(tmp_path):
    picture(tmp_path / "images" / "frame_000003.PNG")
    boxes = "".join(f'<box frame="{3 + n}" outside="{n}" xtl="10" ytl="20" xbr="30" ybr="60"/>' for n in (0, 1))
    put(tmp_path / "annotations.xml", f'<annotations><track label="cat">{boxes}</track></annotations>')
    assert read(tmp_path) == {"images/frame_000003.PNG": [("cat", BOX)]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "bb">]><annotation>&b;</annotation>', "entities, and the limit is none"),
        ("a.json", "[" * 100_000, "nested too deeply. The limit is"),
        ("data.yaml", "names: " + "[" * 600, "nested too deeply. The limit is"),
        ("data.yaml", "names: []" + " " * 2_000_000, "over the limit of 2 MB"),
    ],
    ids=["entities", "deep JSON", "deep YAML", "large YAML"],
)
def test_limits_are_named(folder, name, content, message):
    with pytest.raises(RareboxError, match=message):
        load_dataset(put(folder / name, content))


def test_gzip_counts_at_its_unpacked_size(folder, monkeypatch):
    monkeypatch.setattr("rarebox.files.parsing.MAX_JSON_BYTES", 10**6)
    with pytest.raises(RareboxError, match="over the limit of 1 MB"):
        load_dataset(put(folder / "a.json.gz", gzip.compress(b" " * 2 * 10**6)))
