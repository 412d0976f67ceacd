import torch
from samples import sample

from rarebox.training.augment.views import Crop, TargetEncoder, View
from rarebox.training.roi.exemplars import Exemplar
from rarebox.training.roi.label_store import LabelStore
from rarebox.training.roi.replay import ReplayBuffer
from rarebox.training.roi.table import RoITable

ENCODER = TargetEncoder({"a": 1, "b": 2})
VIEW = View.of(Crop(sample([[0, 0, 14, 14], [14, 0, 28, 14]], "ba", (42, 28), crowd=[1]), (0, 0, 42, 28), (42, 28)))


def buffer_of(labels, exemplars=0):
    rows, ones = torch.arange(len(labels)), torch.ones(len(labels))
    columns = ones, torch.zeros(len(rows), 4), ones, rows % 2 == 0, rows, rows, 0 * rows - 1
    boxes = LabelStore(torch.tensor([1, 1, 2]), torch.zeros(3).long(), torch.tensor([0, 1, 1]), torch.zeros(3, 4))
    exemplar = Exemplar.of(VIEW, torch.ones(2, 3, 4, 2), ENCODER)
    some = [exemplar._replace(images=torch.tensor([n, 999])) for n in range(exemplars)]
    return ReplayBuffer(RoITable(torch.zeros(len(rows), 2), labels, *columns), boxes, some)


def test_an_exemplar_gives_back_its_labels_and_nearly_its_features_from_half_a_byte_a_value():
    features = 5 + torch.randn(2, 3, 4, 64, generator=torch.Generator().manual_seed(0)) * torch.logspace(-1, 1, 64)
    exemplar = Exemplar.of(VIEW, features, ENCODER)
    assert exemplar.codes.nbytes == features.numel() // 2
    assert (exemplar.features() - features).square().mean() < 0.02 * (features - 5).square().mean()
    view = exemplar.as_view("kept", "ab", 14)
    assert all(map(torch.equal, ENCODER(view), ENCODER(VIEW))) and torch.equal(
        ENCODER.marking(view), ENCODER.marking(VIEW)
    )


def test_the_buffer_is_bounded_and_keeps_a_rare_class_whole():
    bounded = buffer_of(torch.tensor([0] * 20_000 + [1] * 7 + [-1] * 20_000), exemplars=100).bounded()
    assert torch.bincount(bounded.rois.labels + 1).tolist() == [5000, 4993, 7]
    assert len(bounded.exemplars) == 40


def test_all_that_came_from_an_image_can_be_removed_and_the_counts_follow():
    buffer = ReplayBuffer.from_tensors(buffer_of(torch.tensor([0, 1, 1]), exemplars=3).tensors())
    rest = buffer.without([1])
    assert (buffer.labels.box_counts("ab"), rest.labels.box_counts("ab")) == ({"a": 1, "b": 2}, {"a": 0, "b": 1})
    assert rest.rois.image.tolist() == [int(exemplar.images[0]) for exemplar in rest.exemplars] == [0, 2]
