from evaluation.made_data import dataset_of, found

from rarebox.evaluation.error_analysis import ErrorAnalysis
from rarebox.evaluation.matching import f1_curve
from rarebox.evaluation.per_class import pair, pair_by_class
from rarebox.output.report.tables import confusion

A, B, C, D = ((100 * n, 0, 100 * n + 50 + 10 * n, 50) for n in range(4))
TRUTH = dataset_of([("cat", A), ("cat", B), ("dog", C), ("dog", D, "crowd")], [])
FOUND = [found(("dog", A, 0.9), ("cat", A, 0.8), ("dog", B, 0.7), ("dog", C, 0.1), ("dog", D, 0.6)), found()]


def test_each_box_is_a_hit_a_confusion_a_miss_or_a_false_alarm():
    errors = ErrorAnalysis(pair(TRUTH, FOUND, "coco"), {"cat": 0.5, "dog": 0.5})
    assert confusion(errors.label_pairs(), ["cat", "dog"]).counts == [[1, 1, 0], [0, 0, 1], [0, 1, 0]]
    assert [mistake.labels for mistake in errors.worst_misses()[1]] == [("dog", None), ("cat", "dog")]
    assert [mistake.labels for mistake in errors.worst_false_positives()[1]] == [(None, "dog"), ("cat", "dog")]


def test_the_f1_curve_by_hand():
    scores, f1 = f1_curve(pair_by_class(TRUTH, FOUND, "coco").values())
    assert dict(zip(scores, f1, strict=True)) == {0.9: 0, 0.8: 2 / 5, 0.7: 2 / 6, 0.6: 2 / 6, 0.1: 4 / 7}


def test_a_matrix_of_many_classes_names_those_in_mistakes_and_loses_no_box():
    names = [f"c{n}" for n in range(50)]
    truth = dataset_of(*[[(name, A)] for name in names], classes=names)
    paired = pair(truth, [found((name, A, 1)) for name in names[:-1]] + [found()], "coco")
    matrix = confusion(ErrorAnalysis(paired, {}).label_pairs(), names)
    assert len(matrix.names) == 40 and "c49" in matrix.names and matrix.has_others
    assert sum(map(sum, matrix.counts)) == 50
