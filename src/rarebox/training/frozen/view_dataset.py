"""The augmented views that a stage on a frozen backbone trains on, with their features and targets."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from rarebox.progress import track
from rarebox.training.augment.views import TargetEncoder, View
from rarebox.training.engine import distributed
from rarebox.training.engine.run import Run
from rarebox.training.frozen.feature_source import FeatureSource
from rarebox.training.roi.completeness import Completeness
from rarebox.training.roi.exemplars import Exemplar
from rarebox.training.roi.replay import MAX_EXEMPLARS
from rarebox.training.roi.table import RoITable


@dataclass(frozen=True)
class ViewDataset:
    """A list of views, and the means to get each one's features and targets. V: views."""

    views: list[View]
    repeats: np.ndarray  # (V,) how often the proposer sees each in an epoch
    encoder: TargetEncoder
    completeness: Completeness
    features: FeatureSource
    run: Run

    @classmethod
    def of(
        cls, views: list[View], repeats: Sequence[float], encoder: TargetEncoder, features: FeatureSource, run: Run
    ) -> "ViewDataset":
        """Return the dataset with what the labels state of its completeness, and no evidence yet."""
        return cls(views, np.array(repeats), encoder, Completeness.stated(views, encoder), features, run)

    def select(self, indices: Sequence[int]) -> "ViewDataset":
        """Return the dataset of those views alone."""
        completeness = replace(self.completeness, marking=self.completeness.marking[list(indices)])
        views = [self.views[index] for index in indices]
        return replace(self, views=views, repeats=self.repeats[list(indices)], completeness=completeness)

    def subsample(self, indices: Sequence[int], count: int) -> list[int]:
        """Return up to `count` of those indices, in order. Views that are repeated more are the likelier."""
        keys = np.random.default_rng(0).exponential(size=len(indices)) / self.repeats[list(indices)]
        return sorted(indices[place] for place in np.argsort(keys)[:count])

    def exemplars(self, table: RoITable) -> list[Exemplar]:
        """Return the views to keep for `add`: some of each class, and first those with the most unexplained objects.

        `table` has the RoIs of these views.
        """
        table, counts = table.to("cpu"), self.encoder.box_counts
        unexplained = torch.zeros(len(self.views)).index_add(
            0, table.view, table.far_from_gt * table.objectness.clamp(min=0)
        )
        taken: Counter[object] = Counter()

        def turn(index: int) -> tuple[int, int]:
            labels, crop = self.encoder(self.views[index]).labels, self.views[index].crops[0]
            keys = (crop.sample, crop.window), int(labels[counts[labels].argmin()]) if len(labels) else -1
            taken.update(keys[: 1 if taken[keys[0]] else 2])
            return taken[keys[0]], taken[keys[1]]

        chosen = sorted(sorted(unexplained.argsort(descending=True, stable=True).tolist(), key=turn)[:MAX_EXEMPLARS])
        return [Exemplar.of(self.views[n], f, self.encoder) for n, f in self.iter_features(chosen, "Keeping exemplars")]

    def shard_indices(self) -> list[int]:
        """Return the indices of this process's views. With fewer views than processes, some take one twice."""
        return list(distributed.shard(range(len(self.views)))) or [distributed.rank() % len(self.views)]

    def iter_features(
        self, indices: Sequence[int], title: str, total: int | None = None, done: int = 0
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield those views' indices, each with its (h, w, L, D) features, and report progress under the title."""
        found = track(self.features.read(self.views[index] for index in indices), title, total or len(indices), done)
        for features, index in zip(found, indices, strict=True):
            self.run.check_cancelled()
            yield index, features
