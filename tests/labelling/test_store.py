import errno
import json
import shutil

import pytest
from colour_model import BERRIES, LEAF, ColourModel, draw_scenes
from PIL import Image

import rarebox
from rarebox import RareboxError
from rarebox.data.formats import labelme
from rarebox.data.loading.load import load_dataset
from rarebox.labelling.exports import export_labels


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_coco(path, names, size_wh=(400, 300), bbox=(40, 180, 100, 60)):
    images = [{"id": n, "file_name": name, "width": size_wh[0], "height": size_wh[1]} for n, name in enumerate(names)]
    boxes = [{"id": n + 1, "image_id": n, "category_id": 1, "bbox": bbox, "iscrowd": n == 1} for n in range(len(names))]
    path.write_text(json.dumps({"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "leaf"}]}))
    return path


def test_nothing_is_written_among_the_images(photos, reopen):
    before = contents(photos)
    reopen().set_boxes("0.png", [LEAF], ["leaf"])
    with pytest.raises(RareboxError, match="nothing is written among your images"):
        rarebox.Project(photos, photos / "project")
    assert contents(photos) == before


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("notes.txt", "mine", "already holds something"),
        ("project.json", "{}", "not a Rarebox project"),
        ("project.json", '{"rarebox_project": 2}', "Upgrade rarebox"),
        ("project.json", '{"rarebox_project": 1, "classes": 3}', "damaged"),
    ],
)
def test_a_folder_that_is_not_a_sound_project_is_left_alone(reopen, tmp_path, name, text, message):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / name).write_text(text)
    with pytest.raises(RareboxError, match=message):
        reopen()
    assert contents(tmp_path / "project") == {tmp_path / "project" / name: text.encode()}


def test_a_full_disk_in_the_middle_of_a_rename_changes_no_file(project, monkeypatch):
    for number in range(3):
        project.set_boxes(f"{number}.png", [LEAF], ["leaf"])
    before, write, room = contents(project.store.folder), labelme.write, iter([True, True, False])

    def write_until_full(path, *arguments, **options):
        if not next(room):
            path.write_text("{")
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, *arguments, **options)

    monkeypatch.setattr(labelme, "write", write_until_full)
    with pytest.raises(RareboxError, match="No space left"):
        project.editor.rename_class("leaf", "blade")
    assert contents(project.store.folder) == before and project.classes == ["leaf"]


def test_labels_follow_images_that_were_moved_or_renamed(project, photos, reopen, tmp_path):
    project.set_boxes("0.png", [LEAF], ["leaf"])
    project.set_boxes("1.png", [BERRIES[0]], ["berry"])
    moved = photos.rename(tmp_path / "elsewhere")
    (moved / "day 1").mkdir()
    (moved / "1.png").rename(moved / "day 1" / "renamed.png")
    again = reopen(moved)
    assert again.boxes("0.png").labels == ("leaf",) and again.boxes("day 1/renamed.png").labels == ("berry",)
    assert "found again" in again.store.notices[0] and not reopen(moved).store.notices
    assert {sample.path for sample in load_dataset(again).samples} == {moved / "0.png", moved / "day 1/renamed.png"}


def test_another_image_of_the_same_name_does_not_get_the_labels(project, photos, reopen, tmp_path):
    project.set_boxes("0.png", [LEAF], ["leaf"])
    other = tmp_path / "other"
    other.mkdir()
    shutil.copy(photos / "1.png", other / "0.png")
    again = reopen(other)
    assert len(again.boxes("0.png")) == 0 and "labels are kept" in again.store.notices[0]
    again.set_boxes("0.png", [BERRIES[0]], ["berry"])
    assert reopen().boxes("0.png").labels == ("leaf",) and reopen(other).boxes("0.png").labels == ("berry",)


def test_missing_damaged_and_resized_images_keep_their_labels(project, photos, reopen):
    for number in range(3):
        project.set_boxes(f"{number}.png", [LEAF], ["leaf"])
    originals, labels = contents(photos), contents(project.store.folder / "labels")
    (photos / "0.png").unlink()
    (photos / "1.png").write_bytes(b"junk")
    Image.new("RGB", (20, 20)).save(photos / "2.png")
    again = reopen()
    again.learn()
    for name, message in {"0.png": "no longer", "1.png": "not an image", "2.png": "labels are for 400x300"}.items():
        with pytest.raises(RareboxError, match=message):
            again.set_boxes(name, [], [])
    assert again.next_image() == photos / "3.png" and contents(project.store.folder / "labels") == labels
    for path, content in originals.items():
        path.write_bytes(content)
    assert [len(reopen().boxes(f"{number}.png")) for number in range(3)] == [1, 1, 1]


