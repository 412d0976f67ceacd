"""The views that a stage on a frozen backbone learns from, with their features and labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from rarebox.progress import track
from rarebox.training.augment.views import TargetEncoder, View
from rarebox.training.engine import distributed
from rarebox.training.frozen.dense_loss import cell_targets
from rarebox.training.frozen.feature_cache import FeatureCache
from rarebox.training.roi.table import partially_labelled_views


@dataclass(frozen=True)
class ViewDataset:
    views: list[View]
    repeats: np.ndarray  # how often the proposer sees each, in an epoch
    labeller: TargetEncoder
    cache: FeatureCache

    @cached_property
    def not_exhaustive(self) -> Tensor:
        return torch.stack([self.labeller.not_exhaustive_classes(view) for view in self.views])

    @cached_property
    def untrusted(self) -> list[bool]:
        return partially_labelled_views(self.not_exhaustive, self.labeller.is_novel).tolist()

    def share(self) -> list[int]:
        """Return the numbers of this process's views. With fewer views than processes, some take one twice."""
        return list(distributed.shard(range(len(self.views)))) or [distributed.rank() % len(self.views)]

    def read(
        self, numbers: Sequence[int], title: str, total: int | None = None, done: int = 0
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield those views' numbers, each with its (h, w, L, D) features."""
        found = track(self.cache.read(self.views[number] for number in numbers), title, total or len(numbers), done)
        return ((number, features) for (_, features), number in zip(found, numbers, strict=True))

    def targets(self, number: int, features: Tensor, probes: Tensor) -> Tensor:
        """Return a view's `cell_targets`. What the probes liken to a class that may be unmarked is no background."""
        marks = self.labeller(self.views[number]).to(features.device)
        likeness = ((features[:, :, -1].float() @ probes[:-1] + probes[-1]) * marks.open).amax(dim=-1)
        return cell_targets(marks, likeness, self.untrusted[number], self.cache.backbone.patch)
