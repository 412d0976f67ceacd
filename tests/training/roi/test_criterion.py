import math

import pytest
import torch
from torch import nn

from rarebox.config.methods import Stage
from rarebox.model.roi_head import Classifier, RoIHead
from rarebox.training.roi.criterion import ClassCounts, HeadCriterion, RoIBatch

COUNTS = ClassCounts(torch.tensor([500.0, 5, 500]), torch.tensor([200, 5, 205]))


def new_head(**options):
    torch.manual_seed(0)
    return RoIHead(nn.Sequential(nn.Linear(6, 16), nn.ReLU()), 16, Classifier(16, 2, "etf"), **options)


def rois(count=30, label_log_prior=None):
    features, labels = torch.randn(count, 6, generator=torch.Generator().manual_seed(1)), torch.arange(count) % 3
    return RoIBatch(features, labels, torch.ones(count, 4), (labels < 2).float(), label_log_prior)


def test_distillation_moves_the_margins_and_the_student_but_neither_centres_nor_teacher():
    head = new_head()
    criterion = HeadCriterion(head, Stage("distillation", trains="head", margins="learned", distil=True), COUNTS)
    before = {name: value.clone() for name, value in head.state_dict().items()}
    assert torch.allclose(criterion.margins, COUNTS.margins)
    optimiser = torch.optim.SGD(criterion.parameters(), 0.1, weight_decay=0.01)
    for _ in range(20):
        optimiser.zero_grad()
        sum(criterion(rois()).values()).backward()
        optimiser.step()
    assert torch.equal(head.classifier.centres, before["classifier.fixed"])
    assert all(torch.equal(value, before[name]) for name, value in criterion.teacher.state_dict().items())
    assert not torch.equal(head.classifier.projector.weight, before["classifier.projector.weight"])
    assert (criterion.margins - COUNTS.margins).abs().max() > 0.05


@pytest.mark.parametrize("shared", [False, True])
def test_box_regression_reads_the_projected_feature_only_in_that_ablation(shared):
    head = new_head(shared_feature=shared)
    HeadCriterion(head, Stage("prior"), COUNTS)(rois())["box"].backward()
    assert (head.classifier.projector.weight.grad is not None) == shared


def test_margins_apply_in_training_only():
    head = new_head()
    head.trunk[0].weight.data.zero_(), head.trunk[0].bias.data.zero_()
    criterion = HeadCriterion(head, Stage("prior", margins="prior"), COUNTS)
    assert criterion(rois(3))["class"].item() == pytest.approx((2 * math.log(2.01) + math.log(201)) / 3)
    assert head.probabilities(head(torch.ones(1, 6)).logits)[0].tolist() == pytest.approx([1 / 3, 1 / 3])


@pytest.mark.parametrize(("odds", "loss"), [(3.0, math.log(3)), (0.1, 0.0)])
def test_an_unmarked_region_teaches_only_when_the_head_is_sure_of_it(odds, loss):
    head = new_head()
    head.trunk[0].weight.data.zero_(), head.trunk[0].bias.data.zero_()
    batch = rois(1, label_log_prior=torch.tensor([[-1.0, odds, 0.0]]))
    assert HeadCriterion(head, Stage("joint"), COUNTS)(batch)["class"].item() == pytest.approx(loss)


def test_a_base_stage_never_scores_the_novel_classes():
    head = new_head()
    HeadCriterion(head, Stage("base", data="base"), ClassCounts(torch.tensor([500.0, 0, 500]), COUNTS.images))
    assert head.probabilities(head(rois().features).logits)[:, 1].max() == 0


def test_tuning_the_last_layers_leaves_the_trunk_alone():
    criterion = HeadCriterion(new_head(), Stage("tuning", trains="last layers"), COUNTS)
    learning = {name for name, weight in criterion.named_parameters() if weight.requires_grad}
    assert learning == {"head.classifier.projector.weight", "head.box.weight", "head.box.bias"}


def test_a_rejected_roi_lowers_its_rare_class_whatever_the_margin_and_no_other():
    head = new_head()
    head.trunk[0].weight.data.zero_(), head.trunk[0].bias.data.zero_()
    batch = rois(1, label_log_prior=torch.tensor([[0.0, -math.inf, 0.0]]))
    terms = HeadCriterion(head, Stage("prior", margins="prior"), COUNTS)(batch)
    assert terms["exclusion"].item() == pytest.approx(-math.log(2 / 3))
