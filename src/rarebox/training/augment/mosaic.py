"""Mosaics of object crops: one pass of the backbone shows a few shots at many sizes and in many colours."""

import math
import random
from collections.abc import Callable

from rarebox.data.dataset import Sample
from rarebox.training.augment.views import Crop, View

LOG_ZOOM = (-0.5, 0.25)
MIN_ZOOM = 0.5
COLOUR_JITTER = 0.2
CONTEXT_SCALE, CONTEXT_PIXELS = 1.3, 42
MIN_GAP = 56
ATTEMPTS = 40


def _span(low: float, high: float, length: float, limit: int, generator: random.Random) -> tuple[int, int]:
    """Return a stretch of about that length around low to high, off centre, within 0 to limit."""
    whole = max(1, min(limit, round(length)))
    start = (low + high - whole) / 2 + generator.uniform(-0.3, 0.3) * max(0, whole - (high - low))
    first = min(max(0, round(start)), limit - whole)
    return first, first + whole


def mosaic(pick: Callable[[], tuple[Sample, int, float]], size_wh: tuple[int, int], generator: random.Random) -> View:
    """Fill a canvas with boxes and their surroundings. `pick` draws a sample, one of its boxes and a usual scale."""
    gaps = [(0, 0, *size_wh)]
    crops: list[Crop] = []
    for _ in range(ATTEMPTS):
        sample, index, usual_scale = pick()
        x0, y0, x1, y1 = sample.boxes[index].tolist()
        room = {gap: min(gap[2] / (x1 - x0), gap[3] / (y1 - y0)) / 1.1 for gap in gaps}
        scale = min(usual_scale * math.exp(generator.uniform(*LOG_ZOOM)), max(room.values()))
        if crops and scale < MIN_ZOOM * usual_scale:
            continue
        gaps.remove(gap := min((gap for gap in gaps if room[gap] >= scale), key=lambda gap: gap[2] * gap[3]))
        x, y, gap_width, gap_height = gap
        width, height = (
            wanted if (wanted := int(side * scale * CONTEXT_SCALE + CONTEXT_PIXELS)) <= free - MIN_GAP else free
            for side, free in ((x1 - x0, gap_width), (y1 - y0, gap_height))
        )
        rest = (x + width, y, gap_width - width, height), (x, y + height, gap_width, gap_height - height)
        gaps += [gap for gap in rest if gap[2] and gap[3]]

        left, right = _span(x0, x1, width / scale, sample.size_wh[0], generator)
        top, bottom = _span(y0, y1, height / scale, sample.size_wh[1], generator)
        size = min(width, math.ceil((right - left) * scale)), min(height, math.ceil((bottom - top) * scale))
        bright, contrast, colour = (1 + generator.uniform(-COLOUR_JITTER, COLOUR_JITTER) for _ in range(3))
        mirrored = generator.random() < 0.5
        crops.append(Crop(sample, (left, top, right, bottom), size, mirrored, (x, y), (bright, contrast, colour)))
        if not gaps:
            break
    return View(tuple(crops), size_wh)
