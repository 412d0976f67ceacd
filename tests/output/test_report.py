import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from evaluation.made_data import StandIn, write_scenes

import rarebox
from rarebox.output import figures

NAMES = ("<b>x</b>", r"$\frac{$", '"><img src=x>', "猫" + "long" * 30)

# Loads the report in frames of a desktop's and a phone's width, since a browser window cannot be that narrow.
FRAMES = """<iframe src="report.html" width="1280"></iframe><iframe src="report.html" width="360"></iframe>
<script>onload = () => { document.body.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(
  ({contentDocument: page}) => ({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    pictures: [...page.images].map(image => image.naturalWidth > 0 && image.src.startsWith("data:")),
    names: [...page.querySelectorAll("#classes bdi")].map(cell => cell.textContent),
    changes: [...page.querySelectorAll("#comparison tbody td:nth-of-type(3)")].map(cell => cell.textContent),
    sections: [...page.querySelectorAll("section")].map(section => section.id),
  }))) }</script>"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A stand-in model with its log and geometry, and its report against an earlier one."""
    folder = tmp_path_factory.mktemp("report")
    data, boxes = write_scenes(folder / "data", NAMES, images=2)
    (folder / "model").mkdir()
    geometry = {
        "names": [*NAMES, "background"],
        "centre_cosines": (1.25 * np.eye(5) - 0.25).tolist(),
        "feature_cosines": (0.5 * np.eye(5)).tolist(),
        "proposals_per_instance": [4, 3, 2, None],
        "prior_margins": [1, 2, 3, 4, 5],
        "learned_margins": [1, 1, 2, 3, 4],
    }
    (folder / "model/geometry.json").write_text(json.dumps(geometry))
    records = [{"stage": "prior", "step": step, "losses": {"class": loss}} for step, loss in [(1, 3), (2, 9), (2, 2)]]
    records.append({"stage": "prior", "step": 2, "val": {"base": {"AP50": 40}, "novel": {"AP50": None}}})
    (folder / "model/log.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    first, second, third, _ = NAMES
    rows = [(first, boxes[first], 0.9), (second, boxes[second], 0.8), (second, boxes[third], 0.7)]
    model = StandIn(rows, dict(zip(NAMES, (99, 5, 5, 5), strict=True)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rarebox.commands.eval.load", lambda path: model)
        rarebox.eval(folder / "model", data, report=folder / "report.html", compare=StandIn(rows[:1], {first: 99}))
    return folder


def test_class_names_stay_text(folder):
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert "<b>x</b>" not in page and "<img src=x" not in page and "<script" not in page
    assert f"{NAMES[2]}, taken for {NAMES[1]}" in html.unescape(page)


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_a_browser_shows_every_part_at_desktop_and_phone_widths(folder):
    (folder / "frames.html").write_text(FRAMES)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={folder / 'profile'}"]
    dom = subprocess.run([*command, (folder / "frames.html").as_uri()], capture_output=True, check=True, timeout=120)
    desktop, phone = json.loads(html.unescape(re.search("<body>(.*)</body>", dom.stdout.decode(), re.S)[1]))
    assert desktop == phone
    assert phone["overflow"] == 0
    assert phone["pictures"] == [True] * (4 + 2 + 2 + 4)  # misses, false alarms, training, geometry
    assert dict(zip(phone["names"], phone["changes"], strict=True)) == dict.fromkeys(NAMES, "0.0") | {
        NAMES[1]: "+100.0"
    }
    assert (
        " ".join(phone["sections"])
        == "summary comparison classes thresholds curves confusion misses false-alarms training geometry"
    )


def test_figures_show_the_models_own_numbers(folder):
    geometry, (stage,) = figures.read_geometry(folder / "model"), figures.read_log(folder / "model")
    assert [bar.get_width() for bar in figures.margins(geometry).axes[0].patches] == [1, 2, 3, 4, 5, 1, 1, 2, 3, 4]
    assert figures.centre_cosines(geometry).axes[0].images[0].get_array()[0, 1] == -0.25
    assert figures.loss_curves(stage).axes[0].lines[0].get_xydata().tolist() == [[1, 3], [2, 2]]


def test_a_damaged_geometry_file_is_named(tmp_path):
    (tmp_path / "geometry.json").write_text('{"names": ["a"]}')
    with pytest.raises(rarebox.RareboxError, match=r"geometry.json: .*centre_cosines"):
        figures.read_geometry(tmp_path)


def test_an_empty_detections_file_without_images_has_a_report_that_may_be_written_again(tmp_path):
    data, _ = write_scenes(tmp_path, images=1)
    (tmp_path / "0.png").unlink()
    (tmp_path / "d.json").write_text("[]")
    for _ in range(2):
        rarebox.eval(tmp_path / "d.json", data, report=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "2 in all. Their images were not found" in page
    assert 'id="geometry"' not in page
