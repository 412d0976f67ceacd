import unicodedata

import pytest
from data.builders import BOX, ROW, coco, contents, kinds, labelme, picture, put, read, voc, voc_pair

from rarebox.data.loading.load import load_dataset
from rarebox.data.loading.media_list import list_images
from rarebox.errors import RareboxError


def naming(file, *references):
    return put(file, coco({reference: [("cat", BOX)] for reference in references}))


def paths(source, **options):
    return [sample.path for sample in load_dataset(source, **options).samples]


@pytest.mark.parametrize(
    ("file", "reference", "image", "decoy"),
    [
        ("labels.json", "day\\a.jpg", "day/a.jpg", "night/a.jpg"),
        ("labels.json", "C:\\Users\\me\\day\\a.jpg", "day/a.jpg", "a.jpg"),
        ("labels.json", "/Users/me/day/a.jpg", "images/day/a.jpg", "images/night/a.jpg"),
        ("labels.json", "/Users/me/a.jpg", "deep/down/a.jpg", "b.jpg"),
        ("labels.json", "./A.JPG", "a.jpg", "b.jpg"),
        ("labels.json", "é 猫.jpg", unicodedata.normalize("NFD", "é 猫.jpg"), "b.jpg"),
        ("labels.json", "a.jpg", "data/a.jpg", "b.jpg"),
        ("annotations/labels.json", "../photos/a.jpg", "photos/a.jpg", "a.jpg"),
        ("annotations/instances_val2017.json", "a.jpg", "val2017/a.jpg", "val2014/a.jpg"),
        ("annotations/val.json", "a.jpg", "images/valid/a.jpg", "images/train/a.jpg"),
        ("annotations/train.json", "a.jpg", "train/images/a.jpg", "test/images/a.jpg"),
    ],
)
def test_image_is_found_from_the_annotation_file(tmp_path, file, reference, image, decoy):
    picture(tmp_path / decoy), picture(tmp_path / image)
    assert paths(naming(tmp_path / file, reference)) == [tmp_path / image]


@pytest.mark.parametrize("images", [("day/a.jpg", "night/a.jpg"), ("a.jpg",)])
def test_base_name_counts_only_where_it_is_unique(tmp_path, images):
    for image in images:
        picture(tmp_path / image)
    references = ["/old/a.jpg"] if images[1:] else ["day/a.jpg", "night/a.jpg"]
    with pytest.raises(RareboxError, match=r"may be .*day/a\.jpg or .*night/a\.jpg|both this and night/a\.jpg"):
        load_dataset(naming(tmp_path / "labels.json", *references))


def test_label_does_not_borrow_the_image_of_another_folder(tmp_path):
    voc_pair(tmp_path / "day" / "a.jpg")
    put(tmp_path / "night" / "a.xml", voc("a.jpg", [("owl", BOX)]))
    dataset = load_dataset(tmp_path)
    assert contents(dataset) == {"day/a.jpg": [("cat", BOX)]}
    assert [(problem.kind, problem.lost) for problem in dataset.problems] == [("missing-image", ("owl",))]


def test_label_does_not_borrow_a_held_out_image(tmp_path):
    voc_pair(tmp_path / "train" / "b.jpg")
    voc_pair(tmp_path / "test" / "a.jpg")
    put(tmp_path / "train" / "a.xml", voc("a.jpg"))
    assert list(read(tmp_path)) == ["train/b.jpg"]


def test_images_option_serves_the_sources_that_need_it(tmp_path):
    given, own = picture(tmp_path / "photos" / "a.jpg"), picture(tmp_path / "shots" / "a.jpg")
    picture(tmp_path / "base" / "a.jpg")
    sources = [naming(tmp_path / "base" / "labels.json", "a.jpg"), put(own.with_suffix(".xml"), voc("a.jpg"))]
    assert paths(sources, images=given.parent) == [given, own]


@pytest.mark.parametrize("filename", ["", "a", "gone.jpg", "a.png", "a.xml", "C:\\old\\a.JPG"])
def test_voc_falls_back_on_its_own_stem(tmp_path, filename):
    picture(tmp_path / "a.JPG")
    put(tmp_path / "a.xml", voc(filename))
    assert read(tmp_path) == {"a.JPG": [("cat", BOX)]}


def test_copied_label_file_does_not_label_the_original_image(tmp_path):
    voc_pair(tmp_path / "a.jpg")
    picture(tmp_path / "b.jpg")
    put(tmp_path / "b.xml", voc("a.jpg", [("dog", BOX)]))
    dataset = load_dataset(tmp_path)
    assert (contents(dataset), kinds(dataset)) == (
        {"a.jpg": [("cat", BOX)], "b.jpg": [("dog", BOX)]},
        ["found-by-name"],
    )


def test_label_file_that_names_another_image_is_followed_and_reported(tmp_path):
    picture(tmp_path / "a.jpg"), picture(tmp_path / "b.jpg")
    dataset = load_dataset(put(tmp_path / "a.xml", voc("b.jpg")))
    assert (list(contents(dataset)), kinds(dataset)) == (["b.jpg"], ["two-images"])


