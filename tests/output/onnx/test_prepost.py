"""The graph around the network, with small stand-ins for the network, on two runtimes."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from marker import marker_model
from onnx import numpy_helper, parser
from output.onnx.runtimes import on_onnxruntime, on_openvino
from PIL import Image

from rarebox.data.transforms import resized
from rarebox.inference.onnx_backend import load_onnx
from rarebox.inference.predictor import Model
from rarebox.output.onnx.prepost import wrap

HEAD = """<ir_version: 9, opset_import: ["": 18]>
g (float[1, h, w, 3] pixels, float min_score) => (float[1, m, 4] boxes, float[1, m] scores, int64[1, m] classes)"""
# Its scores are the pixels that it was given, and its boxes are the whole view.
ECHO = """<int64[2] flat = {1, -1}, int64[1] last = {2}, int64[4] xyxy = {0, 0, 2, 1}, float[4] ends = {0, 0, 1, 1}> {
    scores = Reshape (pixels, flat)
    nothing = Sub (scores, scores)
    classes = Cast <to = 7> (nothing)
    shape = Shape (pixels)
    picked = Gather (shape, xyxy)
    sides = Cast <to = 1> (picked)
    box = Mul (sides, ends)
    column = Unsqueeze (nothing, last)
    boxes = Add (column, box)
}"""
# It gives every view the same boxes, in fractions of its size, with scores that depend on its brightness.
FIXED = """<int64[4] xyxy = {2, 1, 2, 1}, float white = {255}> {
    shape = Shape (pixels)
    picked = Gather (shape, xyxy)
    sides = Cast <to = 1> (picked)
    boxes = Mul (fractions, sides)
    mean = ReduceMean <keepdims = 0> (pixels)
    brightness = Div (mean, white)
    scores = Mul (weights, brightness)
    classes = Identity (labels)
}"""


RUNTIMES = pytest.mark.parametrize("runtime", [on_onnxruntime, on_openvino])


def card_of(size, tile=0, **fields):
    card = marker_model().card
    return replace(card, settings=card.settings | {"tile": tile, "min_score": 0.0}, size=size, **fields)


def saved(path, body, card, **constants):
    network = parser.parse_model(HEAD + body)
    network.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    onnx.save(wrap(network, None, card), path)
    onnx.checker.check_model(path)
    return path


def photo(size):
    coarse = np.random.default_rng(0).integers(0, 256, (9, 9, 3), dtype=np.uint8)
    grain = np.random.default_rng(1).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    return Image.blend(Image.fromarray(coarse).resize(size), Image.fromarray(grain), 0.3)


@RUNTIMES
@pytest.mark.parametrize("size", [{"long_side": 84, "multiple": 14}, {"long_side": 100, "short_side": 60}])
def test_the_network_gets_the_size_and_nearly_the_pixels_that_pillow_gives(tmp_path, runtime, size):
    card = card_of(size)
    run = runtime(saved(tmp_path / "a.onnx", ECHO, card))
    for sides in [(84, 56), (100, 60), (1, 1), (31, 47), (200, 150), (148, 111), (900, 30), (2003, 1501), (30_000, 40)]:
        *_, boxes, pixels, _ = run(image := photo(sides))
        expected = resized(image, (0, 0, *sides), card.working_size.of(sides))
        errors = np.abs(pixels - expected.ravel())
        assert errors.max() <= (0 if expected.shape[1::-1] == sides else 3) and errors.mean() < 0.6, sides
        assert boxes[0] == pytest.approx([0, 0, *sides])


@RUNTIMES
@pytest.mark.parametrize("untiled", [[], ["blue"]])
def test_the_file_alone_cuts_and_merges_tiles_as_the_model_does(tmp_path, runtime, untiled):
    rng = np.random.default_rng(0)
    fractions = np.sort(rng.uniform(-0.2, 1.2, (1, 30, 2, 2)), axis=2).clip(0, 1).reshape(1, 30, 4).astype(np.float32)
    weights, labels = np.linspace(1.6, 0, 30, dtype=np.float32)[None], rng.integers(0, 2, (1, 30))
    card = card_of({"long_side": 96}, tile=96, untiled=untiled)
    file = saved(tmp_path / "a.onnx", FIXED, card, fractions=fractions, weights=weights, labels=labels)

    def network(pixels):
        return fractions * np.tile(pixels.shape[2:0:-1], 2), weights * pixels.mean() / 255, labels

    run, model = runtime(file), Model(card, network)
    for sides in [(96, 50), (120, 120), (121, 70), (301, 245)]:
        image = Image.fromarray(np.add.outer(np.arange(sides[1]) * 0.37, 40 + np.arange(sides[0]) * 0.23).astype("u1"))
        outputs = run(image.convert("RGB"))
        for (boxes, scores, classes), min_score in ((outputs[:3], None), (outputs[3:], 0)):
            (expected,), is_box = model.detect(image, min_score=min_score), scores > 0
            own, theirs = np.lexsort(boxes[is_box].round(1).T), np.lexsort(expected.boxes.round(1).T)
            np.testing.assert_allclose(boxes[is_box][own], expected.boxes[theirs], atol=0.01)
            np.testing.assert_allclose(scores[is_box][own], expected.scores[theirs], atol=0.002)
            assert [card.classes[n] for n in classes[is_box][own]] == list(expected[theirs].labels)
            assert (np.diff(scores) <= 0).all()
    assert len(expected) > 30 or untiled


@pytest.mark.filterwarnings("ignore:.*limit of 1 boxes")
def test_rarebox_cuts_the_tiles_itself_so_that_they_can_be_turned_off(tmp_path):
    constants = {
        "fractions": np.float32([[[0.3, 0.3, 0.6, 0.6]]]),
        "weights": np.float32([[1]]),
        "labels": np.int64([[0]]),
    }
    card = card_of({"long_side": 96}, tile=48)
    model = load_onnx(saved(tmp_path / "a.onnx", FIXED, card, **constants))
    white = Image.new("RGB", (84, 84), "white")
    assert [len(model.detect(white, tile=tile, min_score=0)[0]) for tile in (None, 0)] == [5, 1]
