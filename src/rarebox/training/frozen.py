"""Training on a frozen backbone: first the proposer on cached features, then the head on regions pooled once."""

import math
import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from rarebox.data.records import Dataset
from rarebox.data.sampling import class_repeats, default_threshold, endless_indices, repeat_factors
from rarebox.methods import Stage
from rarebox.model.assembly import working_size
from rarebox.model.detector import Detector
from rarebox.prefetch import batched
from rarebox.progress import track
from rarebox.settings import Settings
from rarebox.training import cluster
from rarebox.training.cells import ProposerObjective, assign, cell_targets
from rarebox.training.features import FeatureCache
from rarebox.training.finder import background_patches
from rarebox.training.loop import Schedule, fit, seed_of
from rarebox.training.memory import BACKGROUND_PATCHES, Patches
from rarebox.training.objective import Census, HeadObjective
from rarebox.training.optimisers import Muon
from rarebox.training.planning import Budget, plan_views
from rarebox.training.regions import MOST_ROWS, RegionTable, Survey, fair_sample, label_regions, with_labelled_boxes
from rarebox.training.run import Run
from rarebox.training.shelf import Shelf
from rarebox.training.tuition import Lessons, head_steps, teach
from rarebox.training.views import Labeller, View
from rarebox.training.whitening import fit_regions, fit_tokens, likeness_probes

VIEWS = {"fast": 450, "accurate": 900}
PROPOSER_STEPS = {"fast": 700, "accurate": 1600}  # for that many views
MOST_PROPOSER_VIEWS = 6000  # a process
SAMPLED_PATCHES = 20_000
REMEMBERED_VIEWS = 150
PROPOSALS_KEPT = 24  # a view, and two more for each object in it


@dataclass(frozen=True)
class Plan:
    views: list[View]
    repeats: np.ndarray  # how often the proposer sees each, in an epoch

    def share(self) -> list[int]:
        """Return the numbers of this process's views. With fewer views than processes, some take one twice."""
        return list(cluster.shard(range(len(self.views)))) or [cluster.rank() % len(self.views)]


