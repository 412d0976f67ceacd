"""A model whose answers are known: it finds the extent of an image's red pixels, and that of its blue ones."""

import gc
import json
from itertools import count

import numpy as np
from PIL import Image

from rarebox.config.model_card import ModelCard
from rarebox.inference.predictor import Model

RED_SCORE, BLUE_SCORE = 0.9, 0.4


def _extent(pixels, channel):
    others = np.delete(pixels, channel, axis=2).max(axis=2)
    rows, columns = np.nonzero(pixels[..., channel].astype(int) - others > 127)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] if len(rows) else [0, 0, 0, 0]


def _network(batch):
    boxes = np.array([[_extent(pixels, 0), _extent(pixels, 2)] for pixels in batch], dtype=float)
    return boxes, (boxes[..., 2] > 0) * np.array([RED_SCORE, BLUE_SCORE]), np.tile([0, 1], (len(batch), 1))


def marker_model(classes=("red", "blue"), *, long_side=200, tile=None, batch_size=1):
    """Red boxes reach the model's threshold, and blue ones do not."""
    counts, thresholds = dict.fromkeys(classes, 5), dict.fromkeys(classes, 0.5)
    card = ModelCard(list(classes), counts, thresholds, {"preset": "fast", "tile": tile}, {}, {"long_side": long_side})
    return Model(card, _network, batch_size)


def counting_model(size, after):
    """Return a model, and a list that gets the number of images of a size in memory after that many were seen."""
    calls, alive = count(), []

    def network(batch):
        if next(calls) == after:
            alive.append(sum(type(item) is Image.Image and item.size == size for item in gc.get_objects()))
        return _network(batch)

    return Model(marker_model().card, network), alive


def picture(size=(200, 100), red=(20, 30, 60, 80), blue=None):
    image = Image.new("RGB", size, "grey")
    for colour, box in (("red", red), ("blue", blue)):
        if box:
            image.paste(colour, box)
    return image


def saved(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or picture()).save(path, **options)
    return path


def records(out):
    return json.loads((out / "detections.json").read_text())


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
