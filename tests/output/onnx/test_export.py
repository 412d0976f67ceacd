import copy
import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from output.onnx.runtimes import on_onnxruntime, on_openvino
from PIL import Image

import rarebox
from rarebox import RareboxError
from rarebox.cli import main
from rarebox.config.model_card import read_card
from rarebox.data.synthetic import write_scenes
from rarebox.files.atomic import atomic_file
from rarebox.inference.torch_backend import as_model
from rarebox.model.device import full_precision
from rarebox.model.serialization import load_detector
from rarebox.output.onnx import trace
from rarebox.output.onnx.prepost import wrap
from rarebox.output.onnx.verify import matched_fraction, verify_export

DOCS = Path(__file__).parents[3] / "docs" / "export.md"


@pytest.fixture(scope="module")
def exported(tmp_path_factory, scenes, tiny):
    """One export with every optional part, since each takes long: two heads, a refiner and a class from `add`."""
    folder, traces, original = tmp_path_factory.mktemp("exported"), [], trace._export
    rarebox.train(scenes.base, scenes.shots, out=folder / "first", method="retentive", **tiny | {"refiner": "auto"})
    gears = write_scenes(folder / "gears.json", [["gear"]] * 4, ["gear"], 112)
    rarebox.add(folder / "first", gears, out=folder / "model", effort=0.2)
    card = json.loads((folder / "model" / "model.json").read_text())
    card["thresholds"] = {"disc": 0.05, "star": 0.1, "triangle": 0.02, "gear": 0.15}
    (folder / "model" / "model.json").write_text(json.dumps(card))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trace, "_export", lambda *given: traces.append(original(*given)) or copy.deepcopy(traces[-1]))
        file = rarebox.export(folder / "model", out=folder / "model.onnx")
    photo = Image.open(scenes.test.parent / "test" / "test-000.png").resize((301, 187))
    return SimpleNamespace(
        file=file, model=folder / "model", other=folder / "first", refiner=traces[0], traced=traces[1], photo=photo
    )


def assert_finds_the_same(file, folder, images):
    """The file alone, against the model with Pillow's resizing."""
    session, model = onnxruntime.InferenceSession(file), rarebox.load(folder)
    for image in images:
        with full_precision():
            (expected,) = model.detect(image, min_score=0)
        boxes, scores, classes = session.run(["all_boxes", "all_scores", "all_classes"], {"image": np.asarray(image)})
        assert len(expected) or image.size == (1, 1)
        for box, score, label in expected.best(3):
            same = (np.abs(boxes - box).max(axis=1) < 0.02 * max(image.size)) & np.isclose(scores, score, rtol=0.1)
            assert model.classes.index(label) in classes[same]


def test_the_file_takes_any_size_and_gives_boxes_on_that_image(exported):
    sizes = [(301, 187), (96, 96), (700, 1300), (41, 57), (900, 30), (1, 1)]
    assert_finds_the_same(exported.file, exported.model, [exported.photo.resize(size) for size in sizes])


@pytest.mark.slow
def test_the_paper_preset_exports_quietly(tmp_path, scenes, random_backbone, capfd):
    config = {"steps": 1, "batch_size": 1, "min_score": 0.01}
    options = {"preset": "paper", "method": "joint", "backbone": random_backbone("test_resnet"), "image_size": 96}
    rarebox.train(scenes.shots, out=tmp_path / "model", config=config, **options)
    capfd.readouterr()
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(tmp_path / "model"), "--out", str(tmp_path / "paper.onnx")])
    shown = capfd.readouterr()
    assert shown.out.startswith("The exported model is") and len((shown.out + shown.err).splitlines()) == 3
    photo = Image.open(scenes.test.parent / "test" / "test-000.png")
    assert_finds_the_same(tmp_path / "paper.onnx", tmp_path / "model", [photo.resize((201, 150))])
    ours, theirs = (runtime(tmp_path / "paper.onnx")(photo)[4] for runtime in (on_onnxruntime, on_openvino))
    assert theirs[:5] == pytest.approx(ours[:5], rel=0.02)


