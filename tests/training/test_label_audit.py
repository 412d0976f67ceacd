import json

from PIL import Image

import rarebox


def test_a_wrong_class_a_missing_box_and_a_loose_box_are_found_in_the_training_data(good_model, scenes, tmp_path):
    data = json.loads(scenes.base.read_text())
    swapped, missing, loose = (data["annotations"][index] for index in (0, 10, 20))
    swapped["category_id"] = 3 - swapped["category_id"]
    data["annotations"].remove(missing)
    loose["bbox"][2] *= 0.42
    (tmp_path / "edited.json").write_text(json.dumps(data))
    summary = rarebox.check(
        tmp_path / "edited.json", images=scenes.base.parent, model=good_model, sheet=tmp_path / "s.png"
    )
    found = {(one["kind"], int(one["image"][-7:-4]) + 1) for one in summary["findings"][:5]}
    assert {
        ("wrong-class", swapped["image_id"]),
        ("missing-box", missing["image_id"]),
        ("loose-box", loose["image_id"]),
    } <= found
    assert summary.findings[0].kind == "wrong-class" and Image.open(tmp_path / "s.png").width > 400
