import pytest

from rarebox.training.calibration import calibrated_threshold


def test_a_class_that_expects_the_usual_score_keeps_its_default_threshold():
    assert calibrated_threshold(0.35, 10**6, 0.62, 1.0, 0.1) == 0.35


def test_a_poor_cross_validation_lowers_a_common_class_more_than_a_rare_one():
    def drop(boxes):
        return calibrated_threshold(0.4, boxes, 0.9, 0.9, 0) - calibrated_threshold(0.4, boxes, 0.9, 0.2, 0)

    assert drop(500) > 2 * drop(5) > 0


@pytest.mark.parametrize(("score", "unmarked"), [(0.3, 0.0), (0.9, 0.7), (0.0, 1.0)])
def test_low_scores_and_mostly_unmarked_classes_get_low_thresholds(score, unmarked):
    assert 0.1 <= calibrated_threshold(0.38, 36, score, 0.7, unmarked) < 0.2
