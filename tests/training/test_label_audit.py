import json

import torch
from PIL import Image

import rarebox
from rarebox.training.label_audit import held_out_probabilities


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


def test_swaps_are_found_where_they_are_half_of_a_smaller_class():
    true = (torch.arange(1050) >= 1000).long()
    embeddings = torch.randn(1050, 32, generator=torch.Generator().manual_seed(0))
    embeddings[:, 0] += 8 * true
    given = true.index_fill(0, torch.arange(0, 1000, 20), 1)
    probabilities = held_out_probabilities(embeddings, given, torch.arange(1050) % 97, 2)
    least_likely = probabilities.gather(1, given[:, None])[:, 0].topk(50, largest=False).indices
    assert (given != true)[least_likely].float().mean() >= 0.8