def test_the_file_is_standard_and_names_no_path_of_this_computer(exported):
    onnx.checker.check_model(exported.file)
    assert {node.domain for node in onnx.load(exported.file).graph.node} == {""}
    options = [option for node in onnx.load(exported.file).graph.node for option in node.attribute]
    assert not any(option.i for option in options if option.name == "antialias")
    assert not re.search(rb"site-packages|rarebox/model", exported.file.read_bytes())


def test_openvino_finds_what_onnxruntime_finds(exported):
    runs = [runtime(exported.file) for runtime in (on_onnxruntime, on_openvino)]
    for size in [(301, 187), (41, 57)]:
        (boxes, scores, classes), other = (run(exported.photo.resize(size))[3:] for run in runs)
        assert scores[4] > 0 and classes[:5].tolist() == other[2][:5].tolist()
        np.testing.assert_allclose(other[0][:5], boxes[:5], atol=0.5)
        np.testing.assert_allclose(other[1][:5], scores[:5], rtol=0.02)


def test_the_file_of_a_model_that_works_in_tiles_gives_its_result_alone(exported, tmp_path):
    card, detector = load_detector(exported.model)
    card = replace(card, settings=card.settings | {"tile": 96}, untiled=["triangle"])
    (file := tmp_path / "tiled.onnx").write_bytes(wrap(exported.traced, exported.refiner, card).SerializeToString())
    verify_export(file, card, detector, exported.model)
    with full_precision():
        (expected,) = as_model(card, detector).detect(exported.photo)
    for runtime in (on_onnxruntime, on_openvino):
        boxes, scores, classes, *_ = runtime(file)(exported.photo)
        found = rarebox.Detections(boxes, scores, [card.classes[number] for number in classes])
        assert len(found) == pytest.approx(len(expected), rel=0.1) and len(found) > 5
        assert matched_fraction(expected, found, 0.9) >= 0.9


def test_overwrite_replaces_an_earlier_export_and_clears_the_leftovers_of_a_kill(exported, tmp_path, monkeypatch):
    card = replace(read_card(exported.model), run={})
    (file := tmp_path / "a.onnx").write_bytes(wrap(exported.traced, exported.refiner, card).SerializeToString())
    (tmp_path / "notes.onnx").write_text("mine")
    killed = atomic_file(file)
    killed.__enter__().touch()
    monkeypatch.setattr(trace, "trace", lambda *_: exported.traced)
    monkeypatch.setattr(trace, "trace_refiner", lambda _: exported.refiner)
    rarebox.export(exported.model, out=file, overwrite=True)
    assert rarebox.load(file).card == read_card(exported.model) and len(list(tmp_path.iterdir())) == 2
    with pytest.raises(RareboxError, match="is left as it is"):
        rarebox.export(exported.model, out=tmp_path / "notes.onnx", overwrite=True)


def test_thresholds_apply_inside_the_file(exported):
    session, card = onnxruntime.InferenceSession(exported.file), rarebox.load(exported.model).card
    facts = session.get_modelmeta().custom_metadata_map
    assert (json.loads(facts["classes"]), json.loads(facts["thresholds"])) == (card.classes, card.thresholds)
    *kept, boxes, scores, classes = session.run(None, {"image": np.asarray(exported.photo)})
    reach = scores >= [card.thresholds[card.classes[number]] for number in classes]
    assert 0 < reach.sum() < (scores > 0).sum()
    assert all(np.array_equal(part, whole[reach]) for part, whole in zip(kept, (boxes, scores, classes), strict=True))


def test_it_scores_within_one_ap_of_the_folder(exported, scenes):
    file, folder = (rarebox.eval(model, scenes.test).to_dict()["all"] for model in (exported.file, exported.model))
    assert folder["AP50"] > 1 and file["AP"] == pytest.approx(folder["AP"], abs=1)


