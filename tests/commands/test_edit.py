import numpy as np
import pytest

import rarebox
from rarebox import RareboxError
from rarebox.cli import main
from rarebox.data.synthetic import write_scenes


@pytest.fixture(scope="module")
def with_gears(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("edit")
    gears = write_scenes(folder / "gears.json", [["gear"]] * 3, ["gear"], 112)
    return rarebox.add(tiny_model, gears, out=folder / "m", effort=0.05).model


def detect(model, scenes):
    return rarebox.load(model).detect(scenes.test.parent / "test/test-000.png", min_score=0)[0]


def test_renaming_and_removing_leave_the_other_boxes_as_they_were(with_gears, scenes, tmp_path, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["edit", str(with_gears), "--out", str(tmp_path / "m"), "--rename", "Disc=a=b", "--remove", "star"])
    assert "a=b, triangle, gear" in capsys.readouterr().out
    before, after = detect(with_gears, scenes), detect(tmp_path / "m", scenes)
    for old, new in (("disc", "a=b"), ("gear", "gear")):
        np.testing.assert_allclose(after.filter(new).best(3).scores, before.filter(old).best(3).scores, rtol=1e-5)


def test_merged_classes_add_up_and_the_result_takes_another_class(with_gears, scenes, tmp_path):
    merged = rarebox.edit(with_gears, out=tmp_path / "m", rename={"triangle": "disc", "gear": "star"})
    old, new = rarebox.load(with_gears).card.counts, rarebox.load(merged).card.counts
    assert new == {"disc": old["disc"] + old["triangle"], "star": old["star"] + old["gear"]}
    assert detect(merged, scenes).filter("disc").scores.max() > detect(with_gears, scenes).filter("disc").scores.max()
    squares = write_scenes(tmp_path / "squares.json", [["square"]] * 2, ["square"], 112)
    added = rarebox.add(merged, squares, out=tmp_path / "more", effort=0.05)
    assert rarebox.load(added).card.counts == new | {"square": 2} and len(detect(added, scenes))
    rarebox.edit(added, out=added, remove=["square", "star"], overwrite=True)
    assert set(detect(added, scenes).labels) == {"disc"}


def test_a_new_name_that_nearly_merges_is_pointed_out(tiny_model, tmp_path, caplog):
    rarebox.edit(tiny_model, out=tmp_path / "m", rename={"star": "discs"})
    assert "'discs' looks like 'disc'" in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "nothing to edit"),
        ({"remove": "yak"}, "no class 'yak'"),
        ({"rename": "disc"}, "OLD=NEW"),
        ({"rename": "disc= "}, "needs a new name"),
        ({"remove": ["disc", "star", "triangle"]}, "must stay"),
    ],
)
def test_a_wrong_edit_writes_nothing(tiny_model, tmp_path, options, cause):
    with pytest.raises(RareboxError, match=cause):
        rarebox.edit(tiny_model, out=tmp_path / "m", **options)
    assert not (tmp_path / "m").exists()
