import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from colour_model import BERRIES, LEAF, LOOK_ALIKE, ColourModel

import rarebox
from rarebox import RareboxError
from rarebox.data.loading.load import load_dataset
from rarebox.labelling import assistant
from rarebox.labelling.annotation import Annotation, Box, Edit
from rarebox.labelling.proposals import balanced_recent


def boxes_of(found):
    return sorted((label, box) for box, _, label in found)


def id_of(project, name):
    return next(id for id, image in project.store.images.items() if image.name == name)


def test_one_box_brings_proposals_here_and_elsewhere_and_none_is_saved(project, photos):
    assert len(project.propose(photos / "1.png")) == 0
    project.set_boxes(photos / "0.png", [BERRIES[0]], ["berry"], complete=False)
    project.learn()
    assert boxes_of(project.propose("0.png")) == [("berry", box) for box in BERRIES[1:]]
    assert boxes_of(project.propose("1.png")) == [("berry", box) for box in BERRIES]
    assert len(project.propose("1.png", min_score=0.1)) == 4
    assert load_dataset(project).box_counts() == {"berry": 1}


def test_proposals_follow_replaced_and_removed_labels(project):
    for name in ("berry", "cherry"):
        project.set_boxes("0.png", [BERRIES[0]], [name], complete=False)
        project.learn()
        assert set(project.propose("1.png").labels) == {name}
    project.set_boxes("0.png", [], [], complete=False)
    project.learn()
    assert len(project.propose("1.png")) == 0


def test_the_project_is_data_that_states_what_is_complete_and_rejected(project, photos):
    project.set_boxes("0.png", np.array([*BERRIES, LEAF]), ["berry"] * 3 + ["leaf"])
    project.set_boxes("1.png", [], [])
    edit = Edit(id_of(project, "2.png"), add=(Box("berry", BERRIES[0]),), reject=(Box("berry", LOOK_ALIKE),))
    project.editor.apply([edit], "")
    samples = {sample.path: sample for sample in load_dataset(project).samples}
    full, empty, partial = (samples.pop(photos / f"{number}.png") for number in range(3))
    assert not samples
    assert full.complete == empty.complete == partial.not_exhaustive == {"berry", "leaf"}
    assert partial.rejected == (("berry", LOOK_ALIKE),) and not partial.complete
    stored = json.loads((project.store.folder / "labels" / "0.json").read_text())
    assert stored["imagePath"] == "../../photos/0.png"


def test_a_reopened_project_has_the_same_labels_and_proposals(project, reopen):
    edit = Edit(id_of(project, "0.png"), add=(Box("berry", BERRIES[0]),), reject=(Box("berry", BERRIES[1]),))
    project.editor.apply([edit], "")
    again = reopen()
    assert again.store.annotations == project.store.annotations
    assert boxes_of(again.propose("0.png")) == [("berry", BERRIES[2])]


def test_next_image_takes_the_most_useful_and_ends_with_none(project, photos):
    project.set_boxes("1.png", [BERRIES[0]], ["berry"])
    order = []
    while path := project.next_image():
        order.append(path.name)
        project.set_boxes(path, [BERRIES[0]], ["berry"])
        project.learn()
    assert order == ["3.png", "2.png", "0.png"]


def test_precision_and_recall_are_of_the_proposals_before_they_were_corrected(project, reopen):
    project.set_boxes("0.png", [BERRIES[0]], ["berry"])
    project.propose("1.png")
    project.set_boxes("1.png", [LEAF], ["leaf"], complete=False)
    project.learn()
    assert "leaf" not in project.propose("1.png").labels and project.statistics()[0].precision is None
    project.set_boxes("1.png", [*BERRIES[:2], LOOK_ALIKE, (350, 250, 390, 290), LEAF], ["berry"] * 4 + ["leaf"])
    berry, leaf = reopen().statistics()
    assert (berry.boxes, berry.precision, berry.recall) == (5, 2 / 3, 2 / 4)
    assert (leaf.precision, leaf.recall) == (None, 0)


