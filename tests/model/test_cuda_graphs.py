"""What a CUDA graph could not capture, found without a GPU. test_gpu.py runs the graphs themselves."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import rarebox
from rarebox.model import cuda_graphs
from rarebox.model.serialization import load_detector
from rarebox.training.engine import loop


class HostTransfers(TorchDispatchMode):
    """Lists the operations that read a tensor's values on the host, or make a tensor from the host's values."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        if operation is torch.ops.aten.index.Tensor:
            reads = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        if reads or operation is torch.ops.aten.lift_fresh.default:
            self.found.append(str(operation))
        return operation(*arguments, **(options or {}))


@pytest.mark.parametrize("work", [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: x + x.new_tensor([1, 2])])
def test_host_transfers_are_noticed(work):
    with HostTransfers() as transfers:
        work(torch.ones(2))
    assert transfers.found


def test_training_steps_and_prediction_leave_the_host_out(tmp_path, scenes, tiny, random_backbone, monkeypatch):
    transfers, accumulate, criteria = HostTransfers(), loop._accumulate, set()

    def watched(network, micro_batches):
        assert all(map(loop._is_all_tensors, micro_batches))
        criteria.add(type(network))
        with transfers:
            return accumulate(network, micro_batches)

    monkeypatch.setattr(loop, "_accumulate", watched)
    # Only on a CPU does one_hot read the labels, to check their range.
    monkeypatch.setattr(F, "one_hot", lambda labels, count: labels[:, None] == torch.arange(count))
    options = tiny | {"preset": "tiny", "refiner": random_backbone("resnet18"), "effort": 0.01}
    rarebox.train(scenes.base, scenes.shots, out=tmp_path / "model", **options)
    detector, pixels = load_detector(tmp_path / "model")[1], torch.zeros(2, 64, 64, 3, dtype=torch.uint8)
    token = cuda_graphs._excesses.set([])
    with transfers, torch.no_grad():
        detector(pixels)
        detector.refiner(pixels, torch.arange(2))
    cuda_graphs._excesses.reset(token)
    assert len(criteria) >= 3 and transfers.found == []
