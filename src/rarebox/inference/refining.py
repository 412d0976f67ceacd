"""Tightens an image's detections with the box refiner, which sees crops of the image's own pixels. N: boxes."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rarebox.config.architecture import RefinerArchitecture
from rarebox.data.transforms import box_crops

# (N, S, S, 3) crops and (N,) class numbers to the (N, 4) shifts of the boxes' sides, in box sizes.
Refiner = Callable[[NDArray[np.uint8], NDArray[np.int64]], np.ndarray]
BATCH = 64


def refined(
    rows: NDArray[np.float64], image: Image.Image, refiner: Refiner, spec: RefinerArchitecture
) -> NDArray[np.float64]:
    """Return (N, 6) rows of box, score and class number, with new boxes for those that score enough."""
    rows, chosen = rows.copy(), np.flatnonzero(rows[:, 4] >= spec.min_score)
    for start in range(0, len(chosen), BATCH):
        boxes, classes = rows[some := chosen[start : start + BATCH], :4], rows[some, 5].astype(np.int64)
        shifts = refiner(box_crops(image, boxes, spec.context, spec.crop_side), classes)
        rows[some, :4] = (boxes + shifts * np.tile(boxes[:, 2:] - boxes[:, :2], 2)).clip(0, image.size * 2)
    return rows
