import numpy as np
import pytest

from rarebox.data.transforms import tile_grid
from rarebox.inference import tiling
from rarebox.inference.tiling import merge_windows

WINDOWS = [(0, 0, 175, 100), (0, 0, 100, 100), (75, 0, 175, 100)]


def merged(*by_window, tile_grid=WINDOWS, long_side=175):
    """Merge rows that are given in the image's pixels."""
    shares = []
    for rows, (x0, y0, x1, y1) in zip(by_window, tile_grid, strict=True):
        rows = np.array(rows, dtype=float).reshape(-1, 6)
        shares.append((rows - [x0, y0, x0, y0, 0, 0]) / [x1 - x0, y1 - y0, x1 - x0, y1 - y0, 1, 1])
    return merge_windows(shares, tile_grid, long_side).round(6).tolist()


CASES = {
    "nothing": ([], [], [], []),
    "seen by two tiles": ([], [[80, 10, 95, 30, 0.7, 0]], [[81, 10, 95, 30, 0.8, 0]], [[81, 10, 95, 30, 0.8, 0]]),
    "two classes in one place": (
        [],
        [[80, 10, 95, 30, 0.7, 0]],
        [[80, 10, 95, 30, 0.8, 1]],
        [[80, 10, 95, 30, 0.8, 1], [80, 10, 95, 30, 0.7, 0]],
    ),
    "cut by one tile": ([], [[90, 10, 100, 30, 0.9, 0]], [[90, 10, 130, 30, 0.6, 0]], [[90, 10, 130, 30, 0.6, 0]]),
    "larger than the tiles": (
        [[10, 10, 170, 90, 0.5, 0]],
        [[10, 10, 100, 50, 0.9, 0]],
        [[75, 40, 170, 90, 0.9, 0]],
        [[10, 10, 170, 90, 0.5, 0]],
    ),
    "whole and inside a larger one": (
        [[10, 10, 170, 90, 0.9, 0]],
        [[20, 20, 40, 40, 0.5, 0]],
        [],
        [[10, 10, 170, 90, 0.9, 0], [20, 20, 40, 40, 0.5, 0]],
    ),
    "a piece alone is scored down": ([], [[90, 10, 100, 30, 0.9, 0]], [], [[90, 10, 100, 30, 0.27, 0]]),
    "the image's own edge cuts nothing": ([], [[0, 0, 20, 100, 0.9, 0]], [], [[0, 0, 20, 100, 0.9, 0]]),
    "small in the whole view": ([[10, 10, 20, 20, 0.9, 0]], [[11, 10, 20, 20, 0.5, 0]], [], [[11, 10, 20, 20, 0.5, 0]]),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_hand_worked_cases(case):
    assert merged(*case[:3]) == case[3]


def test_one_view_is_left_as_it_is():
    rows = [[1, 1, 3, 3, 0.002, 0], [1, 1, 3, 3, 0.001, 0]]
    assert merged(rows, tile_grid=WINDOWS[:1]) == rows


def random_views(side, seed=0):
    views, generator = tile_grid((side, side), 100), np.random.default_rng(seed)
    corners = np.sort(generator.uniform(0.05, 0.95, (len(views), 12, 2, 2)), axis=2).reshape(-1, 12, 4)
    rest = generator.uniform(0.1, 1, (len(views), 12, 1)), generator.integers(0, 2, (len(views), 12, 1))
    return list(np.concatenate([corners, *rest], axis=2)), views


def test_uncut_boxes_merge_as_torchvision_does():
    import torch
    from torchvision.ops import batched_nms

    by_window, views = random_views(500)
    each = [merge_windows([rows], [view], 10**6) for rows, view in zip(by_window, views, strict=True)]
    rows = torch.from_numpy(np.concatenate(each))
    expected = rows[batched_nms(rows[:, :4], rows[:, 4], rows[:, 5], 0.5)]
    assert len(expected) < len(rows)
    assert np.array_equal(merge_windows(by_window, views, 10**6), expected)


def test_the_pairs_compared_grow_only_as_the_tiles_do(monkeypatch):
    compared, minimum = [], np.minimum
    monkeypatch.setattr(tiling.np, "minimum", lambda one, other: compared.append(len(other)) or minimum(one, other))
    per_tile = []
    for side in (700, 2200):
        by_window, views = random_views(side)
        compared.clear()
        merge_windows(by_window, views, 10**6)
        per_tile.append(sum(compared) / len(views))
    assert 0 < per_tile[1] < 1.3 * per_tile[0]
