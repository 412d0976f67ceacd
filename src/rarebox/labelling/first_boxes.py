"""Proposes the classes that have too few boxes to train on, by matching those boxes as templates."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rarebox.data.dataset import ClassBox, Sample
from rarebox.labelling.framing import Framing
from rarebox.labelling.template_matching import Template, match, template_of
from rarebox.model.vit.dense_proposer import DenseProposer
from rarebox.training.frozen.feature_source import FeatureSource

ENOUGH_BOXES = 12  # to train on, where no image shows the class completely marked
MAX_EXAMPLES, MAX_COUNTER_EXAMPLES = 6, 24  # of a class


def young_classes(labelled: Collection[tuple[Sample, bool]]) -> list[str]:
    """Return the classes of a few boxes, all in images that are partly marked. Each sample comes with that flag."""
    counts = Counter(name for sample, _ in labelled for name in sample.labels)
    whole = {n for sample, is_partial in labelled for n in sample.labels if not is_partial or n in sample.complete}
    return [name for name, count in counts.items() if count < ENOUGH_BOXES and name not in whole]


class FirstBoxes:
    """The templates of the young classes, with rejected boxes and other classes' boxes as counter-examples."""

    def __init__(self, proposer: DenseProposer, features: FeatureSource) -> None:
        self._proposer, self._features = proposer, features
        self._cached: dict[tuple, tuple[bool, Template]] = {}
        # By class and by whether they were cut from a tile, since tiles and whole images differ in scale.
        self._templates: dict[tuple[str, bool], tuple[list[Template], list[Template]]] = {}

    @torch.no_grad()
    def update(self, classes: Sequence[str], samples: Sequence[Sample], framing: Framing, pca_version: int) -> None:
        """Cut the templates from the labelled images, which are given oldest first."""
        earlier, self._cached, self._templates = self._cached, {}, {}

        def templates(boxes: list[tuple[Sample, ClassBox]], from_tile: bool) -> list[Template]:
            found = []
            for sample, (_, xyxy) in boxes:
                key = sample.digest, xyxy, framing, pca_version
                self._cached[key] = self._cached.get(key) or earlier.get(key) or self._cut(sample, xyxy, framing)
                found.append(self._cached[key])
            return [template for is_tile, template in found if is_tile == from_tile]

        marked = [(s, (n, (b[0], b[1], b[2], b[3]))) for s in samples for n, b, crowd, _ in s.objects() if not crowd]
        for name in classes:
            examples = [one for one in marked if one[1][0] == name][-MAX_EXAMPLES:]
            others = [one for one in marked if one[1][0] != name]
            others += [(sample, box) for sample in samples for box in sample.rejected if box[0] == name]
            for from_tile in (False, True):
                if own := templates(examples, from_tile):
                    self._templates[name, from_tile] = own, templates(others[-MAX_COUNTER_EXAMPLES:], from_tile)

    def _cut(self, sample: Sample, xyxy: Sequence[float], framing: Framing) -> tuple[bool, Template]:
        whole, *tiles = framing.views(sample)
        box = np.array([xyxy])
        view = next((tile for tile in tiles if tile.crops[0].place(box)[1][0]), whole)
        tokens = self._proposer.tokens(next(self._features.read([view])))
        return view is not whole, template_of(
            tokens, tokens.new_tensor(view.crops[0].place(box)[0][0]) / self._proposer.patch
        )

    @torch.no_grad()
    def detect(self, features: Tensor, is_tile: bool) -> dict[str, NDArray[np.float64]]:
        """Return, by class, rows of a box in the view's pixels and its score."""
        wanted = {name: own for (name, from_tile), own in self._templates.items() if from_tile == is_tile}
        tokens = self._proposer.tokens(features) if wanted else features
        found = {name: match(tokens, *own) for name, own in wanted.items()}
        patch = self._proposer.patch
        return {n: torch.column_stack([patch * b, scores]).double().cpu().numpy() for n, (b, scores) in found.items()}
