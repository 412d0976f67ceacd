import json
import shutil
from collections import Counter
from itertools import product
from pathlib import Path

import pytest
from evaluation.made_data import StandIn, run
from PIL import Image

import rarebox
from rarebox import RareboxError
from rarebox.config.methods import stages_of
from rarebox.config.settings import settings_from
from rarebox.data.loading.load import load_dataset
from rarebox.evaluation.protocols import coco, voc
from rarebox.evaluation.protocols.common import base_samples
from rarebox.evaluation.protocols.table import RunResult, summarise

BOXES = [(0, 0, 4, 4), (10, 10, 14, 14), (20, 20, 24, 24)]


def put(path, content=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if content is None:
        Image.new("RGB", (32, 32), tuple(path.name.encode()[-7:-4])).save(path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content))


@pytest.fixture
def trained(monkeypatch):
    """Stand in for training, and list its calls. Seed 0's model finds a bird and a cat, and seed 1's a cat."""
    calls = []

    def train(*data, out, **options):
        calls.append(options | {"data": [load_dataset(source) for source in data]})
        put(out / "seed", str(options["seed"]))

    def load(model):
        rows = [("bird", BOXES[0], 1), ("cat", BOXES[1], 1)][int((model / "seed").read_text()) :]
        return StandIn(rows, {"bird": 1, "cat": 99})

    monkeypatch.setattr("rarebox.commands.benchmark.train", train)
    monkeypatch.setattr("rarebox.commands.benchmark.load", load)
    return calls


@pytest.fixture
def voc_root(tmp_path):
    root = tmp_path / "root"
    parts = {
        ("VOC2007", "test"): {"000001": ["bird", "cat", "bird"]},
        ("VOC2007", "trainval"): {f"00010{n}": [name] * 3 for n, name in enumerate(voc.NOVEL[1])},
        ("VOC2012", "trainval"): {"2008_000200": ["bird", "cat", "cat"]},
    }
    for (year, part), images in parts.items():
        put(root / f"VOCdevkit/{year}/ImageSets/Main/{part}.txt", "\n".join(images))
        for stem, names in images.items():
            objects = "".join(
                f"<object><name>{name}</name><difficult>{int(row == 2)}</difficult><bndbox><xmin>{x0 + 1}</xmin>"
                f"<ymin>{y0 + 1}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
                for row, (name, (x0, y0, x1, y1)) in enumerate(zip(names, BOXES, strict=True))
            )
            head = f"<filename>{stem}.jpg</filename><size><width>32</width><height>32</height></size>"
            put(root / f"VOCdevkit/{year}/Annotations/{stem}.xml", f"<annotation>{head}{objects}</annotation>")
            put(root / f"VOCdevkit/{year}/JPEGImages/{stem}.jpg")
    for folder, shots, (n, name) in product(["", "seed1"], [1, 2], enumerate(voc.NOVEL[1])):
        put(root / "vocsplit" / folder / f"box_{shots}shot_{name}_train.txt", f"/else/where/00010{n}.jpg\n" * 2)
    return root


def coco_file(names, rows, file_name="COCO_val2014_{:012}.jpg", **image_fields):
    """`rows` gives the classes in each image, by its number."""
    images = [{"id": n, "file_name": file_name.format(n), "width": 32, "height": 32, **image_fields} for n in rows]
    annotations = [
        {"id": 10 * n + row, "image_id": n, "category_id": names.index(name), "bbox": [*BOXES[row][:2], 4, 4]}
        for n, labels in rows.items()
        for row, name in enumerate(labels)
    ]
    return {
        "images": images,
        "annotations": annotations,
        "categories": [{"id": i, "name": n} for i, n in enumerate(names)],
    }


