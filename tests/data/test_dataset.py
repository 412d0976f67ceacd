from pathlib import Path

import numpy as np
import pytest

from rarebox.data.class_names import resolve_names
from rarebox.data.dataset import Sample, is_novel


@pytest.mark.parametrize(("rows", "kept"), [([2, 0], [2, 0]), (np.array([True, False, True]), [0, 2]), ([], [])])
def test_select_keeps_each_box_with_its_label_flags_and_area(rows, kept):
    boxes, crowd, areas = np.arange(12.0).reshape(3, 4), np.array([True, False, False]), np.array([5.0, 6.0, 7.0])
    sample = Sample(Path("a.jpg"), "a.jpg", (20, 20), boxes, tuple("abc"), crowd, ~crowd, frozenset(), areas=areas)
    selected = sample.select(rows)
    assert list(selected.objects()) == [list(sample.objects())[row] for row in kept]
    assert selected.areas.tolist() == [5 + row for row in kept]


def test_a_class_is_novel_from_one_box_to_thirty():
    assert [is_novel(count) for count in (0, 1, 30, 31)] == [False, True, True, False]


def test_names_take_the_spelling_of_the_classes():
    assert resolve_names(["CAT ", "owl"], ["cat", "dog"]) == {"CAT ": "cat", "owl": "owl"}
    assert resolve_names(["Pawn", "pawn"], ["pawn"]) == {"Pawn": "Pawn", "pawn": "pawn"}
