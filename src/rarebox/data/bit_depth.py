"""The one rule that brings 16-bit and floating-point pixels to 8 bits, in training and in prediction."""

import numpy as np
from numpy.typing import NDArray

NOMINAL_WHITES = (1, 255, 4095, 65535)  # of fractions, and of 8, 12 and 16 bits
OUTLIER_FRACTION = 0.001  # at each end
MAX_SAMPLED_PIXELS = 1_000_000


def to_uint8(pixels: NDArray[np.generic]) -> NDArray[np.uint8]:
    """Scale (H, W) or (H, W, C) values linearly, by a black and a white level that no single pixel can move."""
    values = pixels.astype(np.float32)
    black, white = _levels(values[..., :3] if values.ndim == 3 else values[..., None])
    scaled = (values - black) * (255 / (white - black))
    if values.shape[2:] == (4,):  # opacity has a range of its own
        scaled[..., 3] = values[..., 3] * (255 / _nominal_white(float(values[..., 3].max())))
    return np.rint(np.nan_to_num(scaled).clip(0, 255)).astype(np.uint8)


def _nominal_white(value: float) -> float:
    return next((white for white in NOMINAL_WHITES if value <= white), value)


def _levels(values: NDArray[np.float32]) -> tuple[float, float]:
    height, width, channels = values.shape
    step = int((height * width / MAX_SAMPLED_PIXELS) ** 0.5) + 1
    sampled = values[::step, ::step]
    if not len(ranked := np.sort(sampled[np.isfinite(sampled)])):
        return 0, 1
    outliers = min(max(int(len(ranked) * OUTLIER_FRACTION), channels), (len(ranked) - 1) // 2)
    low, high = float(ranked[outliers]), float(ranked[-1 - outliers])
    if low == high:  # a blank, or a few marks on one
        black = min(low, 0)
        return black, black + _nominal_white(high - black)
    if low < 0 or high - low < high / 4:  # zero is not black, as in thermal and CT images
        return low, high
    # An image that uses most of a usual range is left exactly as its 8-bit version would be.
    return 0, _nominal_white(high) if high >= _nominal_white(high) / 2 else high
