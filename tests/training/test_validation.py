import numpy as np
import pytest
from samples import sample

from rarebox import Detections
from rarebox.data.dataset import Dataset
from rarebox.training.validation import validated_thresholds


@pytest.mark.parametrize(("images", "low", "high"), [(40, 0.6, 0.8), (10, 0.35, 0.35)])
def test_a_threshold_parts_true_from_false_positives_where_there_are_boxes_enough(images, low, high):
    data = Dataset([sample([0, 0, 9, 9], "a") for _ in range(images)], ("a",))
    found = [
        Detections([[0, 0, 9, 9], [50, 50, 60, 60]], [s, s - 0.21], ("a", "a")) for s in np.linspace(0.6, 0.8, images)
    ]
    assert low - 0.01 <= validated_thresholds({"a": 0.35}, [], data, found)["a"] <= high