def python_without(packages, code, folder):
    blocked = f"import sys; sys.modules.update(dict.fromkeys({packages!r}))\n"
    done = subprocess.run([sys.executable, "-c", blocked + code], cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_the_example_in_the_docs_needs_no_rarebox(exported):
    exported.photo.save(exported.file.with_name("photo.jpg"))
    example = re.search(r"```python\n(.*?)```", DOCS.read_text(), re.S)[1]
    lines = python_without(["rarebox", "torch", "onnx"], example, exported.file.parent).splitlines()
    (found,) = rarebox.load(exported.file).detect(exported.file.with_name("photo.jpg"))
    assert lines[0].split()[0] == found.labels[0]
    assert [float(word) for word in lines[0].split()[2:]] == pytest.approx(found.boxes[0], abs=3)


def test_predict_in_tiles_and_eval_need_no_torch(exported, scenes, tmp_path):
    code = f"""import rarebox
print(rarebox.predict({str(exported.file)!r}, {str(scenes.shots)!r}, out="found", tile=64, min_score=0).images)
rarebox.eval({str(exported.file)!r}, {str(scenes.test)!r})"""
    assert int(python_without(["torch", "onnx", "onnxscript"], code, tmp_path)) > 0


def test_a_file_that_finds_other_boxes_is_not_written(exported, tmp_path, monkeypatch):
    wrong = copy.deepcopy(exported.traced)
    (mean,) = (tensor for tensor in wrong.graph.initializer if tensor.name.endswith("normalise.mean"))
    mean.raw_data = np.zeros(3, np.float32).tobytes()
    monkeypatch.setattr(trace, "trace", lambda *_: wrong)
    with pytest.raises(RareboxError, match="of the same boxes on a wide image, so nothing was written"):
        rarebox.export(exported.model, out=tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_out_destroys_nothing(exported, tmp_path, caplog):
    before = exported.file.stat().st_mtime_ns
    with caplog.at_level("INFO", "rarebox"):
        assert rarebox.export(exported.model, out=exported.file) == exported.file
    assert "finished already" in caplog.text
    (tmp_path / "notes.onnx").write_text("mine")
    (tmp_path / "folder.onnx").mkdir()
    for out in (exported.file, tmp_path / "notes.onnx", tmp_path / "folder.onnx"):
        with pytest.raises(RareboxError, match=r"is left as it is|must be a file"):
            rarebox.export(exported.other, out=out)
    with pytest.raises(RareboxError, match=r"must end in \.onnx"):
        rarebox.export(exported.model, out=tmp_path / "model.pt")
    assert exported.file.stat().st_mtime_ns == before and (tmp_path / "notes.onnx").read_text() == "mine"


def test_other_files_are_refused_in_one_line(exported, tmp_path, capfd):
    stranger = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 18]> g (float[1] x) => (float[1] y) {y = Relu(x)}'
    )
    for content, words in [
        (b"", "cannot be read as an ONNX model"),
        (exported.file.read_bytes()[:50_000], "cannot be read as an ONNX model"),
        (stranger.SerializeToString(), "not one that `rarebox export` wrote"),
    ]:
        (tmp_path / "x.onnx").write_bytes(content)
        with pytest.raises(RareboxError, match=rf"^\S*x\.onnx: .*{words}.*\Z"):
            rarebox.load(tmp_path / "x.onnx")
    assert capfd.readouterr() == ("", "")


def test_a_missing_extra_is_one_line(exported, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for call in (lambda: rarebox.export(exported.model, out=tmp_path / "x.onnx"), lambda: rarebox.load(exported.file)):
        with pytest.raises(RareboxError, match=r"needs the package onnxruntime: pip install 'rarebox\[onnx\]'$"):
            call()
