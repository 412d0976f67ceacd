"""The augmented views that a stage on a frozen backbone trains on, with their features and targets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from rarebox.progress import track
from rarebox.training.augment.views import TargetEncoder, View
from rarebox.training.engine import distributed
from rarebox.training.engine.run import Run
from rarebox.training.frozen.dense_loss import cell_targets
from rarebox.training.frozen.feature_source import FeatureSource
from rarebox.training.roi.table import partially_labelled_views


@dataclass(frozen=True)
class ViewDataset:
    """A list of views, and the means to get each one's features and targets. V: views. C: classes."""

    views: list[View]
    repeats: np.ndarray  # (V,) how often the proposer sees each in an epoch
    encoder: TargetEncoder
    features: FeatureSource
    run: Run

    @cached_property
    def not_exhaustive(self) -> Tensor:
        """(V, C) flags of the classes of which a view may hold unmarked objects."""
        return torch.stack([self.encoder.not_exhaustive_classes(view) for view in self.views])

    @cached_property
    def _is_partial(self) -> list[bool]:
        return partially_labelled_views(self.not_exhaustive, self.encoder.is_novel).tolist()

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

    def dense_targets(self, index: int, features: Tensor, probes: Tensor) -> Tensor:
        """Return a view's `cell_targets`. Cells with a high LDA score for a partly marked class are ignored."""
        targets = self.encoder(self.views[index]).to(features.device)
        probe_score = ((features[:, :, -1].float() @ probes[:-1] + probes[-1]) * targets.not_exhaustive).amax(dim=-1)
        return cell_targets(targets, probe_score, self._is_partial[index], self.features.backbone.patch)
