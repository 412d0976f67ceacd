from dataclasses import replace

from samples import sample

from rarebox.training.roi.label_store import LabelStore

LEFT, RIGHT, FAR = [0, 0, 20, 20], [50, 0, 70, 20], [100, 50, 120, 70]
EARLIER = LabelStore.of([replace(sample([LEFT, RIGHT], "ab"), rejected=(("a", tuple(FAR)),))], "ab")


def merged(new):
    one = EARLIER.merged_with(new, "ab")
    return sorted(zip(one.labels, one.boxes.tolist(), strict=True)), [name for name, _ in one.rejected]


def test_more_boxes_on_a_known_image_join_the_earlier_ones():
    assert merged(sample([[0, 50, 9, 59]], "a")) == ([("a", LEFT), ("a", [0, 50, 9, 59]), ("b", RIGHT)], ["a"])


def test_a_new_box_on_the_same_object_replaces_the_earlier_box_or_rejection():
    assert merged(sample([[1, 0, 20, 20], FAR], "ba")) == ([("a", FAR), ("b", [1, 0, 20, 20]), ("b", RIGHT)], [])


def test_a_rejection_or_a_statement_that_the_class_is_complete_removes_an_earlier_box():
    assert merged(replace(sample([], ""), rejected=(("b", tuple(RIGHT)),))) == ([("a", LEFT)], ["b", "a"])
    assert merged(replace(sample([], "", labelled="a"), complete=frozenset("a")))[0] == [("b", RIGHT)]
