from dataclasses import replace

from samples import sample

from rarebox.data.dataset import Dataset
from rarebox.training.subsets import subset


def test_the_subsets_of_two_stage_methods():
    common = [sample([[0, 0, 9, 9]] * 4, "aaaa") for _ in range(10)]
    data = Dataset(
        [*common, sample([[0, 0, 9, 9]] * 3, "abb"), replace(sample([], ""), labelled=frozenset("ab"))], ("a", "b")
    )
    base = subset(data, "base", {"b"}, 0)
    assert base.box_counts() == {"a": 41, "b": 0}
    assert [set(one.labelled) for one in base.samples[-2:]] == [{"a"}, {"a", "b"}]
    assert subset(data, "novel", {"b"}, 0).box_counts() == {"a": 0, "b": 2}
    assert subset(data, "balanced", {"b"}, 0).box_counts() == {"a": 2, "b": 2}
