import csv
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from marker import contents, counting_model, marker_model, picture, records, saved
from PIL import ExifTags, Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import rarebox
from rarebox import RareboxError
from rarebox.cli import main
from rarebox.data.loading.load import load_dataset
from rarebox.inference.predictor import Model

HOSTILE = ["<b>x</b> & [red]", "=1+1, ../a/b: 'é' #"]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def coco_file(path, images, categories):
    listed = [{"id": key, "file_name": name, "width": 200, "height": 100} for key, name in images.items()]
    named = [{"id": key, "name": name} for key, name in categories.items()]
    path.write_text(json.dumps({"images": listed, "categories": named, "annotations": []}))
    return path


def test_a_folder_gives_records_and_drawn_copies(tmp_path):
    saved(tmp_path / "in" / "a.png")
    saved(tmp_path / "in" / "deep" / "A.PNG", picture(red=None))
    result = rarebox.predict(marker_model(), tmp_path / "in", out=tmp_path / "out")
    assert (result.images, result.boxes, result.failures) == (2, {"red": 1}, [])
    record = {"image_id": 1, "category_id": 1, "bbox": [20, 30, 40, 50], "score": 0.9}
    assert records(tmp_path / "out") == [record | {"file_name": "a.png", "category": "red"}]
    assert names(tmp_path / "out" / "drawn") == ["A-2.jpg", "a.jpg"]
    rarebox.predict(marker_model(), tmp_path / "in", out=tmp_path / "plain", draw=False)
    assert names(tmp_path / "plain") == [".rarebox", ".rarebox-journal", "counts.csv", "detections.json"]


@pytest.mark.parametrize("ids", [(0, 10**15), ("left", "7")])
def test_a_coco_source_keeps_its_ids(tmp_path, ids):
    for name in "ab":
        saved(tmp_path / "in" / f"{name}.png", picture(blue=(100, 10, 150, 50)))
    source = coco_file(tmp_path / "in" / "x.json", {ids[0]: "a.png", ids[1]: "b.png"}, {0: "Red ", 40: "other"})
    rarebox.predict(marker_model(), source, out=tmp_path / "out", min_score=0, format="coco")
    labels = json.loads((tmp_path / "out" / "annotations.json").read_text())
    for written in (records(tmp_path / "out"), labels["annotations"]):
        assert [(r["image_id"], r["category_id"]) for r in written] == [(i, c) for i in ids for c in (0, 41)]
    assert [image["id"] for image in labels["images"]] == list(ids)


def test_an_image_beside_a_coco_file_gets_an_id_of_its_own(tmp_path):
    for name in "abc":
        saved(tmp_path / "in" / f"{name}.png")
    coco_file(tmp_path / "in" / "x.json", {1: "b.png", 2: "c.png"}, {1: "red"})
    rarebox.predict(marker_model(), tmp_path / "in", out=tmp_path / "out", draw=False)
    assert {r["file_name"]: r["image_id"] for r in records(tmp_path / "out")} == {"a.png": 3, "b.png": 1, "c.png": 2}


def test_two_sources_with_one_name_stay_apart(tmp_path):
    one, other = saved(tmp_path / "x" / "a.png"), saved(tmp_path / "y" / "a.png")
    rarebox.predict(marker_model(), one, [other, one.parent], out=tmp_path / "out")
    assert [(r["image_id"], r["file_name"]) for r in records(tmp_path / "out")] == [(1, str(one)), (2, str(other))]


