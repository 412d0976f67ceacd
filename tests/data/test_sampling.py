from collections import Counter
from itertools import islice

import numpy as np
import pytest

from rarebox.data.sampling import default_threshold, endless_indices, repeat_factors

IMAGES = [["car"]] * 13 + [["car", "bus", "bus"], ["bus"], ["bus"], ["bus", "yak"], [], [], []]


def test_repeat_factors_by_hand():
    # Of 20 images, cars are in 14, buses in 4 and a yak in 1.
    expected = [1] * 13 + [1.5] * 3 + [3] + [1] * 3
    assert repeat_factors(IMAGES, 0.45).tolist() == pytest.approx(expected)
    assert repeat_factors(IMAGES, 0).tolist() == [1] * 20


def test_the_default_threshold_repeats_nothing_in_balanced_data():
    balanced = [["a"], ["b"], ["c"]] * 4
    assert repeat_factors(balanced, default_threshold(balanced)).tolist() == pytest.approx([1] * 12)
    assert default_threshold(IMAGES) == pytest.approx((14 * 14 + 4 * 4 + 1) / 19 / 20)


def test_fractions_are_rounded_at_random_and_a_seed_repeats():
    factors = np.array([1, 1.5, 3.25])
    drawn = list(islice(endless_indices(factors, 7), 5750))
    assert [Counter(drawn)[index] for index in range(3)] == pytest.approx([1000, 1500, 3250], rel=0.04)
    assert drawn == list(islice(endless_indices(factors, 7), 5750))