class FrozenTrainer:
    background_share = 1.0  # background's pseudo-count, in boxes: half of every batch is background

    def __init__(
        self, detector: Detector, settings: Settings, classes: Sequence[str], novel: Collection[str], run: Run
    ) -> None:
        self.detector, self.settings, self.run = detector, settings, run
        self.device = detector.head.box.weight.device
        self.labeller = Labeller(classes, novel)
        self.cache = FeatureCache(detector.backbone, self.device)
        self.fitted = False
        # The views and regions of the data last trained on, which the next stage often shares.
        self.pooled: tuple[str, Plan, Survey] | None = None

    def _threshold(self, stage: Stage, labels: list[tuple[str, ...]]) -> float:
        given = self.settings.repeat_threshold
        return 0.0 if not stage.resample else default_threshold(labels) if given is None else given

    def _budget(self, stage: Stage, dataset: Dataset) -> Budget:
        share = min(1.0, self.settings.effort)
        views = round(VIEWS[self.settings.preset] * share)
        collages = round(min(15 * len(self.labeller.novel), 30 + len(dataset.samples) // 20) * share)
        few_shots = stage.data in ("balanced", "novel")
        return Budget(0 if few_shots else views, 2 if few_shots else 4, collages, 2 * views)

    def plan(self, stage: Stage, dataset: Dataset, budget: Budget) -> Plan:
        settings, novel = self.settings, self.labeller.novel
        groups, extra = plan_views(dataset, novel, working_size(settings, self.detector), settings.tile, budget)
        labels = [group[0].pieces[0].sample.labels for group in groups]
        factors = repeat_factors(labels, self._threshold(stage, labels))
        repeats = [factor / len(group) for factor, group in zip(factors, groups, strict=True) for _ in group]
        # Collages are repeats of the rare classes too, so they come and go with resampling.
        extra = extra if stage.resample and settings.repeat_threshold != 0 else []
        return Plan([view for group in groups for view in group] + extra, np.array(repeats + [1.0] * len(extra)))

    def read(self, plan: Plan, numbers: Sequence[int], title: str) -> Iterator[tuple[int, View, Tensor]]:
        found = track(self.cache.read(plan.views[number] for number in numbers), title, len(numbers))
        return ((number, view, features) for (view, features), number in zip(found, numbers, strict=True))

    def study(self, plan: Plan, numbers: Sequence[int]) -> Tensor:
        """Compute the features, fit the proposer's tokens to them once, and return `likeness_probes` by class."""
        backbone, count = self.detector.backbone, len(self.labeller.numbers)
        patches, sums = [], torch.zeros(count, backbone.width + 1, device=self.device)
        generator, each = torch.Generator().manual_seed(0), math.ceil(SAMPLED_PATCHES / cluster.size() / len(numbers))
        for _, view, features in self.read(plan, numbers, "Computing features"):
            flat, marks = features.flatten(0, 1), self.labeller(view).to(self.device)
            drawn = torch.randperm(len(flat), generator=generator)[:each]
            patches.append(flat[drawn.to(self.device)])
            if len(marks.labels):
                places = assign(marks.boxes, features.shape[0], features.shape[1], backbone.patch)
                last = torch.cat([flat[:, -1].float(), flat.new_ones(len(flat), 1)], dim=1)
                sums.index_add_(0, marks.labels[places.owner], last * places.shared_out(2.0)[:, None])
        sampled, sums = cluster.gather(torch.cat(patches)).float(), cluster.gather(sums[None]).sum(dim=0)
        if not self.fitted:
            fit_tokens(self.detector.proposer.reduction, sampled.flatten(1))
        probes = likeness_probes(sampled[:, -1], sums[:, :-1] / sums[:, -1:].clamp(min=1e-6))
        return (probes * (sums[:, -1] > 0)).to(self.device)

    def targets(self, view: View, features: Tensor, probes: Tensor | None = None) -> Tensor:
        marks = self.labeller(view)
        base_is_open = bool((marks.open & ~self.labeller.is_novel).any())
        marks = marks.to(self.device)
        likeness = torch.zeros(features.shape[:2], device=self.device)
        if probes is not None:
            likeness = ((features[:, :, -1].float() @ probes[:-1] + probes[-1]) * marks.open).amax(dim=-1)
        return cell_targets(marks, likeness, base_is_open, self.detector.backbone.patch)

    def _train_proposer(self, stage: Stage, plan: Plan, learner: torch.nn.Module) -> None:
        settings, proposer, name = self.settings, self.detector.proposer, f"{stage.name} proposer"
        assert settings.rate is not None and settings.batch_size is not None
        numbers = plan.share()
        if len(numbers) > MOST_PROPOSER_VIEWS:
            keys = np.random.default_rng(0).exponential(size=len(numbers)) / plan.repeats[numbers]
            numbers = sorted(numbers[index] for index in np.argsort(keys)[:MOST_PROPOSER_VIEWS])
        probes = self.study(plan, numbers)
        growth = min(8.0, max(0.6, math.sqrt(len(plan.views) / VIEWS[settings.preset])))
        steps = (settings.steps or PROPOSER_STEPS[settings.preset] * growth) * settings.effort * stage.length
        schedule = Schedule(max(1, round(steps)), settings.rate, min(30, round(steps / 4)), clip=2.0)
        size = -(-settings.batch_size // cluster.size())

        proposer.requires_grad_(False)
        weights = list(learner.requires_grad_(True).parameters())
        matrices = [w for w in weights if w.dim() > 1 and len(w) > 8]  # the output layers do better with Adam
        others = [w for w in weights if not any(w is matrix for matrix in matrices)]
        optimisers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(others, betas=(0.9, 0.99), weight_decay=0, fused=True)
        ]
        optimisers += [Muon(matrices, settings.rate, 0.1)] if matrices else []

        with Shelf(self.device) as shelf:
            for _, view, features in self.read(plan, numbers, "Preparing the proposer's lessons"):
                shelf.append(
                    {"tokens": proposer.tokens(features).half(), "targets": self.targets(view, features, probes)}
                )
            sizes = [plan.views[number].size_wh for number in numbers]

            def alike_batches() -> Iterator[list[int]]:
                seed = seed_of(self.run.seed, name, cluster.rank())
                shuffler = random.Random(seed)
                for pool in batched(endless_indices(plan.repeats[numbers], seed), 8 * size):
                    # Upright and wide views are batched apart, since padding one to the other wastes a third.
                    pool.sort(key=lambda index: sizes[index][0] > sizes[index][1])
                    yield from shuffler.sample(list(batched(pool, size)), 8)

            def batches(first: int) -> Iterator[list[list[dict[str, Tensor]]]]:
                return ([[shelf[index] for index in batch]] for batch in islice(alike_batches(), first, None))

            fit(name, ProposerObjective(proposer), batches, optimisers, schedule, self.run)

    @torch.no_grad()
    def pool(self, plan: Plan, finder: torch.nn.Module | None = None) -> Survey:
        """Return the regions of all views: the best proposals, the labelled boxes and jittered copies of those."""
        detector, tables, rows = self.detector.eval(), [], 0
        generator = torch.Generator().manual_seed(seed_of(self.run.seed, "regions", cluster.rank()))
        is_novel, most = self.labeller.is_novel.to(self.device), MOST_ROWS // cluster.size()
        for number, view, features in self.read(plan, plan.share(), "Pooling regions"):
            marks, features = self.labeller(view).to(self.device), features[None].float()
            count = min(PROPOSALS_KEPT + 2 * len(marks.labels), detector.selection.proposals)
            proposals, objectness = detector.proposer.find(features, view.size_wh[::-1], count, finder)
            boxes, objectness = with_labelled_boxes(proposals[0], objectness[0], marks, is_novel, generator)
            tables.append(
                label_regions(detector.pooler.means(features, boxes[None])[0], boxes, objectness, marks, number)
            )
            if (rows := rows + len(tables[-1])) > 1.5 * most:
                tables, rows = [RegionTable.joined(tables).capped(most, generator)], most
        table = RegionTable.joined(tables).gathered()
        if not self.fitted:
            clear = table[table.overlap >= 0.6]
            clear = clear[fair_sample(clear.labels, 12_000, torch.Generator().manual_seed(0))]
            fit_regions(detector.pooler.whitening, clear.features.float(), clear.labels, len(is_novel))
        whitened = [detector.pooler.whitened(part.to(self.device)).half() for part in table.features.split(8192)]
        open_by_view = torch.stack([self.labeller.open_classes(view) for view in plan.views])
        return Survey(replace(table, features=torch.cat(whitened)).to(self.device), open_by_view)

    def prepare(self, stage: Stage, dataset: Dataset) -> None:
        """Train the proposer if the stage does, and pool the regions of the stage's data."""
        learner = self.detector.retain() if stage.trains == "second head" else None
        learner = self.detector.proposer if stage.trains == "everything" else learner
        if learner is not None or self.pooled is None or self.pooled[0] != stage.data:
            self.pooled, plan = None, self.plan(stage, dataset, self._budget(stage, dataset))
            if learner is not None:
                self._train_proposer(stage, plan, learner)
            self.pooled, self.fitted = (stage.data, plan, self.pool(plan)), True

    def train_head(self, stage: Stage, dataset: Dataset, census: Census) -> HeadObjective:
        assert self.pooled is not None
        survey, present = self.pooled[2], census.boxes[:-1] > 0
        labels = [sample.labels for sample in dataset.samples]
        repeats = class_repeats(labels, self._threshold(stage, labels))
        weights = census.boxes[:-1] * torch.tensor([repeats.get(name, 1.0) for name in dataset.classes])
        table = survey.known(self.labeller.is_novel)
        lessons = Lessons.of(table, weights, survey.open_by_view & present, infer=self.settings.infer_unmarked)
        objective = HeadObjective(self.detector.head, stage, census, self.detector.retained)
        teach(stage.name, objective, lessons, head_steps(len(weights), self.settings.effort), self.run)
        return objective

    def train(self, stage: Stage, dataset: Dataset, census: Census) -> HeadObjective:
        self.prepare(stage, dataset)
        return self.train_head(stage, dataset, census)

    def survey(self, dataset: Dataset) -> tuple[Survey, Patches]:
        """Return the regions of the data, and patches of its background, as the trained detector sees them."""
        self.prepare(Stage("survey", trains="head"), dataset)
        assert self.pooled is not None
        _, plan, survey = self.pooled
        numbers = plan.share()
        numbers = numbers[:: -(-len(numbers) * cluster.size() // REMEMBERED_VIEWS)]
        each = -(-BACKGROUND_PATCHES // len(numbers) // cluster.size())
        parts = [
            background_patches(self.detector.proposer, features, self.targets(view, features), each)
            for _, view, features in self.read(plan, numbers, "Summarising the background")
        ]
        return survey, Patches.joined(parts).gathered()
