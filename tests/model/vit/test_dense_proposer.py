import pytest
import torch

from rarebox.config.architecture import ViTArchitecture
from rarebox.model.vit.dense_proposer import DenseOutput, DenseProposer, cell_centres


def test_each_side_is_voted_by_the_cell_that_is_sure_of_it():
    boxes, log_errors, logits = torch.zeros(1, 8, 8, 4), torch.zeros(1, 8, 8, 4), torch.full((1, 8, 8), -20.0)
    boxes[0, 2, 2], boxes[0, 2, 3] = torch.tensor([10.0, 10, 54, 50]), torch.tensor([6.0, 10, 50, 50])
    log_errors[0, 2, 2, 0] = log_errors[0, 2, 3, 2] = -4
    logits[0, 2, 2], logits[0, 2, 3] = 2.0, 1.9
    found, objectness = DenseProposer(8, 16, ViTArchitecture()).decode(DenseOutput(logits, boxes, log_errors), 2)
    assert found[0, 0].tolist() == pytest.approx([10, 10, 50, 50], abs=0.05)
    assert objectness[0].tolist() == pytest.approx([0.8808, 0], abs=1e-3)


@pytest.mark.parametrize(("objects_across", "limit", "proposals"), [(3, 2000, 100), (20, 2000, 500), (20, 300, 300)])
def test_a_crowded_image_gets_room_for_every_object_up_to_the_limit(objects_across, limit, proposals, monkeypatch):
    logits, centres = torch.full((1, 40, 40), -20.0), cell_centres(40, 40, 8, torch.device("cpu"))[None]
    logits[0, : 2 * objects_across : 2, : 2 * objects_across : 2] = 2.0
    cells = DenseOutput(logits, torch.cat([centres - 4, centres + 4], dim=-1), torch.zeros(1, 40, 40, 4))
    proposer = DenseProposer(8, 16, ViTArchitecture())
    monkeypatch.setattr(proposer, "forward", lambda _: cells)
    found = proposer.propose(torch.zeros(1, 20, 20, 4, 2), (320, 320), 100, limit)
    assert (found.own, int((found.objectness > 0.5).sum())) == (proposals, min(objects_across**2, limit))