@pytest.mark.parametrize("format", ["coco", "yolo", "voc", "labelme", "cvat"])
def test_labels_read_back_to_the_same_boxes(tmp_path, format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    both = picture((333, 171), blue=(101, 11, 150, 53))
    saved(tmp_path / "in" / "turned.png", both.transpose(Image.Transpose.ROTATE_90), exif=exif)
    for name in ("test/a.png", "a.bmp", "classes.png", "<i>[red] é.png", "x" * 240 + ".png"):
        saved(tmp_path / "in" / name, both)
    saved(tmp_path / "in" / "empty.png", picture(red=None))
    model = marker_model(HOSTILE)
    rarebox.predict(model, tmp_path / "in", out=tmp_path / "out", min_score=0, format=format)

    expected, dataset = model.detect(both, min_score=0)[0], load_dataset(tmp_path / "out")
    assert sorted(len(sample.labels) for sample in dataset.samples) == [0, *[2] * 6]
    for sample in filter(lambda sample: sample.labels, dataset.samples):
        assert (sample.labels, sample.size_wh) == (tuple(HOSTILE), (333, 171))
        np.testing.assert_allclose(sample.boxes, expected.boxes, atol=0.01)
        assert sample.not_exhaustive == set(HOSTILE) and not sample.rejected
    assert names(tmp_path) == ["in", "out"]


def test_images_of_any_shape_and_name_are_drawn(tmp_path):
    sizes = {"dot": (1, 1), "line": (70_000, 1), "pole": (2, 3000), "new\nline": (9, 9), "\udcff": (8, 8)}
    for name, size in sizes.items():
        saved(tmp_path / "in" / f"{name}.png", Image.new("RGB", size, "red"))
    saved(tmp_path / "in" / "deep.png", Image.new("I;16", (7, 7), 40_000))
    rarebox.predict(marker_model(HOSTILE), tmp_path / "in", out=tmp_path / "out")
    found = {record["file_name"]: record["bbox"] for record in records(tmp_path / "out")}
    assert found == {f"{name}.png": [0, 0, *size] for name, size in sizes.items()}
    drawn = [Image.open(path).size for path in (tmp_path / "out" / "drawn").iterdir()]
    assert sorted(drawn) == sorted([(7, 7), *sizes.values()])


def test_unreadable_images_are_named_and_the_rest_go_on(tmp_path, monkeypatch, capsys):
    whole = saved(tmp_path / "good.jpg").read_bytes()
    (tmp_path / "cut.jpg").write_bytes(whole[:-200])
    (tmp_path / "text.jpg").write_text("no image")
    bad = ["cut.jpg", "gone.jpg", "text.jpg", "long" * 100 + ".jpg", "nul\0.jpg"]
    source = coco_file(tmp_path / "x.json", dict(enumerate([*bad, "good.jpg"])), {})
    monkeypatch.setattr("rarebox.commands.load.load", lambda _: marker_model(["[red]\x1b[2J", "b"]))
    with pytest.raises(SystemExit, match="1"):
        main(["predict", "model", str(source), "--out", str(tmp_path / "out"), "--format", "yolo"])
    shown = capsys.readouterr()
    assert all(name[:3] in shown.err for name in bad) and "5 files could not be read" in shown.err
    assert "[red]\\x1b[2J" in shown.out and "1 box in 1 image." in shown.out
    assert [record["image_id"] for record in records(tmp_path / "out")] == [5]

    with pytest.raises(RareboxError, match=r"Nothing could be read.*cut\.jpg"):
        rarebox.predict(marker_model(), tmp_path / "cut.jpg", out=tmp_path / "none", format="yolo")
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize("format", [None, "coco", "labelme"])
def test_the_same_command_again_is_finished_even_inside_its_source(tmp_path, caplog, format):
    saved(tmp_path / "a.png")
    first = rarebox.predict(marker_model(), tmp_path, out=tmp_path / "out", format=format)
    before = contents(tmp_path)
    with caplog.at_level("INFO", "rarebox"):
        assert rarebox.predict(marker_model(), tmp_path, out=tmp_path / "out", format=format) == first
    assert "finished already" in caplog.text and contents(tmp_path) == before


def test_out_destroys_nothing(tmp_path):
    image, out = saved(tmp_path / "in" / "a.png"), tmp_path / "out"
    rarebox.predict(marker_model(), image, out=out)
    other = saved(tmp_path / "in" / "b.png")
    before = contents(tmp_path)
    for model, source, options, words in [
        (marker_model(), image, {"out": out, "min_score": 0.1}, "differs in min_score"),
        (marker_model(long_side=100), image, {"out": out}, "differs in .*model"),
        (marker_model(), other, {"out": out}, "not in the sources, such as .*a.png"),
        (marker_model(), image, {"out": image.parent}, "already holds something"),
        (marker_model(), image, {"out": other}, "already holds something"),
        (marker_model(), image, {"out": other / "under"}, "cannot be written"),
    ]:
        with pytest.raises(RareboxError, match=words):
            rarebox.predict(model, source, **options)
    assert contents(tmp_path) == before


def test_a_large_folder_is_never_held_in_memory(tmp_path):
    for number in range(80):
        saved(tmp_path / "in" / f"{number}.png", picture((201, 103)))
    model, alive = counting_model((201, 103), 50)
    rarebox.predict(model, tmp_path / "in", out=tmp_path / "out", format="coco")
    assert 0 < alive[0] < 30


def test_eval_of_the_detections_agrees_with_eval_of_the_model_and_pycocotools(tmp_path, tiny_model, scenes):
    model = rarebox.load(tiny_model)
    rarebox.predict(model, scenes.test, out=tmp_path / "out", min_score=0, draw=False)
    direct, from_file = (rarebox.eval(subject, scenes.test).to_dict()["all"] for subject in (model, tmp_path / "out"))
    truth = COCO(scenes.test)
    reference = COCOeval(truth, truth.loadRes(str(tmp_path / "out" / "detections.json")), "bbox")
    reference.evaluate(), reference.accumulate(), reference.summarize()
    assert direct["AP50"] > 1
    for scores in (direct, from_file):
        assert [scores["AP"], scores["AP50"], scores["AP75"]] == pytest.approx(100 * reference.stats[:3], abs=0.01)


def table(path):
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")  # without which Excel misreads UTF-8
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def watched(stop_after=None):
    """Return the marker model, and a list that gets an item for each image that it looks at."""
    seen, plain = [], marker_model()

    def network(batch):
        if len(seen) == stop_after:
            raise KeyboardInterrupt
        seen.append(1)
        return plain.network(batch)

    return Model(plain.card, network), seen


def visible(folder):
    return {name: content for name, content in contents(folder).items() if not name.startswith(".")}


def test_counts_have_a_row_for_every_image_and_names_stay_text(tmp_path):
    saved(tmp_path / "in" / "-é, b.png")
    saved(tmp_path / "in" / "none.png", picture(red=None))
    model = marker_model(["=1+1", "file_name"])
    result = rarebox.predict(model, tmp_path / "in", out=tmp_path / "out", format="csv")
    assert table(tmp_path / "out" / "counts.csv") == [
        ["file_name", "'=1+1", "file_name (class)"],
        ["'-é, b.png", "1", "0"],
        ["none.png", "0", "0"],
    ]
    assert result.counts == {"-é, b.png": {"=1+1": 1, "file_name": 0}, "none.png": {"=1+1": 0, "file_name": 0}}
    assert table(tmp_path / "out" / "detections.csv") == [
        ["file_name", "class", "score", "xmin", "ymin", "xmax", "ymax"],
        ["'-é, b.png", "'=1+1", "0.9", "20.0", "30.0", "60.0", "80.0"],
    ]
    model.detect(tmp_path / "in" / "-é, b.png")[0].to_csv(tmp_path / "own.csv")
    assert table(tmp_path / "own.csv") == table(tmp_path / "out" / "detections.csv")


@pytest.mark.parametrize(
    ("options", "counts"),
    [(["blue=0.3"], ["1", "1"]), (["0.95"], ["0", "0"]), (["0.95", "--min-score", "Blue=0.1"], ["0", "1"])],
)
def test_the_command_takes_thresholds_by_class(tmp_path, monkeypatch, capsys, options, counts):
    image = saved(tmp_path / "a.png", picture(blue=(100, 10, 150, 50)))
    monkeypatch.setattr("rarebox.commands.load.load", lambda _: marker_model())
    with pytest.raises(SystemExit, match="0"):
        main(["predict", "model", "--min-score", *options, str(image), "--out", str(tmp_path / "out")])
    assert table(tmp_path / "out" / "counts.csv")[1] == ["a.png", *counts]
    assert ("warning: Counts may be too low" in capsys.readouterr().err) == (counts[1] == "1")


@pytest.mark.parametrize("format", [None, "coco", "yolo"])
def test_only_new_and_changed_images_are_done_and_the_result_is_that_of_a_fresh_run(tmp_path, format):
    for name in "bcd":
        saved(tmp_path / "in" / f"{name}.png")
    (model, seen), out = watched(), tmp_path / "in" / "out"
    rarebox.predict(model, tmp_path / "in", out=out, format=format)
    saved(tmp_path / "in" / "a.png", picture(red=(1, 2, 30, 40)))
    saved(tmp_path / "in" / "c.png", picture(red=None))
    result = rarebox.predict(model, tmp_path / "in", out=out, format=format)
    assert len(seen) == 3 + 2
    out.rename(tmp_path / "out")
    assert result == rarebox.predict(marker_model(), tmp_path / "in", out=tmp_path / "fresh", format=format)
    assert visible(tmp_path / "out") == visible(tmp_path / "fresh")


def test_corrected_labels_stay_with_their_images_when_more_come(tmp_path):
    saved(tmp_path / "in" / "z" / "a.png")
    run = lambda **more: rarebox.predict(marker_model(), tmp_path / "in", out=tmp_path / "out", format="voc", **more)  # noqa: E731
    run()
    (label := tmp_path / "out/images/a.xml").write_text("corrected")
    saved(tmp_path / "in" / "b" / "a.png", picture(red=None))
    run()
    assert label.read_text() == "corrected" and "<object>" not in label.with_name("a-2.xml").read_text()
    before = contents(tmp_path)
    with pytest.raises(RareboxError, match=r"a\.xml: has changed since Rarebox wrote it"):
        run(min_score=0.7, overwrite=True)
    assert contents(tmp_path) == before


def test_dropping_the_results_of_removed_images_takes_overwrite(tmp_path):
    first, _ = (saved(tmp_path / "in" / name) for name in ("a.png", "b.png"))
    rarebox.predict(marker_model(), tmp_path / "in", out=tmp_path / "out")
    first.unlink()
    with pytest.raises(RareboxError, match="add --overwrite"):
        rarebox.predict(marker_model(), tmp_path / "in", out=tmp_path / "out")
    rarebox.predict(marker_model(), tmp_path / "in", out=tmp_path / "out", overwrite=True)
    assert sorted(visible(tmp_path / "out")) == ["counts.csv", "detections.json", "drawn/b.jpg"]


KILLED = """
import os, sys, rarebox
from marker import marker_model
model, calls = marker_model(), iter(range(4))
network = model.network
model.network = lambda batch: os._exit(9) if next(calls, None) is None else network(batch)
rarebox.predict(model, sys.argv[1], out=sys.argv[2], format="coco")
"""


def test_a_killed_run_continues_and_leaves_nothing_behind(tmp_path):
    for number in range(6):
        saved(tmp_path / "in" / f"{number}.png", picture(red=(number, 0, 50, 50)))
    command = [sys.executable, "-c", KILLED, tmp_path / "in", tmp_path / "out"]
    assert subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}).returncode == 9
    model, seen = watched()
    rarebox.predict(model, tmp_path / "in", out=tmp_path / "out", format="coco")
    rarebox.predict(marker_model(), tmp_path / "in", out=tmp_path / "fresh", format="coco")
    assert len(seen) == 2 and visible(tmp_path / "out") == visible(tmp_path / "fresh")
    assert names(tmp_path / "out") == names(tmp_path / "fresh") and names(tmp_path) == ["fresh", "in", "out"]