def test_two_images_with_one_stem(tmp_path):
    picture(tmp_path / "a.jpg"), picture(tmp_path / "a.png")
    assert list(read(put(tmp_path / "a.json", labelme("a.png")))) == ["a.png"]
    with pytest.raises(RareboxError, match=r"may be .*a\.jpg or .*a\.png"):
        load_dataset(put(tmp_path / "a.txt", ""))


def test_all_suffixes_are_read_and_clutter_is_not(tmp_path):
    names = ["a b.JPG", "c.d.jpeg", "e.png", "f.webp", "g.tif", "h.bmp", "猫.jpg"]
    root = put(tmp_path / "my dätä" / "classes.txt", "cat").parent
    for name in names:
        put(picture(root / name).with_suffix(".txt"), ROW)
    for name in (".DS_Store", "._e.png", "._e.txt", "Thumbs.db", "__MACOSX/e.png", ".ipynb_checkpoints/e.txt"):
        put(root / name, b"\0\5\x16\xff")
    (root / "loop").symlink_to(root)
    dataset = load_dataset(root)
    assert (contents(dataset), dataset.problems) == ({name: [("cat", BOX)] for name in names}, [])


def test_unmatched_images_and_labels_are_reported_and_an_empty_file_is_background(tmp_path):
    put(tmp_path / "classes.txt", "cat")
    for stem, rows in {"full": ROW, "empty": "", "orphan": ROW}.items():
        put(tmp_path / "labels" / "day" / f"{stem}.txt", rows)
    for stem in ("full", "empty", "bare"):
        picture(tmp_path / "images" / "day" / f"{stem}.jpg")
    dataset = load_dataset(tmp_path)
    assert contents(dataset) == {"images/day/empty.jpg": [], "images/day/full.jpg": [("cat", BOX)]}
    assert {problem.kind: problem.file for problem in dataset.problems} == {
        "missing-image": str(tmp_path / "labels/day/orphan.txt"),
        "unlabelled-image": str(tmp_path / "images/day/bare.jpg"),
    }
    assert paths(tmp_path / "images") == paths(tmp_path / "labels" / "day") == paths(tmp_path)


def test_no_image_at_all_is_an_error_unless_none_is_needed(tmp_path):
    file = naming(tmp_path / "labels.json", "a.jpg")
    with pytest.raises(RareboxError, match=r"none of its 1 images is found, such as a\.jpg .* --images"):
        load_dataset(file)
    (sample,) = load_dataset(file, open_images=False).samples
    assert (sample.path, sample.digest) == (tmp_path / "a.jpg", None)


def test_evaluation_does_not_go_on_without_an_image_of_a_coco_file(tmp_path):
    picture(tmp_path / "a.jpg")
    with pytest.raises(RareboxError, match=r"b\.jpg: the image is not found"):
        load_dataset(naming(tmp_path / "labels.json", "a.jpg", "b.jpg"), purpose="eval")


@pytest.mark.parametrize(
    ("source", "message"),
    [("absent", "no such file or folder"), ("", r"empty \.txt file"), ("a.jpg", "not an annotation file")],
)
def test_what_is_not_data_is_explained(tmp_path, source, message):
    picture(tmp_path / "a.jpg")
    with pytest.raises(RareboxError, match=message):
        load_dataset(tmp_path / source)


def test_folder_lists_all_its_images_whatever_their_state(tmp_path):
    voc_pair(tmp_path / "test" / "a.jpg")
    put(tmp_path / "b.png", "not an image")
    put(tmp_path / "gone.xml", voc("gone.jpg"))
    put(tmp_path / "out" / "detections.json", [])
    picture(tmp_path / "out" / "drawn" / "a.jpg")
    for _ in range(2):
        assert [(e.name, e.id) for e in list_images(tmp_path).entries] == [("b.png", None), ("test/a.jpg", None)]
        put(tmp_path / "broken.json", "{")
    assert [entry.name for entry in list_images(tmp_path / "test" / "a.jpg").entries] == ["a.jpg"]


def test_coco_file_lists_its_ids_and_its_missing_images(tmp_path):
    picture(tmp_path / "images" / "b.jpg")
    document = coco({"b.jpg": [("cat", BOX)], "a.jpg": []})
    for keys in (document, ("images", "categories")):
        found = list_images(put(tmp_path / "labels.json", {key: document[key] for key in keys}))
        assert [(e.path, e.name, e.id) for e in found.entries] == [
            (tmp_path / "images/b.jpg", "b.jpg", 0),
            (tmp_path / "a.jpg", "a.jpg", 1),
        ]
        assert found.category_ids == {"cat": 0}


def test_empty_folder_lists_nothing(tmp_path):
    with pytest.raises(RareboxError, match="holds no images"):
        list_images(tmp_path)