def test_added_images_are_announced_and_those_of_one_name_stay_apart(project, photos, reopen):
    project.set_boxes("0.png", [LEAF], ["leaf"])
    draw_scenes(photos / "more", 1)
    again = reopen()
    assert again.store.notices == ["New images since the last look: 1."]
    again.set_boxes("more/0.png", [BERRIES[0]], ["berry"])
    assert [reopen().boxes(name).labels for name in ("0.png", "more/0.png")] == [("leaf",), ("berry",)]


def test_a_damaged_label_file_is_named_and_never_overwritten(project, reopen):
    project.set_boxes("0.png", [LEAF], ["leaf"])
    file = project.store.folder / "labels" / "0.json"
    file.write_text('{"shapes": [')
    again = reopen()
    again.set_boxes("0.png", [BERRIES[0]], ["berry"])
    assert str(file) in again.store.notices[0] and file.read_text() == '{"shapes": ['


def test_what_another_program_saved_is_read_and_not_undone(project, reopen):
    other = reopen()
    project.set_boxes("0.png", [LEAF], ["leaf"])
    other.set_boxes("0.png", [BERRIES[0], BERRIES[1]], ["berry"] * 2)
    assert project.boxes("0.png").labels == ("berry", "berry")
    with pytest.raises(RareboxError, match="another program"):
        project.editor.undo()
    assert load_dataset(project).box_counts() == {"berry": 2}


def test_imported_labels_train_as_their_source_does_and_stay_deleted(photos, reopen):
    source = write_coco(photos / "labels.json", ["0.png", "1.png", "2.png"])
    project = reopen()
    for copied, original in zip(load_dataset(project).samples, load_dataset(source).samples, strict=True):
        assert list(copied.objects()) == list(original.objects()) and copied.path == original.path
        assert (copied.labelled, copied.complete, copied.not_exhaustive) == (original.labelled, set(), set())
    project.set_boxes("0.png", [], [], complete=False)
    assert len(reopen().boxes("0.png")) == 0 and len(project.images) == 4


def test_imported_boxes_on_stored_pixels_are_turned_upright(tmp_path, reopen):
    (tmp_path / "phone").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 20)).save(tmp_path / "phone" / "a.jpg", exif=exif)
    project = reopen(write_coco(tmp_path / "phone" / "labels.json", ["a.jpg"], (40, 20), (0, 0, 10, 5)))
    assert project.boxes("a.jpg").boxes.tolist() == [[15, 0, 20, 10]]


def test_held_out_splits_are_shown_but_never_learned_from(tmp_path):
    for split in ("train", "test"):
        write_coco(draw_scenes(tmp_path / "data" / split, 1) / "labels.json", ["0.png"])
    Image.new("RGB", (400, 300)).save(tmp_path / "data" / "test" / "0.png")
    project = rarebox.Project(tmp_path / "data", tmp_path / "project", learner=ColourModel)
    project.learn()
    assert project.boxes("test/0.png").labels == ("leaf",)
    trained_on = [tmp_path / "data" / "train" / "0.png"]
    assert [*project.assistant.model.labels] == [sample.path for sample in load_dataset(project).samples] == trained_on
    exported = export_labels(project.store, "voc", only_complete=True)
    assert exported.images == 2 and len(load_dataset(exported.folder).samples) == 1


@pytest.mark.parametrize("format", ["coco", "yolo", "voc", "cvat", "labelme"])
def test_exports_read_back_and_do_not_join_the_project_s_data(project, format):
    project.set_boxes("0.png", [BERRIES[0], LEAF], ["<b>x</b>", "=1+1"])
    project.set_boxes("1.png", [LEAF], ["=1+1"], complete=False)
    complete, everything = (export_labels(project.store, format, only_complete=only) for only in (True, False))
    assert load_dataset(complete.folder).box_counts() == {"<b>x</b>": 1, "=1+1": 1}
    assert load_dataset(everything.folder).samples[1].not_exhaustive == {"<b>x</b>", "=1+1"}
    assert len(load_dataset(project).samples) == 2
