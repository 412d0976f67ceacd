"""SAHI-style merging of an image's tiles into one list of boxes. A row is xyxy, score and class index."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray

from rarebox.data.transforms import Window, window_size

EDGE_MARGIN = 0.015  # of a tile's side
TRUNCATION_PENALTY = 0.3
MIN_SIDE_IN_WHOLE = 24.0  # working pixels: below that, the tiles saw the object far better
MIN_SCORE = 0.003
NMS_IOU = 0.5
FRAGMENT_IOA = 0.7


def _spatial_index(rows: NDArray[np.float64], cell: int) -> dict[tuple[float, int, int], NDArray[np.int64]]:
    """Return the row indices by class and by the cell of a grid in which the box's centre lies."""
    by_cell = defaultdict(list)
    cells = ((rows[:, :2] + rows[:, 2:4]) / 2 // cell).astype(int).tolist()
    for number, (label, (x, y)) in enumerate(zip(rows[:, 5].tolist(), cells, strict=True)):
        by_cell[label, x, y].append(number)
    return {key: np.array(numbers) for key, numbers in by_cell.items()}


def _nms_keep_mask(rows: NDArray[np.float64], truncated: NDArray[np.bool_], cell: int) -> NDArray[np.bool_]:
    """Greedy NMS on rows that come best first. It also drops truncated boxes that lie inside a better one.

    Either way more than half of the dropped box lies in the better one, and so does its centre. So a box meets only
    the boxes of the cells that it covers, and the time is linear in the number of tiles.
    """
    areas, keep = (rows[:, 2:4] - rows[:, :2]).prod(axis=1), np.ones(len(rows), dtype=bool)
    index, covered = _spatial_index(rows, cell), (rows[:, :4] // cell).astype(int).tolist()
    for best, (row, (x0, y0, x1, y1)) in enumerate(zip(rows, covered, strict=True)):
        if keep[best]:
            keys = product([row[5]], range(x0, x1 + 1), range(y0, y1 + 1))
            near = np.concatenate([index[key] for key in keys if key in index])
            near = near[near > best]
            overlap = (np.minimum(row[2:4], rows[near, 2:4]) - np.maximum(row[:2], rows[near, :2])).clip(0).prod(axis=1)
            duplicates = overlap > NMS_IOU * (areas[best] + areas[near] - overlap)
            keep[near[duplicates | (truncated[near] & (overlap > FRAGMENT_IOA * areas[near]))]] = False
    return keep


def _on_image(rows: NDArray[np.float64], window: Window) -> NDArray[np.float64]:
    return np.column_stack([rows[:, :4] * np.tile(window_size(window), 2) + np.tile(window[:2], 2), rows[:, 4:]])


def merge_windows(
    by_window: Sequence[NDArray[np.float64]], windows: Sequence[Window], long_side: int, untiled: Collection[int] = ()
) -> NDArray[np.float64]:
    """Return rows on the image, best first, from rows in fractions of each window. The whole image comes first.

    The classes of `untiled` are taken from the whole image alone.
    """
    by_window = [by_window[0], *(rows[~np.isin(rows[:, 5], list(untiled))] for rows in by_window[1:])]
    placed = [_on_image(rows, window) for rows, window in zip(by_window, windows, strict=True)]
    if len(windows) == 1:
        return placed[0]
    sides = np.sqrt((placed[0][:, 2:4] - placed[0][:, :2]).prod(axis=1)) * long_side / max(windows[0])
    cut = [(sides < MIN_SIDE_IN_WHOLE) & ~np.isin(placed[0][:, 5], list(untiled))]
    for rows, window in zip(by_window[1:], windows[1:], strict=True):
        # A box at a tile's inner edge may be a piece of an object that another view holds whole.
        cut.append(((np.abs(rows[:, :4] - [0, 0, 1, 1]) < EDGE_MARGIN) & np.not_equal(window, windows[0])).any(axis=1))
    rows, truncated = np.concatenate(placed), np.concatenate(cut)
    rows[truncated, 4] *= TRUNCATION_PENALTY
    order = np.argsort(-rows[:, 4], kind="stable")[: np.count_nonzero(rows[:, 4] >= MIN_SCORE)]
    return rows[order[_nms_keep_mask(rows[order], truncated[order], max(window_size(windows[1])))]]