def test_voc_trains_on_base_boxes_and_exactly_the_shots(voc_root, tmp_path, trained):
    (row, *_) = rarebox.benchmark("voc", voc_root, out=tmp_path / "out", shots=2, seeds=[0, 1])
    base, shots = trained[0]["data"]
    assert [(s.path.name, s.labels) for s in base.samples] == [("2008_000200.jpg", ("cat", "cat"))]
    assert base.samples[0].boxes.tolist() == [list(box) for box in BOXES[1:]]
    assert base.box_counts() == {"cat": 2}
    assert shots.box_counts() == dict.fromkeys(voc.NOVEL[1], 2)
    assert (trained[0]["preset"], trained[0]["config"]) == ("fast", {})
    # The difficult bird is no miss.
    assert row.mean == {"nAP50": 50, "bAP50": 100, "AP50": 75}
    assert row.spread["nAP50"] == pytest.approx(50 * 2**0.5)
    assert row.published == {"nAP50": 39.4}


def test_the_paper_preset_gets_the_published_schedule_under_the_users_settings(voc_root, tmp_path, trained):
    put(tmp_path / "mine.toml", "steps = 7")
    rarebox.benchmark("voc", voc_root, out=tmp_path / "o", shots=[1, 2], preset="paper", config=tmp_path / "mine.toml")
    one, two = (call["config"] for call in trained)
    assert (one["steps"], one["rate_drops"], one["short_sides"]) == (7, (0.6, 0.8), (480, 800))
    assert (one["repeat_threshold"], two["repeat_threshold"]) == (0.01, 0.05)


def test_it_continues_where_it_stopped_and_marks_what_is_published(voc_root, tmp_path, trained, capsys):
    command = ["benchmark", "voc", str(voc_root), "--out", str(tmp_path / "out"), "--shots", "1"]
    run(command)
    run([*command, "--seeds", "0", "1", "--method", "digeo", "joint"])
    assert [(call["seed"], call["method"]) for call in trained] == [
        (0, "digeo"),
        (0, "joint"),
        (1, "digeo"),
        (1, "joint"),
    ]
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "method split shots seeds nAP50 bAP50 AP50 published nAP50" in lines
    assert "digeo 1 1 2 50.0 ± 70.7 100.0 ± 0.0 75.0 ± 35.4 37.9" in lines
    assert "tfa 1 1 not run – – – 39.8" in lines
    assert "tfa: one run, on the shots of seed 0" in lines and any("defrcn: the mean over ten" in one for one in lines)


def test_out_is_refused_if_it_holds_anything_else(voc_root, tmp_path, trained):
    with pytest.raises(RareboxError, match="already holds something"):
        rarebox.benchmark("voc", voc_root, out=voc_root, shots=1)
    rarebox.benchmark("voc", voc_root, out=tmp_path / "out", shots=1)
    with pytest.raises(RareboxError, match="differs in preset"):
        rarebox.benchmark("voc", voc_root, out=tmp_path / "out", shots=1, preset="paper")


@pytest.mark.parametrize(
    "lost",
    [
        "vocsplit/seed1/box_1shot_cow_train.txt",
        "VOCdevkit/VOC2007/JPEGImages/000001.jpg",
        "VOCdevkit/VOC2012/Annotations/2008_000200.xml",
    ],
)
def test_a_missing_file_is_named_before_any_training(voc_root, tmp_path, trained, lost):
    (voc_root / lost).unlink()
    with pytest.raises(RareboxError, match=f"{lost}.*http"):
        rarebox.benchmark("voc", voc_root, out=tmp_path / "out", shots=1, seeds=[0, 1])
    assert not trained and not (tmp_path / "out").exists()


@pytest.mark.parametrize(("protocol", "wanted"), [("coco", "5k.json"), ("lvis", "lvis_v1_train.json")])
def test_an_empty_root_says_what_to_get(tmp_path, protocol, wanted):
    with pytest.raises(RareboxError, match=f"{wanted}.*cocodataset.org"):
        rarebox.benchmark(protocol, tmp_path, out=tmp_path / "out")


