import pytest
import torch

from rarebox.config.architecture import ViTArchitecture
from rarebox.model.vit.dense_proposer import DenseOutput, DenseProposer


def test_each_side_is_voted_by_the_cell_that_is_sure_of_it():
    boxes, log_errors, logits = torch.zeros(1, 8, 8, 4), torch.zeros(1, 8, 8, 4), torch.full((1, 8, 8), -20.0)
    boxes[0, 2, 2], boxes[0, 2, 3] = torch.tensor([10.0, 10, 54, 50]), torch.tensor([6.0, 10, 50, 50])
    log_errors[0, 2, 2, 0] = log_errors[0, 2, 3, 2] = -4
    logits[0, 2, 2], logits[0, 2, 3] = 2.0, 1.9
    found, objectness = DenseProposer(8, 16, ViTArchitecture()).decode(DenseOutput(logits, boxes, log_errors), 2)
    assert found[0, 0].tolist() == pytest.approx([10, 10, 50, 50], abs=0.05)
    assert objectness[0].tolist() == pytest.approx([0.8808, 0], abs=1e-3)
