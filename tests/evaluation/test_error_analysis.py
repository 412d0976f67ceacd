from evaluation.made_data import dataset_of, found

from rarebox.evaluation.error_analysis import best_f1_score, match_all, worst_false_positives, worst_misses
from rarebox.evaluation.per_class import pair_by_class
from rarebox.output.report.tables import confusion

A, B, C, D = ((100 * n, 0, 100 * n + 50 + 10 * n, 50) for n in range(4))
TRUTH = dataset_of([("cat", A), ("cat", B), ("dog", C), ("dog", D, "crowd")], [])
FOUND = [found(("dog", A, 0.9), ("cat", A, 0.8), ("dog", B, 0.7), ("dog", C, 0.1), ("dog", D, 0.6)), found()]


def test_each_box_is_a_hit_a_confusion_a_miss_or_a_false_alarm():
    matches = match_all(TRUTH, FOUND, "coco", 0.5)
    assert confusion(matches, ["cat", "dog"]).counts == [[1, 1, 0], [0, 0, 1], [0, 1, 0]]
    assert [match.labels for match in worst_misses(matches)] == [("dog", None), ("cat", "dog")]
    assert [match.labels for match in worst_false_positives(matches)] == [(None, "dog"), ("cat", "dog")]


def test_the_best_f1_score_by_hand():
    # From 0.9, 0.8, 0.7 and 0.1 on, F1 is 0, 2/5, 2/6 and 4/7.
    assert best_f1_score(pair_by_class(TRUTH, FOUND, "coco").values(), "coco") == 0.1


def test_a_matrix_of_many_classes_names_those_in_mistakes_and_loses_no_box():
    names = [f"c{n}" for n in range(50)]
    truth = dataset_of(*[[(name, A)] for name in names], classes=names)
    matrix = confusion(match_all(truth, [found((name, A, 1)) for name in names[:-1]] + [found()], "coco", 0), names)
    assert len(matrix.names) == 40 and "c49" in matrix.names and matrix.has_others
    assert sum(map(sum, matrix.counts)) == 50