def test_coco_reads_its_layout_and_names_with_spaces(tmp_path, trained):
    names = ["zebra", *coco.NOVEL]
    put(tmp_path / "cocosplit/datasplit/trainvalno5k.json", coco_file(names, {1: ["zebra", "cat"], 2: ["bird"]}))
    put(tmp_path / "cocosplit/datasplit/5k.json", coco_file(names, {3: ["bird", "zebra"]}))
    for number, name in enumerate(coco.NOVEL, 10):
        rows = {100 * number + n: [name, name] for n in range(5)}
        put(tmp_path / f"cocosplit/full_box_10shot_{name}_trainval.json", coco_file(names, rows))
        for n in [1, 2, 3, *rows]:
            put(tmp_path / f"coco/{'train' if n % 2 else 'val'}2017/{n:012}.jpg")

    (row, *_) = rarebox.benchmark("coco", tmp_path, out=tmp_path / "out", shots=10, preset="paper")

    base, shots = trained[0]["data"]
    assert (len(base.samples), base.box_counts()) == (1, {"zebra": 1})
    assert shots.box_counts() == dict.fromkeys(coco.NOVEL, 10)
    assert (trained[0]["config"]["steps"], trained[0]["config"]["background_count"]) == (110_000, 10_000)
    assert (row.mean, row.published) == ({"nAP": 100, "bAP": 0, "AP": 50}, {"nAP": 10.3, "AP": 32.0})


def test_lvis_keeps_its_negative_lists_and_scores_by_frequency(tmp_path, trained):
    for part, rows in (("train", {1: ["bird"], 2: ["cat", "yak"]}), ("val", {3: ["bird", "yak"]})):
        content = coco_file(["bird", "cat", "yak"], rows, neg_category_ids=[1], not_exhaustive_category_ids=[])
        for category, frequency in zip(content["categories"], "rcf", strict=True):
            category["frequency"] = frequency
        put(tmp_path / f"lvis/lvis_v0.5_{part}.json", content)
        for number in rows:
            put(tmp_path / f"coco/{part}2017/{number:012}.jpg")

    (row,) = rarebox.benchmark("lvis", tmp_path, out=tmp_path / "out", preset="paper")

    assert trained[0]["data"][0].samples[0].absent == {"cat"}
    assert trained[0]["config"]["max_detections"] == 300
    assert row.mean == {"AP": 50, "APr": 100, "APc": None, "APf": 0}


def test_vocs_mean_is_over_all_fifteen_settings_for_each_seed():
    runs = [
        RunResult(
            split, shots, seed, "digeo", {group: {"AP50": 10 * split + 2 * seed} for group in ("novel", "base", "all")}
        )
        for split, shots, seed in product(voc.NOVEL, voc.SHOTS, [0, 1, 2])
    ]
    (row,) = [row for row in summarise("voc", runs) if row.split is None and row.seeds]
    assert (row.mean["nAP50"], row.spread["nAP50"], row.published) == (22, 2, {"nAP50": 43.9, "AP50": 71.9})
    assert all(row.split for row in summarise("voc", runs[3:]))


def test_the_standard_voc_lists_give_k_shots_beside_41084_base_boxes(real_data):
    files = sorted((real_data / "voc-boxes").glob("*.gz"))
    samples = [s for file in files for s in load_dataset(file, purpose="eval", open_images=False).samples]
    by_stem = {Path(sample.name).stem: sample for sample in samples}
    assert sum(len(sample.labels) for sample in base_samples(samples, voc.NOVEL[1])) == 41_084
    drawn = Counter()
    for shots, name in product(voc.SHOTS, {name for novel in voc.NOVEL.values() for name in novel}):
        chosen = voc.draw_shots(real_data / f"voc-shots/box_{shots}shot_{name}_train.txt", by_stem, name, shots, 0)
        assert {by_stem[stem].labels[row] for stem, row in chosen} == {name}
        drawn[shots, name] = len(set(chosen))
    assert {key: count for key, count in drawn.items() if count != key[0]} == {}


