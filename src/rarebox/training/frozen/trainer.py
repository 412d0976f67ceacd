"""Training on a frozen backbone: first the proposer on cached features, then the head on regions pooled once."""

import math
from collections.abc import Collection, Sequence

import numpy as np
import torch

from rarebox.config.methods import Stage, repeat_threshold_of
from rarebox.config.settings import Settings
from rarebox.data.dataset import Dataset
from rarebox.data.sampling import class_repeats, repeat_factors
from rarebox.model.build import working_size
from rarebox.model.detector import Detector
from rarebox.training.augment.plan import ViewBudget, plan_views
from rarebox.training.augment.views import TargetEncoder
from rarebox.training.engine.loop import Schedule
from rarebox.training.engine.run_dir import RunDir
from rarebox.training.frozen.extract_rois import pool
from rarebox.training.frozen.feature_cache import FeatureCache
from rarebox.training.frozen.train_proposer import train_proposer
from rarebox.training.frozen.view_dataset import ViewDataset
from rarebox.training.roi.criterion import ClassCounts, HeadCriterion
from rarebox.training.roi.table import RoIFeatures
from rarebox.training.roi.train_head import RoISampler, head_steps, teach

VIEWS = 450
PROPOSER_STEPS = {"fast": 700, "accurate": 1400}  # for that many views, and in step with their square root


class FrozenTrainer:
    background_share = 1.0  # half of every batch is background

    def __init__(
        self, detector: Detector, settings: Settings, classes: Sequence[str], novel: Collection[str], run: RunDir
    ) -> None:
        self.detector, self.settings, self.run = detector, settings, run
        self.labeller = TargetEncoder(classes, novel)
        self.cache = FeatureCache(detector.backbone, detector.head.box.weight.device)
        # The views and regions of the part of the data last trained on, which the next stage often shares.
        self.pooled: tuple[str, ViewDataset, RoIFeatures] | None = None

    def _budget(self, stage: Stage, dataset: Dataset) -> ViewBudget:
        share, novel = min(1.0, self.settings.effort), self.labeller.novel
        views = round(VIEWS * share)
        collages = round(min(15 * len(novel), 30 + len(dataset.samples) // 20) * share)
        if stage.data in ("balanced", "novel"):
            return ViewBudget(0, 2, collages, 2 * views)
        with_novel = sum(not novel.isdisjoint(sample.labels) for sample in dataset.samples)
        spare = max(VIEWS, len(dataset.samples) // 4)
        return ViewBudget(views, min(4, 1 + spare // max(1, with_novel)), collages, 2 * views)

    def course(self, stage: Stage, dataset: Dataset, budget: ViewBudget) -> ViewDataset:
        settings, size = self.settings, working_size(self.settings, self.detector)
        groups, collages = plan_views(dataset, self.labeller.novel, size, settings.tile, budget)
        labels = [group[0].pieces[0].sample.labels for group in groups]
        factors = repeat_factors(labels, repeat_threshold_of(self.settings, stage, labels))
        repeats = [factor / len(group) for factor, group in zip(factors, groups, strict=True) for _ in group]
        # Collages are repeats of the rare classes too, so they come and go with resampling.
        collages = collages if stage.resample and settings.repeat_threshold != 0 else []
        views = [view for group in groups for view in group] + collages
        return ViewDataset(views, np.array(repeats + [1.0] * len(collages)), self.labeller, self.cache)

    def _train_proposer(self, stage: Stage, course: ViewDataset) -> None:
        settings, proposer = self.settings, self.detector.proposer
        assert settings.rate is not None and settings.batch_size is not None
        growth = min(8.0, max(0.6, math.sqrt(len(course.views) / VIEWS)))
        steps = (settings.steps or PROPOSER_STEPS[settings.preset] * growth) * settings.effort * stage.length
        schedule = Schedule(max(1, round(steps)), settings.rate, min(30, round(steps / 4)), clip=2.0)
        learner = self.detector.retain() if stage.trains == "second head" else proposer
        train_proposer(f"{stage.name} proposer", proposer, learner, course, schedule, settings.batch_size, self.run)

    def prepare(self, stage: Stage, dataset: Dataset) -> tuple[ViewDataset, RoIFeatures]:
        """Train the proposer if the stage does, and pool the regions of the stage's data."""
        learns = stage.trains in ("everything", "second head")
        if learns or self.pooled is None or self.pooled[0] != stage.data:
            self.pooled, course = None, self.course(stage, dataset, self._budget(stage, dataset))
            if learns:
                self._train_proposer(stage, course)
            self.pooled = stage.data, course, pool(stage.name, self.detector, course, self.run)
        return self.pooled[1:]

    def train_head(self, stage: Stage, dataset: Dataset, counts: ClassCounts, survey: RoIFeatures) -> HeadCriterion:
        labels, boxes = [sample.labels for sample in dataset.samples], counts.boxes[:-1]
        repeats = class_repeats(labels, repeat_threshold_of(self.settings, stage, labels))
        weights = boxes * torch.tensor([repeats.get(name, 1.0) for name in dataset.classes])
        table, unmarked = survey.known(self.labeller.is_novel), survey.not_exhaustive & (boxes > 0)
        lessons = RoISampler.of(table, weights, unmarked, infer=self.settings.infer_unmarked)
        objective = HeadCriterion(self.detector.head, stage, counts, self.detector.retained)
        teach(stage.name, objective, lessons, head_steps(len(weights), self.settings.effort), self.run)
        return objective

    def train(self, stage: Stage, dataset: Dataset, counts: ClassCounts) -> HeadCriterion:
        return self.train_head(stage, dataset, counts, self.prepare(stage, dataset)[1])

    def survey(self, dataset: Dataset) -> RoIFeatures:
        return self.prepare(Stage("survey", trains="head"), dataset)[1]
