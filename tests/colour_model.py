"""A labelling model without torch, and scenes that it can learn: each object is a rectangle of a colour of its own."""

import numpy as np
from PIL import Image

from rarebox.data.images import open_image
from rarebox.detections import Detections
from rarebox.labelling.model_protocol import Fit

SIZE = 400, 300
GROUND = 200
BERRIES = [(40.0, 40.0, 100.0, 100.0), (160.0, 40.0, 220.0, 100.0), (280.0, 40.0, 340.0, 100.0)]
LEAF = (40.0, 180.0, 140.0, 240.0)
LOOK_ALIKE = (240.0, 180.0, 300.0, 240.0)  # scores 0.3 as a berry
COLOURS = {BERRIES[0]: (220, 0, 0), BERRIES[1]: (210, 0, 0), BERRIES[2]: (200, 0, 0), LEAF: (0, 150, 0)}
COLOURS[LOOK_ALIKE] = (220, 70, 0)


def draw_scenes(folder, count):
    """Write 0.png, 1.png and so on. They differ only in the shade of the ground."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        image = Image.new("RGB", SIZE, (GROUND + number,) * 3)
        for box, colour in COLOURS.items():
            image.paste(colour, tuple(map(int, box)))
        image.save(folder / f"{number}.png", compress_level=1)
    return folder


class ColourModel:
    """Proposes each rectangle as the class of the nearest labelled colour. A lighter ground scores higher."""

    def __init__(self):
        self.objects, self.grounds, self.labels, self.colours = {}, {}, {}, []

    def prepare(self, path):
        if path not in self.objects:
            pixels = np.asarray(open_image(path)).astype(int)
            self.grounds[path] = pixels[0, 0, 0]
            self.objects[path] = {box: pixels[int(box[1]), int(box[0])] for box in COLOURS}
        return np.zeros(1)

    def set_labels(self, path, annotation):
        if annotation is None:
            del self.labels[path]
        else:
            self.prepare(path)
            self.labels[path] = annotation

    def fit(self, cancelled):
        self.colours = [
            (self.objects[path][snapped], box.label)
            for path, annotation in self.labels.items()
            for box in annotation.boxes
            if (snapped := self.snap(path, box.xyxy)) in COLOURS
        ]
        return Fit.CONVERGED

    def propose(self, path, cancelled):
        self.prepare(path)
        rows = [
            (box, *max((1 - np.linalg.norm(colour - known) / 100, label) for known, label in self.colours))
            for box, colour in self.objects[path].items()
            if self.colours
        ]
        rows = [(box, score - (255 - self.grounds[path]) / 1e6, label) for box, score, label in rows if score > 0]
        found = Detections(*zip(*rows, strict=True)) if rows else Detections([], [], ())
        return found.best()

    def snap(self, path, xyxy):
        x, y = (xyxy[0] + xyxy[2]) / 2, (xyxy[1] + xyxy[3]) / 2
        return next((box for box in COLOURS if box[0] < x < box[2] and box[1] < y < box[3]), xyxy)