def test_real_voc_xml_is_shifted_to_count_from_zero(real_data, tmp_path):
    stems = sorted(path.stem for path in (real_data / "voc100/voc").iterdir())
    for year in ("VOC2007", "VOC2012"):
        shutil.copytree(real_data / "voc100/voc", tmp_path / year / "Annotations")
        (tmp_path / year / "JPEGImages").symlink_to(real_data / "voc100/images")
    for listing, own in (("2007/ImageSets/Main/test", stems), ("2007/ImageSets/Main/trainval", stems[:50])):
        put(tmp_path / f"VOC{listing}.txt", "\n".join(own))
    put(tmp_path / "VOC2012/ImageSets/Main/trainval.txt", "\n".join(stems[50:]))
    for name in voc.NOVEL[2]:
        put(tmp_path / f"vocsplit/box_2shot_{name}_train.txt", "\n".join(stems))

    plan = voc.plan(tmp_path, [2], [2], [0])

    assert sum(len(sample.labels) for sample in plan.test.samples) == 273
    (sample,) = [sample for sample in plan.test.samples if sample.path.stem == "2007_000032"]
    assert sample.boxes[0].tolist() == [103, 77, 375, 183]
    shots = plan.tasks[0].sources["split2-2shot-seed0.json"]()
    assert Counter(label for sample in shots for label in sample.labels) == dict.fromkeys(voc.NOVEL[2], 2)


def test_the_config_file_counts_as_it_does_in_train(voc_root, tmp_path, trained):
    put(tmp_path / "mine.toml", 'preset = "paper"\neffort = 0.5\nmethod = "joint"\nseed = 1\nimage_size = 64')
    command = ["benchmark", "voc", str(voc_root), "--shots", "1", "--config", str(tmp_path / "mine.toml")]
    run([*command, "--out", str(tmp_path / "a")])
    run([*command, "--out", str(tmp_path / "b"), "--effort", "2", "--preset", "fast", "--method", "prior"])
    asked = [[call[key] for key in ("preset", "effort", "method", "seed", "image_size")] for call in trained]
    assert asked == [["paper", 0.5, "joint", 1, 64], ["fast", 2, "prior", 1, 64]]
    assert trained[0]["config"]["steps"] == 20_000 and trained[1]["config"] == {}


def test_overwrite_replaces_a_benchmark_only_when_all_the_new_runs_are_done(voc_root, tmp_path, trained, monkeypatch):
    rarebox.benchmark("voc", voc_root, out=(out := tmp_path / "out"), shots=[1, 2])
    put(out / "data" / "notes.json", "mine")
    options = {"out": out, "shots": 1, "seeds": [0, 1], "effort": 2, "overwrite": True}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("rarebox.commands.benchmark.log.info", lambda text: 1 / (not text.startswith("Run 2")))
        rarebox.benchmark("voc", voc_root, **options)
    assert sorted(path.parent.name[:12] for path in out.glob("runs/*/scores.json")) == ["split1-1shot", "split1-2shot"]
    rarebox.benchmark("voc", voc_root, **options)
    assert [call["effort"] for call in trained] == [1, 1, 2, 2] and (out / "data" / "notes.json").exists()
    assert [path.parent.name[:12] for path in out.glob("runs/*/scores.json")] == ["split1-1shot"] * 2


def test_tfa_tunes_for_4000_steps_a_shot_on_voc(voc_root, tmp_path, trained):
    rarebox.benchmark("voc", voc_root, out=tmp_path / "out", shots=[1, 2], preset="paper", method="tfa")
    asked = [settings_from(call["config"] | {"preset": "paper", "method": "tfa"}) for call in trained]
    assert [[one.steps * stage.length for stage in stages_of(one)] for one in asked] == [[20_000, 4000], [20_000, 8000]]
