import pytest
from data.builders import BOX, coco_with_images

from rarebox.data.class_names import near_duplicate_names
from rarebox.data.loading.training_data import load_training_data

ALIKE = "Platelet|Platelets,Platelets|Platlets,platelet|platele,box|boxes,berry|Berries,red cell|red_cell"
ALIKE += ",RedCell|red cell,person|persn,truck|trukc,bicycle|bicicle,forêt|foret,class 1|class1,red cells|red-cell"
ALIKE += ",cat|cat.,cat|ｃａｔ"
APART = "white-king|white-knight,class1|class2,cat|car,class-a|class-b,typeA|typeB,classa|classb,carrot|parrot,K|k"
APART += ",mouse|moose,A|A-,1.5|15,10S|10,AS|A,class1|class11,plane|planet,Pawn|pawn"


@pytest.mark.parametrize("pair", [*ALIKE.split(","), *APART.split(",")])
def test_near_duplicates_are_plurals_separators_and_typing_errors(pair):
    first, second = pair.split("|")
    assert near_duplicate_names([first, second]) == [(second, first)] * (pair in ALIKE.split(","))


def test_a_new_name_beside_a_model_s_class_is_a_warning_and_two_known_names_are_not(tmp_path, caplog):
    source = coco_with_images(tmp_path / "a.json", {"a.jpg": [("Platelet", BOX), ("cats", BOX)]})
    (problem,) = load_training_data([source], None, ["Platelets", "cat", "cats"]).problems
    assert problem.kind == "near-duplicate-class" and "'Platelet' looks like 'Platelets'" in caplog.text
