import numpy as np
import pytest

from rarebox.commands.suggest import Suggestion, most_instructive


def test_suggestions_span_the_scores_and_the_images_instead_of_repeating_what_the_model_knows():
    scores = [*np.linspace(0.9, 0.8, 50), *np.linspace(0.7, 0.2, 11), *np.linspace(0.1, 0.05, 50)]
    candidates = [Suggestion(f"{n // 2}.jpg", "a", [0, 0, 9, 9], score) for n, score in enumerate(scores)]
    chosen = most_instructive(candidates, 5, threshold=0.45)
    assert [one.score for one in chosen] == pytest.approx([0.9, 0.725, 0.55, 0.375, 0.2], abs=0.06)
    assert len({one.image for one in chosen}) == 5
    assert most_instructive(candidates[-3:], 5, threshold=0.45) == candidates[-3:]
