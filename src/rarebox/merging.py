"""One list of boxes from the views of an image. A row is a box's xyxy, its score and its class number."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rarebox.framing import Window, window_size

AT_EDGE = 0.015  # of a tile's side
CUT_PENALTY = 0.3
SMALLEST_IN_WHOLE = 24  # working pixels: below that, the tiles saw the object far better
LOWEST_SCORE = 0.003


def _suppress(rows: NDArray[np.float64], doubtful: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Drop, among rows of one class, those that repeat a better one and the doubtful ones that lie inside one."""
    order = np.argsort(-rows[:, 4], kind="stable")
    rows, doubtful = rows[order], doubtful[order]
    areas = (rows[:, 2:4] - rows[:, :2]).prod(axis=1)
    alive = np.ones(len(rows), dtype=bool)
    by_left = np.argsort(rows[:, 0])
    lefts, widest = rows[by_left, 0], (rows[:, 2] - rows[:, 0]).max()
    for best, row in enumerate(rows):
        if alive[best]:
            near = by_left[slice(*np.searchsorted(lefts, [row[0] - widest, row[2]]))]
            near = near[near > best]
            shared = (np.minimum(row[2:4], rows[near, 2:4]) - np.maximum(row[:2], rows[near, :2])).clip(0).prod(axis=1)
            repeats = shared > 0.5 * (areas[best] + areas[near] - shared)
            alive[near[repeats | (doubtful[near] & (shared > 0.7 * areas[near]))]] = False
    return rows[alive]


def merge_windows(
    by_window: Sequence[NDArray[np.float64]], windows: Sequence[Window], long_side: int
) -> NDArray[np.float64]:
    """Return rows on the image, best first, from rows in shares of each window. The first window is the whole image."""
    placed, doubts = [], []
    for window, rows in zip(windows, by_window, strict=True):
        boxes = rows[:, :4] * np.tile(window_size(window), 2) + np.tile(window[:2], 2)
        placed.append(np.column_stack([boxes, rows[:, 4:]]))
        if window == windows[0]:
            sides = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(axis=1)) * long_side / max(window)
            doubts.append(sides < SMALLEST_IN_WHOLE)
        else:  # a box at a tile's inner edge may be a piece of an object that another view holds whole
            inner = np.not_equal(window, windows[0])
            doubts.append(((np.abs(rows[:, :4] - [0, 0, 1, 1]) < AT_EDGE) & inner).any(axis=1))
    if len(windows) == 1:
        return placed[0]
    rows, doubtful = np.concatenate(placed), np.concatenate(doubts)
    rows[doubtful, 4] *= CUT_PENALTY
    classes = np.where(rows[:, 4] >= LOWEST_SCORE, rows[:, 5], -1)
    kept = [_suppress(rows[classes == c], doubtful[classes == c]) for c in np.unique(classes[classes >= 0])]
    rows = np.concatenate([rows[:0], *kept])
    return rows[np.argsort(-rows[:, 4], kind="stable")]
