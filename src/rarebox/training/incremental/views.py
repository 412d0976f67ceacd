"""The views that `add` trains on with a frozen preset: those of the new images, and the replay buffer's exemplars."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from torch import Tensor

from rarebox.config.model_card import ModelCard
from rarebox.data.dataset import Dataset
from rarebox.model.build import ViTDetector
from rarebox.training.augment.plan import ViewBudget, ViewPlanner
from rarebox.training.augment.views import TargetEncoder, View
from rarebox.training.engine.loop import Schedule
from rarebox.training.engine.run import Run
from rarebox.training.frozen.feature_source import FeatureSource
from rarebox.training.frozen.train_proposer import train_proposer
from rarebox.training.frozen.view_dataset import ViewDataset
from rarebox.training.roi.exemplars import Exemplar
from rarebox.training.roi.replay import main_class

MOSAICS_PER_CLASS, MAX_MOSAICS, MAX_EXTRA_VIEWS = 5, 60, 20
STEPS, BATCH, LR = 200, 2, 2e-3  # for two classes. The steps grow with the square root of their number.


class _WithExemplars:
    """A `FeatureSource` that knows the exemplars' views, and asks another for the rest."""

    def __init__(self, source: FeatureSource, exemplars: Mapping[View, Exemplar]) -> None:
        self.source, self.backbone, self.exemplars = source, source.backbone, exemplars

    def read(self, views: Iterable[View]) -> Iterator[Tensor]:
        views, device = list(views), self.backbone.normalise.mean.device
        others = self.source.read(view for view in views if view not in self.exemplars)
        return (
            self.exemplars[view].features().to(device) if view in self.exemplars else next(others) for view in views
        )


def plan_incremental_views(
    card: ModelCard, dataset: Dataset, exemplars: Sequence[Exemplar], features: FeatureSource, run: Run
) -> ViewDataset:
    """Return the exemplars' views, and after them the dataset's. Those of added classes get half of the steps."""
    encoder, added = TargetEncoder(card.counts), [*map(card.classes.index, card.added)]
    old = {e.as_view(f"exemplar {n}", card.classes, features.backbone.patch): e for n, e in enumerate(exemplars)}
    views = list(old)
    if dataset.samples:
        planner = ViewPlanner(card.working_size, card.settings["tile"] or None, encoder.rarity, card.untiled)
        mosaics = min(MAX_MOSAICS, round(MOSAICS_PER_CLASS * sum(encoder.rarity[name] for name in dataset.classes)))
        mirrored = 1 + min(1.0, MAX_EXTRA_VIEWS / len(dataset.samples))
        groups = planner.views(dataset, ViewBudget(len(dataset.samples), mirrored, mosaics, 0))
        views += [view for group in groups for view in group] + planner.mosaics(
            dataset, mosaics * card.resolved_settings.mosaics
        )
    groups_of_views = [main_class(encoder(view).labels, added) for view in views]
    sizes = Counter(groups_of_views)
    repeats = [len(views) * (max(1, len(sizes) - 1) if group < 0 else 1) / sizes[group] for group in groups_of_views]
    return ViewDataset.of(views, repeats, encoder, _WithExemplars(features, old), run)


def finetune_novel_proposer(detector: ViTDetector, card: ModelCard, views: ViewDataset, effort: float) -> ViewDataset:
    """Train the proposer's copy for added classes, and return the views with the evidence of their completeness."""
    if (network := detector.proposer.novel) is None:
        return views
    steps = max(1, round(STEPS * effort * min(4.0, math.sqrt(max(len(card.added), 2) / 2))))
    schedule = Schedule(steps, LR, min(5, steps // 4), max_grad_norm=2.0)
    self_training = effort if card.settings["infer_unmarked"] else None
    return train_proposer("finder", detector, network.requires_grad_(True), views, schedule, BATCH, self_training)
