"""The parity check between an exported file and its torch model."""

import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from msgspec import structs
from PIL import Image

from rarebox.config.model_card import ModelCard
from rarebox.data.synthetic import draw_scene
from rarebox.data.transforms import resized
from rarebox.detections import Detections
from rarebox.errors import RareboxError
from rarebox.inference.onnx_backend import MIN_SCORE, REFINED_FROM, open_session, session_model, session_options
from rarebox.inference.predictor import Model
from rarebox.inference.torch_backend import as_model
from rarebox.model.box_ops import pairwise_iou
from rarebox.model.detector import Detector
from rarebox.model.device import full_precision
from rarebox.output.onnx.trace import with_min_score

COMPARED = 20
SAME_IOU = 0.9
SAME_SCORE = 0.05  # relative tolerance
MIN_MATCHED = 0.8  # rounding decides between near ties, and NMS then keeps other boxes
MIN_MATCHED_RESIZED = 0.5  # where the file's resizing also differs from Pillow's in the last bit
_ZERO = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros((), np.float32))


def matched_fraction(one: Detections, other: Detections, min_iou: float) -> float:
    """Return the fraction of one's best detections that the other has too, with the same class, score and place."""
    one = one.best(COMPARED)
    same = np.isclose(one.scores[:, None], other.scores, rtol=SAME_SCORE, atol=1e-6)
    same &= np.array(one.labels, dtype=object)[:, None] == np.array(other.labels, dtype=object)
    same &= pairwise_iou(torch.from_numpy(one.boxes), torch.from_numpy(other.boxes)).numpy() >= min_iou
    return float(same.any(axis=1).mean()) if len(one) else 1.0


def _test_images(card: ModelCard) -> dict[str, tuple[Image.Image, float]]:
    """Return images by name, each with the IoU that its boxes must reach."""
    scene = draw_scene(["disc", "star", "square", "gear"], 256, random.Random(0))[0]
    grain = np.random.default_rng(0).integers(0, 256, (256, 256, 3), dtype=np.uint8)
    scene = Image.blend(scene, Image.fromarray(grain), 0.1)
    wide, tall = (resized(scene, (0, 0, *scene.size), card.working_size.of(shape)) for shape in ((2, 1), (3, 5)))
    # Every place in a blank image is like the next, so that which of them comes first means nothing.
    blank = Image.new("RGB", (333, 250), "grey")
    return {"wide": (Image.fromarray(wide), SAME_IOU), "tall": (Image.fromarray(tall), SAME_IOU), "blank": (blank, 0)}


def _find(model: Model, pixels: np.ndarray) -> Detections:
    boxes, scores, numbers = (part[0] for part in model.network(pixels[None]))
    return Detections(boxes, scores, tuple(model.classes[number] for number in numbers))[scores > 0]


def _open(file: Path, *, own_tiles: bool) -> Model:
    options = session_options(own_tiles=own_tiles)
    options.add_initializer(MIN_SCORE, _ZERO)
    options.add_initializer(REFINED_FROM, _ZERO)
    return session_model(*open_session(file, options))


def _comparisons(file: Path, original: Model) -> Iterator[tuple[str, Detections, Detections, float]]:
    """Yield the name of a test image, the model's boxes, the file's boxes, and the IoU that they must reach."""
    card, exported = original.card, _open(file, own_tiles=False)
    images = _test_images(card)
    for name, (image, min_iou) in images.items():
        expected = original.detect(image, min_score=0, tile=0)[0]
        yield name, expected, _find(exported, np.array(image)), min_iou
    if tile := card.settings["tile"]:
        image = images["wide"][0].resize((3 * tile // 2, 3 * tile // 4))
        found = _find(_open(file, own_tiles=True), np.array(image))
        yield "tiled", original.detect(image, min_score=0)[0], found, SAME_IOU


def verify_export(file: Path, card: ModelCard, detector: Detector, where: Path) -> None:
    """Compare the best boxes however weak they are, since the images hold nothing that the model knows."""
    if spec := card.architecture.refiner:
        card = replace(
            card, architecture=structs.replace(card.architecture, refiner=structs.replace(spec, min_score=0))
        )
    original = as_model(card, with_min_score(detector, 0.0), torch.device("cpu"))
    with full_precision():
        for name, expected, found, min_iou in _comparisons(file, original):
            matched = min(matched_fraction(expected, found, min_iou), matched_fraction(found, expected, min_iou))
            if matched < (MIN_MATCHED_RESIZED if name == "tiled" else MIN_MATCHED):
                raise RareboxError(
                    f"{where}: its export finds only {matched:.0%} of the same boxes on a {name} image, so nothing was "
                    "written. Upgrade torch, onnxscript and onnxruntime, and try again."
                )
