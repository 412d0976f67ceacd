import json

import pytest

import rarebox
from rarebox.data.synthetic import write_scenes


def kinds(*data):
    return [(problem.kind, problem.message.split()[0]) for problem in rarebox.check(*data).problems]


def test_check_names_a_class_with_every_second_box_removed_and_not_a_fully_marked_one(tmp_path):
    data = json.loads((path := write_scenes(tmp_path / "discs.json", [["disc"] * 4] * 6, ["disc"], 112)).read_text())
    assert kinds(path) == []
    path.write_text(json.dumps(data | {"annotations": data["annotations"][::2]}))
    assert kinds(path) == [("partly-marked", "'disc'")]


@pytest.mark.parametrize("folders", [["30-boxes"], ["30-boxes", "confirmed"]])
def test_check_names_the_red_cells_of_which_a_few_are_marked(real_data, folders):
    assert ("partly-marked", "'RBC'") in kinds(*(real_data / "blood-partial" / folder for folder in folders))


def test_check_does_not_take_clutter_for_unmarked_fish(real_data):
    assert "partly-marked" not in dict(kinds(real_data / "aquarium/base.json"))
