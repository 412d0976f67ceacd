import pytest
import torch

from rarebox.training.augment.views import COMPLETE, PRESUMED, UNLABELLED
from rarebox.training.frozen.pseudo_labels import choose_pseudo_labels, prototype_similarities
from rarebox.training.roi.completeness import Completeness
from rarebox.training.roi.table import RoITable
from rarebox.training.roi.train_head import RoISampler


def completeness(marking, counts, ratio=0.0):
    return Completeness(torch.tensor(marking), torch.tensor(counts).float(), torch.full((len(counts),), ratio))


def test_a_statement_settles_the_doubt_and_evidence_settles_the_rest():
    marking = [[UNLABELLED, PRESUMED, COMPLETE]]
    assert completeness(marking, [500] * 3).doubt(0).tolist() == [1, 0, 0]
    assert completeness(marking, [500] * 3, ratio=1.0).doubt(0).tolist() == [1, 1, 0]


def test_a_few_look_alikes_do_not_let_a_labelled_class_claim_the_objects_of_an_unlabelled_one():
    odds = completeness([[UNLABELLED, PRESUMED]], [5, 90], ratio=0.2).log_odds(torch.tensor(0))
    assert odds.tolist() == [3, -1]


def test_a_partly_marked_class_claims_unmarked_objects_where_no_class_is_unlabelled():
    odds = completeness([[PRESUMED, COMPLETE]], [30, 90], ratio=0.3).log_odds(torch.tensor(0))
    assert odds.tolist() == [3, -1]


def test_without_evidence_the_doubt_falls_smoothly_with_the_boxes():
    doubts = completeness([[PRESUMED] * 100], range(1, 101)).doubt(0)
    assert (doubts[4], doubts[-1]) == (1, 0) and -0.1 < doubts.diff().min() <= doubts.diff().max() <= 0


def test_far_background_counts_little_where_common_classes_are_unlabelled_unless_they_are_everywhere():
    base, shots = [PRESUMED, PRESUMED, UNLABELLED], [UNLABELLED, UNLABELLED, PRESUMED]
    assert completeness([base] * 3 + [shots], [500, 500, 5]).background_weights.tolist() == pytest.approx(
        [1, 1, 1, 0], abs=0.01
    )
    assert completeness([[UNLABELLED] * 3] * 2, [500, 500, 5]).background_weights.tolist() == [1, 1]


def test_pseudo_labels_score_like_the_marked_objects_and_respect_statements():
    def row(view, score, unmarked):
        return [view, 0, 0, 9, 9, 0, score, unmarked, 0]

    rows = torch.tensor(
        [row(0, 0.5, 0), row(0, 0.5, 0), row(0, 0.48, 1), row(0, 0.28, 1), row(0, 0.1, 1), row(1, 0.5, 1)]
    )
    found = choose_pseudo_labels(
        rows, torch.tensor([[PRESUMED], [COMPLETE]]), torch.tensor([False] * 2), torch.tensor([2])
    )
    assert (found.view.tolist(), found.is_sure.tolist(), found.found_ratio.tolist()) == ([0, 0], [True, False], [0.5])


@pytest.mark.parametrize(("alike", "sure"), [(9, 9), (1, 0)])
def test_boxes_that_the_heads_reject_are_pseudo_labels_if_many_are_as_near_the_prototype_as_the_marked_ones(
    alike, sure
):
    marked, unlike = (
        [[0, 0, 0, 9, 9, 0, 0.9, 0, similarity] for similarity in (0.4, 0.5, 0.6)],
        [0, 0, 0, 9, 9, 0, 0.01, 1, 0.2],
    )
    rows = torch.tensor([*marked, unlike, *[[0, 0, 0, 9, 9, 0, 0.01, 1, 0.55]] * alike])
    found = choose_pseudo_labels(rows, torch.tensor([[PRESUMED]]), torch.tensor([False]), torch.tensor([3]))
    assert (found.is_sure.tolist(), found.found_ratio.tolist()) == ([True] * sure, [sure / 2])


def test_the_marked_objects_in_mosaics_do_not_hide_that_most_of_a_class_is_unmarked():
    marked, unmarked = [0, 0, 9, 9, 0, 0.9, 0, 0.5], [0, 0, 9, 9, 0, 0.01, 1, 0.55]
    rows = torch.tensor([[0, *marked]] * 2 + [[0, *unmarked]] * 8 + [[1, *marked]] * 20)
    found = choose_pseudo_labels(rows, torch.tensor([[PRESUMED]] * 2), torch.tensor([False, True]), torch.tensor([2]))
    assert (found.is_sure.tolist(), found.found_ratio.tolist()) == ([True] * 8, [4])


@pytest.mark.parametrize("images", [[1] * 4 + [2] * 4, [1] * 8])
def test_a_marked_object_is_no_nearer_its_prototype_than_an_unmarked_one_even_if_all_are_in_one_image(images):
    features = torch.eye(10)[1:] + torch.eye(10)[0]  # the class's direction, and one of each object's own
    zeros = torch.zeros(8).long()
    objects = RoITable(features[:8], zeros, zeros, zeros, zeros, zeros, zeros, torch.tensor(images), zeros)
    marked, unmarked = prototype_similarities(
        features[[0, 8]], torch.tensor([0, -1]), objects, torch.tensor([1]), torch.tensor([8.0])
    )
    assert marked == pytest.approx(unmarked, abs=0.03) and unmarked > 0.6


@pytest.mark.parametrize("infer", [True, False])
def test_an_unmarked_object_is_never_background_and_is_pseudo_labelled_only_if_that_is_on(infer):
    zeros, objectness = torch.zeros(4).long(), torch.tensor([-1, 0.9, 0.05, 0.9])
    labels, rejected = torch.tensor([0, 2, 2, 2]), torch.tensor([-1, -1, -1, 0])
    table = RoITable(
        torch.zeros(4, 2), labels, zeros, torch.zeros(4, 4), objectness, labels == 2, zeros, zeros, rejected
    )
    sampler = RoISampler.of(table, torch.ones(2), completeness([[UNLABELLED] * 2], [5, 5]), infer=infer)
    assert (sampler.weights > 0).tolist() == [True, infer, True, True]
    may_be = sampler.label_log_prior(torch.arange(4)).isfinite().int().tolist()
    assert may_be == [[1, 0, 0], [1, 1, 1], [0, 0, 1], [0, 1, 1]]