def test_classes_are_renamed_merged_and_deleted_and_all_of_it_is_undone(project, reopen):
    project.set_boxes("0.png", [*BERRIES[:2], LEAF], ["berry", "cherry", "leaf"])
    project.set_boxes("1.png", [BERRIES[0]], [" BERRY "])
    before, editor = dict(project.store.annotations), project.editor
    editor.rename_class("berry", "fruit")
    editor.rename_class("cherry", "Fruit")
    editor.delete_class("leaf")
    assert project.classes == ["fruit"] and load_dataset(project).box_counts() == {"fruit": 3}
    for _ in range(3):
        editor.undo()
    assert reopen().store.annotations == before and project.classes == ["berry", "cherry", "leaf"]
    editor.redo()
    assert project.classes == ["fruit", "cherry", "leaf"]


def test_complete_images_can_be_reopened_for_a_late_class(project):
    project.set_boxes("0.png", [BERRIES[0]], ["berry"])
    project.set_boxes("1.png", [LEAF], ["leaf"])
    project.editor.reopen_for("leaf")
    project.learn()
    assert boxes_of(project.propose("0.png")) == [("leaf", LEAF)]
    first = load_dataset(project).samples[0]
    assert (first.complete, first.not_exhaustive) == ({"berry"}, {"leaf"})


@pytest.mark.parametrize(
    ("boxes", "labels", "message"),
    [
        ([[0, 0, 10]], ["a"], "shape"),
        ([[0, 0, 10, 10]], [], "shape"),
        ([[0, 0, 10, 10]], "a", "list of class names"),
        ([[0, 0, 10, 10]], [" "], "cannot be a class"),
        ([[50, 50, 10, 10]], ["a"], "covers nothing"),
        ([[0, 0, float("nan"), 10]], ["a"], "covers nothing"),
        ([[500, 0, 600, 10]], ["a"], "covers nothing"),
    ],
)
def test_bad_boxes_are_refused_and_change_nothing(project, boxes, labels, message):
    project.set_boxes("0.png", [LEAF], ["leaf"])
    with pytest.raises(RareboxError, match=message):
        project.set_boxes("0.png", boxes, labels)
    assert boxes_of(project.boxes("0.png")) == [("leaf", LEAF)] and project.classes == ["leaf"]


def test_a_path_outside_the_images_is_refused(project, tmp_path):
    with pytest.raises(RareboxError, match="not one of the images"):
        project.propose(tmp_path / "other.png")


def test_the_model_learns_from_a_bounded_set_that_keeps_rare_classes(project, monkeypatch):
    def labelled(name):
        return Annotation((9, 9), (Box(name, (0, 0, 1, 1)),))

    annotations = {"old": labelled("rare")} | {str(number): labelled("common") for number in range(9)}
    assert set(balanced_recent(annotations, 3)) == {"old", "8", "7"}
    monkeypatch.setattr(assistant, "MAX_LEARNED_IMAGES", 2)
    for number in range(4):
        project.set_boxes(f"{number}.png", [LEAF], ["leaf"])
        project.learn()
    assert {path.name for path in project.assistant.model.labels} == {"2.png", "3.png"}


def test_a_model_s_classes_come_first_and_keep_their_spelling(photos, tmp_path):
    model = Path(__file__).parents[1] / "model" / "format1" / "model"
    project = rarebox.Project(photos, tmp_path / "project", model, learner=ColourModel)
    first = project.classes[0]
    project.set_boxes("0.png", [LEAF], [first.upper()])
    assert project.boxes("0.png").labels == (first,)
    with pytest.raises(RareboxError, match="rarebox edit"):
        project.editor.rename_class(first, "other")


def test_opening_a_project_and_labelling_need_no_torch(photos, tmp_path):
    script = (
        "import sys, rarebox, rarebox.commands.label; p = rarebox.Project(*sys.argv[1:]); p.propose(p.next_image());"
        "p.set_boxes('0.png', [[1, 1, 9, 9]], ['a']); assert callable(rarebox.label) and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, photos, tmp_path / "project"], check=True)
