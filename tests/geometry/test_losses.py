import gzip
import json
import math
from collections import Counter

import pytest
import torch
from torch.nn import functional as F

from rarebox.geometry import losses
from rarebox.geometry.margins import adapted_margins, prior_margins


def test_margins_of_voc_split_1_are_the_published_ones(real_data):
    counts = Counter()
    for path in (real_data / "voc-boxes").glob("*.json.gz"):
        content = json.loads(gzip.decompress(path.read_bytes()))
        names = {category["id"]: category["name"] for category in content["categories"]}
        counts.update(names[box["category_id"]] for box in content["annotations"])
    counts = dict(counts) | dict.fromkeys(["bird", "bus", "cow", "motorbike", "sofa"], 5) | {"background": 7000}
    margins = dict(zip(counts, prior_margins(torch.tensor([*counts.values()]).float()).tolist(), strict=True))
    assert [round(margins[name], 2) for name in ("sofa", "background", "person")] == [9.17, 1.93, 1.13]


def test_margins_by_hand():
    assert prior_margins(torch.tensor([1.0, 3, 4])).tolist() == pytest.approx(
        [math.log(8), math.log(8 / 3), math.log(2)]
    )


def test_learnable_margins_start_at_the_prior_and_stay_a_distribution():
    prior = prior_margins(torch.tensor([5.0, 900, 100]))
    assert torch.allclose(adapted_margins(prior, torch.zeros(3)), prior)
    assert (-adapted_margins(prior, torch.tensor([2.0, -1, 0.5]))).exp().sum() == pytest.approx(1)


def test_zero_margins_give_cross_entropy():
    logits, labels = torch.randn(9, 4, generator=torch.Generator().manual_seed(0)), torch.arange(9) % 4
    expected = -logits.log_softmax(dim=1)[torch.arange(9), labels].mean()
    assert losses.margin_loss(logits, F.one_hot(labels).float(), torch.zeros(4)) == pytest.approx(expected)


def test_with_no_evidence_the_loss_of_a_class_is_its_margin():
    margins = prior_margins(torch.tensor([1.0, 99]))
    assert losses.margin_loss(torch.zeros(1, 2), torch.tensor([[1.0, 0]]), margins) == pytest.approx(math.log(100))


def test_distillation_targets_are_half_label_and_half_teacher():
    margins = prior_margins(torch.tensor([1.0, 3]))
    targets = losses.distillation_targets(torch.tensor([[1.0, 0]]), torch.zeros(1, 2), margins)
    assert targets[0].tolist() == pytest.approx([0.625, 0.375])


def test_dot_regression_by_hand():
    assert losses.dot_regression_loss(torch.tensor([[0.6, -1.0]]), torch.tensor([[1.0, 0]])) == pytest.approx(0.08)


def test_acsl_spares_wrong_classes_unless_they_are_confused():
    softplus = lambda x: math.log1p(math.exp(x))  # noqa: E731
    logits, rates = torch.tensor([[0.0, 2.0, 0.5, -1.0]]), torch.tensor([1.0, 0.0, 0.0, 1.0])
    assert losses.acsl_loss(logits, torch.eye(4)[:1], rates) == pytest.approx(softplus(0) + softplus(2))
    assert losses.acsl_loss(logits, torch.eye(4)[3:], rates) == pytest.approx(softplus(0) + softplus(1))


def test_consistency_is_the_kl_divergence_from_the_tuned_head():
    tuned, base = torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[0.25, 0.75]]).log()
    assert losses.consistency_loss(tuned, base) == pytest.approx(0.5 * math.log(2) + 0.5 * math.log(2 / 3))
