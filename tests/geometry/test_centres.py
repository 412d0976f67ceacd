import pytest
import torch

from rarebox.geometry.centres import iterative_etf, separation, simplex_etf
from rarebox.model.roi_head import Classifier


def pairwise(centres):
    cosines = centres @ centres.T
    return cosines[~torch.eye(len(centres), dtype=torch.bool)], cosines.diag()


@pytest.mark.parametrize(("count", "width"), [(2, 2), (3, 8), (21, 1024), (1231, 1280)])
def test_class_centres_are_unit_and_equally_far_apart(count, width):
    others, own = pairwise(simplex_etf(count, width))
    assert torch.allclose(own, torch.ones(count), atol=1e-5)
    assert torch.allclose(others, torch.tensor(-1 / (count - 1)), atol=1e-5)


@pytest.mark.parametrize("count", [3, 6, 21])
def test_gradient_ascent_finds_the_etf_in_one_dimension_fewer(count):
    others, _ = pairwise(iterative_etf(count, count - 1))
    assert torch.allclose(others, torch.tensor(-1 / (count - 1)), atol=0.02)


def test_the_closed_form_refuses_too_few_dimensions():
    with pytest.raises(ValueError, match="N = 5 and D = 4"):
        simplex_etf(5, 4)


def test_separation_of_a_square_is_its_side():
    assert separation(torch.tensor([[1.0, 0], [0, 1], [-1, 0], [0, -1]])) == pytest.approx(2**0.5)


@pytest.mark.parametrize(("width", "classes", "wider"), [(256, 1, 256), (256, 255, 256), (1024, 1230, 1280)])
def test_the_projector_widens_for_any_number_of_classes(width, classes, wider):
    classifier = Classifier(width, classes, "etf")
    projected = classifier.projector(torch.rand(2, width))
    assert projected.shape == (2, wider)
    assert torch.allclose(classifier(projected), projected @ simplex_etf(classes + 1, wider).T, atol=1e-5)


def test_the_largest_of_several_background_logits_counts():
    classifier = Classifier(8, 2, "etf", backgrounds=3)
    logits = classifier(classifier.centres[[3, 0]])
    assert torch.allclose(logits, torch.tensor([[-0.25, -0.25, 1.0], [1.0, -0.25, -0.25]]), atol=1e-6)