def test_overwrite_keeps_the_old_result_until_the_new_is_complete_and_the_users_files_always(tmp_path):
    for name in "abc":
        saved(tmp_path / "in" / f"{name}.png")
    rarebox.predict(marker_model(), tmp_path / "in", out=(out := tmp_path / "out"), format="yolo")
    (out / "drawn" / "notes.txt").write_text("mine")
    before, options = visible(out), {"out": out, "min_score": 0.95, "draw": False, "overwrite": True}
    with pytest.raises(KeyboardInterrupt):
        rarebox.predict(watched(stop_after=2)[0], tmp_path / "in", **options)
    assert visible(out) == before
    model, seen = watched()
    rarebox.predict(model, tmp_path / "in", **options)
    assert len(seen) == 1 and records(out) == []
    assert (
        sorted(visible(out)) == ["counts.csv", "detections.json", "drawn/notes.txt"] and not (out / "labels").exists()
    )


@pytest.mark.parametrize("lost", ["detections.json", "counts.csv", "drawn/a.jpg", ".rarebox-journal"])
def test_a_result_that_lacks_a_file_is_not_finished(tmp_path, lost):
    rarebox.predict(marker_model(), saved(tmp_path / "a.png"), out=tmp_path / "out")
    before = visible(tmp_path / "out")
    (tmp_path / "out" / lost).unlink()
    rarebox.predict(marker_model(), tmp_path / "a.png", out=tmp_path / "out")
    assert visible(tmp_path / "out") == before and (tmp_path / "out" / lost).exists()


def test_a_wrong_format_or_an_unwritable_out_is_refused_before_the_work(tmp_path):
    (model, seen), image = watched(), saved(tmp_path / "a.png")
    for options, words in (({"out": tmp_path / "o", "format": "xls"}, "one of"), ({"out": image / "o"}, "be written")):
        with pytest.raises(RareboxError, match=words):
            rarebox.predict(model, image, **options)
    assert not seen
