"""Notices partly marked classes without a network, by an LDA template on colour and edges.

A class looks partly marked if the template finds its held-out boxes well, and as many places without a box. That shows
only for objects that are much alike, such as cells. Training has better evidence, and does not rely on this.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image

from rarebox.data.dataset import Dataset, Problem, Sample
from rarebox.data.images import open_image

BOX_CELLS, WINDOW_CELLS = 6, 8  # across the class's median box, and across a template
MAX_CLASSES, MAX_IMAGES, MAX_CELLS = 12, 6, 20_000  # classes, images of each, and cells of an image
# Held-out boxes must score high and alike. Where they vary, as fish do, the template matches any clutter.
MIN_HELD_OUT_SCORE, MAX_SCORE_SPREAD = 0.55, 0.3
MIN_BOXES, MIN_LOOK_ALIKES, MIN_RATIO = 12, 4, 0.5
RIDGE = 0.5


def _windows(sample: Sample, cell: float) -> NDArray[np.float32]:
    """Return (rows, columns, D): the colours, and the edge energy by orientation, of the window around each cell."""
    columns, rows = (max(1, round(side / cell)) for side in sample.size_wh)
    pixels = np.asarray(open_image(sample.path).resize((3 * columns, 3 * rows), Image.Resampling.BILINEAR), np.float32)
    down, across = np.gradient(pixels, axis=(0, 1))
    directions = [
        np.abs(part).sum(axis=2) for part in (down, across, (down + across) / 2**0.5, (down - across) / 2**0.5)
    ]
    cells = np.dstack([*directions, pixels]).reshape(rows, 3, columns, 3, -1).mean(axis=(1, 3))
    cells[..., :4] = np.sqrt(cells[..., :4])
    cells = (cells - cells.mean(axis=(0, 1))) / (cells.std(axis=(0, 1)) + 1e-3)
    padded = np.pad(cells, [(WINDOW_CELLS // 2, WINDOW_CELLS // 2 - 1)] * 2 + [(0, 0)])
    return sliding_window_view(padded, (WINDOW_CELLS, WINDOW_CELLS), axis=(0, 1)).reshape(rows, columns, -1)


def _local_maximum(scores: NDArray[np.float32], reach: int) -> NDArray[np.float32]:
    padded = np.pad(scores, reach, constant_values=-1)
    return sliding_window_view(padded, (2 * reach + 1,) * 2).max(axis=(2, 3))


def count_look_alikes(samples: Sequence[Sample], name: str) -> tuple[int, int]:
    """Return how many places without a box match the class well, and how many of its boxes do."""
    boxes = [sample.boxes[np.array(sample.labels, dtype=object) == name] for sample in samples]
    cell = float(np.median(np.sqrt(np.concatenate([b[:, 2:] - b[:, :2] for b in boxes]).prod(axis=1)))) / BOX_CELLS
    if not cell or any(np.prod(sample.size_wh) / cell**2 > MAX_CELLS for sample in samples):
        return 0, 0
    maps = [_windows(sample, cell) for sample in samples]
    centres = [
        ((own[:, 1::-1] + own[:, :1:-1]) / 2 / cell).round().astype(int).clip(0, np.subtract(windows.shape[:2], 1))
        for own, windows in zip(boxes, maps, strict=True)
    ]
    templates = np.concatenate([windows[tuple(places.T)] for windows, places in zip(maps, centres, strict=True)])
    if len(templates) < MIN_BOXES:
        return 0, 0
    everywhere = np.concatenate([windows[::2, ::2].reshape(-1, windows.shape[2]) for windows in maps])
    whitening = np.linalg.inv(np.cov(everywhere.T) + RIDGE * np.eye(everywhere.shape[1]))
    marked, unmarked, fold = [], [], np.arange(len(templates)) % 2
    means = np.stack([templates[fold == side].mean(axis=0) for side in (1, 0)])  # each without its own fold
    probes = whitening @ means.T / ((means @ whitening * means).sum(axis=1) + 1e-6)
    folds = np.split(fold, np.cumsum([len(places) for places in centres]))
    for sample, windows, places, own in zip(samples, maps, centres, folds, strict=False):
        by_fold = np.moveaxis(windows @ probes.astype(np.float32), 2, 0)
        marked += np.stack([_local_maximum(one, 1) for one in by_fold])[own, *places.T].tolist()
        scores = by_fold.mean(axis=0)
        is_peak = scores >= _local_maximum(scores, BOX_CELLS // 2)
        for x0, y0, x1, y1 in (sample.boxes / cell).round().astype(int).clip(0):
            is_peak[y0 : y1 + 1, x0 : x1 + 1] = False
        unmarked += scores[is_peak].tolist()
    threshold = float(np.median(marked))
    if threshold < MIN_HELD_OUT_SCORE or np.std(marked) > MAX_SCORE_SPREAD:
        return 0, 0
    return sum(score >= threshold for score in unmarked), len(marked) // 2


def partly_marked(dataset: Dataset) -> list[Problem]:
    """Return a problem for each of the commonest classes that looks partly marked where its source labels it."""
    counts, problems = dataset.box_counts(), []
    for name in sorted(counts, key=lambda name: -counts[name])[:MAX_CLASSES]:
        samples = [s for s in dataset.samples if s.digest and name in s.labelled - s.complete and name in s.labels]
        samples = samples[:: max(1, len(samples) // MAX_IMAGES)][:MAX_IMAGES]
        unmarked, marked = count_look_alikes(samples, name) if samples else (0, 0)
        if unmarked >= max(MIN_LOOK_ALIKES, MIN_RATIO * marked):
            message = (
                f"{name!r} looks partly marked: in {len(samples)} images such as this, {unmarked} places without a box "
                "look like its boxes. Training allows for that, but `eval` counts such objects as false positives."
            )
            problems.append(Problem("partly-marked", str(samples[0].path), message))
    return problems
