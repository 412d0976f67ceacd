import torch

from rarebox.training.roi.replay import Exemplar, LabelStore, ReplayBuffer
from rarebox.training.roi.table import RoITable


def buffer_of(labels, exemplars=0):
    rows, ones = torch.arange(len(labels)), torch.ones(len(labels))
    table = RoITable(
        torch.zeros(len(rows), 2), labels, ones, torch.zeros(len(rows), 4), ones, rows % 2 == 0, rows, rows
    )
    boxes = LabelStore(torch.tensor([1, 1, 2]), torch.tensor([0, 1, 1]), torch.zeros(3, 4))
    view = torch.zeros(2, 2, 2), torch.zeros(1, 4), torch.zeros(1, dtype=torch.long), torch.zeros(0, 4)
    return ReplayBuffer(table, boxes, [Exemplar(*view, torch.tensor([n, 999])) for n in range(exemplars)])


def test_the_buffer_is_bounded_and_keeps_a_rare_class_whole():
    bounded = buffer_of(torch.tensor([0] * 20_000 + [1] * 7 + [-1] * 20_000), exemplars=100).bounded()
    assert torch.bincount(bounded.rois.labels + 1).tolist() == [5000, 4993, 7]
    assert len(bounded.exemplars) == 48


def test_all_that_came_from_an_image_can_be_removed_and_the_counts_follow():
    buffer = ReplayBuffer.from_tensors(buffer_of(torch.tensor([0, 1, 1]), exemplars=3).tensors())
    rest = buffer.without([1])
    assert (buffer.box_counts("ab"), rest.box_counts("ab")) == ({"a": 1, "b": 2}, {"a": 0, "b": 1})
    assert rest.rois.image.tolist() == [int(exemplar.images[0]) for exemplar in rest.exemplars] == [0, 2]
