"""Training on a frozen backbone: first the proposer on cached features, then the head on RoIs that are pooled once."""

import math

import torch

from rarebox.config.methods import Stage, repeat_threshold_of
from rarebox.config.model_card import ModelCard
from rarebox.data.dataset import Dataset
from rarebox.data.sampling import class_repeats, repeat_factors
from rarebox.model.build import ViTDetector
from rarebox.training.augment.plan import ViewBudget, ViewPlanner
from rarebox.training.augment.views import TargetEncoder
from rarebox.training.engine.loop import Schedule
from rarebox.training.engine.run import Run
from rarebox.training.frozen.extract_rois import extract_rois
from rarebox.training.frozen.feature_cache import DiskFeatureCache
from rarebox.training.frozen.feature_source import FeatureSource
from rarebox.training.frozen.proposer_data import fit_projection
from rarebox.training.frozen.train_proposer import train_proposer
from rarebox.training.frozen.view_dataset import ViewDataset
from rarebox.training.roi.criterion import ClassCounts, HeadCriterion
from rarebox.training.roi.table import RoIFeatures
from rarebox.training.roi.train_head import RoISampler, head_steps, quick_stage_effort, train_head

VIEWS = 450  # to which small data is augmented. The proposer's steps grow with the square root of any more.


class FrozenTrainer:
    """The `Trainer` of the presets with a frozen ViT. By default its features come from the disk cache."""

    def __init__(self, detector: ViTDetector, card: ModelCard, run: Run, features: FeatureSource | None = None) -> None:
        self.detector, self.settings, self.run = detector, card.resolved_settings, run
        self.encoder = TargetEncoder(card.counts)
        self.planner = ViewPlanner(card.working_size, self.settings.tile or None, self.encoder.rarity, card.untiled)
        self.features = features or DiskFeatureCache(detector.backbone, run.device)
        self.views: ViewDataset | None = None
        self._latest: tuple[str, RoIFeatures] | None = None  # the next stage often has the same subset of the data

    def _budget(self, stage: Stage, dataset: Dataset) -> ViewBudget:
        fraction, rarity = min(1.0, self.settings.effort), self.encoder.rarity
        views = round(VIEWS * fraction)
        mosaics = (
            round(min(15 * sum(rarity.values()), 30 + len(dataset.samples) // 20) * fraction) * self.settings.mosaics
        )
        if stage.data in ("balanced", "novel"):
            return ViewBudget(0, 2, mosaics, 2 * views)
        rare_images = sum(max((rarity.get(name, 0) for name in s.labels), default=0) for s in dataset.samples)
        spare = max(VIEWS, len(dataset.samples) // 4)
        return ViewBudget(views, min(4, 1 + int(spare / max(1, rare_images))), mosaics, 2 * views)

    def _plan(self, stage: Stage, dataset: Dataset) -> ViewDataset:
        """Plan the views of a stage's data, with its repeat factors."""
        budget = self._budget(stage, dataset)
        groups, mosaics = self.planner.views(dataset, budget), self.planner.mosaics(dataset, budget.mosaics)
        labels = [group[0].crops[0].sample.labels for group in groups]
        factors = repeat_factors(labels, repeat_threshold_of(self.settings, stage, labels))
        repeats = [factor / len(group) for factor, group in zip(factors, groups, strict=True) for _ in group]
        views, encoder = [view for group in groups for view in group] + mosaics, TargetEncoder(dataset.box_counts())
        return ViewDataset.of(views, repeats + [1.0] * len(mosaics), encoder, self.features, self.run)

    def _train_proposer(self, stage: Stage, views: ViewDataset) -> ViewDataset:
        settings, proposer, name = self.settings, self.detector.proposer, f"{stage.name} proposer"
        growth = min(8.0, max(0.6, math.sqrt(len(views.views) / VIEWS)))
        steps = settings.base_steps(growth) * settings.effort * stage.length
        schedule = Schedule(max(1, round(steps)), settings.rate, min(30, round(steps / 4)), max_grad_norm=2.0)
        fit_projection(name, proposer, views)
        trains_all = stage.trains == "everything"
        proposer.requires_grad_(trains_all)
        if not trains_all:
            self.detector.add_retentive_head().requires_grad_(True)
        effort = settings.effort if trains_all and settings.infer_unmarked else None
        return train_proposer(name, self.detector, proposer, views, schedule, settings.batch_size, effort)

    def _rois(self, stage: Stage, dataset: Dataset) -> RoIFeatures:
        """Train the proposer if the stage does, and pool the RoIs of the stage's data."""
        trains_proposer = stage.trains in ("everything", "second head")
        if trains_proposer or self._latest is None or self._latest[0] != stage.data:
            self._latest, views = None, self._plan(stage, dataset)
            if trains_proposer:
                views = self._train_proposer(stage, views)
            self.views, self._latest = views, (stage.data, extract_rois(stage.name, self.detector, views))
        return self._latest[1]

    def train(self, stage: Stage, dataset: Dataset, counts: ClassCounts) -> HeadCriterion:
        """Run one stage."""
        rois, labels, boxes = (
            self._rois(stage, dataset),
            [sample.labels for sample in dataset.samples],
            counts.boxes[:-1],
        )
        repeats = class_repeats(labels, repeat_threshold_of(self.settings, stage, labels))
        weights = boxes * torch.tensor([repeats.get(name, 1.0) for name in dataset.classes])
        sampler = RoISampler.of(rois.reliable(), weights, rois.completeness, infer=self.settings.infer_unmarked)
        criterion = HeadCriterion(self.detector.head, stage, counts, self.run.generator, self.detector.base_head)
        steps = head_steps(len(weights), quick_stage_effort(self.settings.effort))
        train_head(stage.name, criterion, sampler, steps, self.run)
        return criterion

    def extract_rois(self, dataset: Dataset) -> RoIFeatures:
        """Return the pooled RoIs of all the data."""
        return self._rois(Stage("extraction", trains="head"), dataset)
