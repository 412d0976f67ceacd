"""Incremental learning with a replay buffer: new classes, more boxes and corrections, without the old images.

Only the incremental head and the novel proposer learn. They start afresh at every fit, so classes that come one by
one end much as they would have together.
"""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from rarebox.config.methods import Stage
from rarebox.config.model_card import GEOMETRY_FILE, ModelCard, digests_of
from rarebox.config.presets import PRESETS
from rarebox.data.dataset import Dataset, Sample
from rarebox.model.build import reset_incremental_parts
from rarebox.model.detector import Detector
from rarebox.model.device import choose_device, default_torch_state, seeded_init
from rarebox.model.incremental_head import BACKGROUND
from rarebox.model.serialization import load_detector, read_checked, save_model
from rarebox.training.augment.plan import ViewBudget
from rarebox.training.augment.views import image_id
from rarebox.training.engine.checkpoints import open_run_dir
from rarebox.training.engine.run import Run
from rarebox.training.frozen.extract_rois import extract_rois
from rarebox.training.frozen.feature_source import FeatureSource
from rarebox.training.frozen.trainer import FrozenTrainer
from rarebox.training.incremental.finetune_proposer import finetune_proposer
from rarebox.training.incremental.labels import build_roi_sampler, nearest_classes, to_incremental_labels
from rarebox.training.roi.criterion import HeadCriterion
from rarebox.training.roi.replay import Exemplar, LabelStore, ReplayBuffer
from rarebox.training.roi.table import RoIFeatures, RoITable
from rarebox.training.roi.train_head import head_steps, train_head
from rarebox.training.subsets import novel_classes
from rarebox.training.trainer import trainer_for
from rarebox.training.validation import default_thresholds

STAGE = Stage("addition", margins="prior", resample=True)
MOSAICS_PER_CLASS = 6
MAX_NEW_EXEMPLARS = 800


class IncrementalLearner:
    """A model in memory whose labels can be set and removed by image. `fit` brings the detector up to date."""

    def __init__(
        self, card: ModelCard, detector: Detector, replay: ReplayBuffer, features: FeatureSource | None = None
    ) -> None:
        self.card, self.detector, self.replay, self.features = card, detector, replay, features
        self.pending: dict[int, Sample] = {}

    @classmethod
    def load(cls, folder: Path) -> "IncrementalLearner":
        """Open a model folder, on the best device."""
        card, detector = load_detector(folder)
        return cls(card, detector.to(choose_device()), ReplayBuffer.from_tensors(read_checked(folder, "replay")))

    def save(self, folder: Path) -> None:
        """Write the model as it was after the latest fit."""
        save_model(folder, self.card, self.detector, self.replay.bounded().tensors())

    def set_labels(self, sample: Sample) -> None:
        """Replace all that the model remembers of an image by this sample."""
        self.remove(image_id(sample))
        self.pending[image_id(sample)] = sample

    def remove(self, image: int) -> None:
        """Forget the image with that `image_id`."""
        self.replay = self.replay.without([image])
        self.pending.pop(image, None)

    def _extended(self, dataset: Dataset) -> tuple[ModelCard, ReplayBuffer]:
        card, classes = self.card, list(dict.fromkeys([*self.card.classes, *dataset.classes]))
        columns = zip(self.replay.labels, LabelStore.of(dataset.samples, classes), strict=True)
        replay = replace(self.replay, labels=LabelStore(*map(torch.cat, columns)))
        counts = replay.box_counts(classes)
        # A threshold that --val or the user chose stays. The others follow the counts.
        earlier, usual = (default_thresholds(boxes, card.settings["preset"]) for boxes in (card.counts, counts))
        return replace(
            card,
            classes=classes,
            counts=counts,
            thresholds=usual | {name: own for name, own in card.thresholds.items() if own != earlier[name]},
            added=list(dict.fromkeys([*card.added, *dataset.classes])),
            image_digests=sorted({*card.image_digests, *digests_of(dataset)}),
            architecture=msgspec.structs.replace(card.architecture, has_incremental_head=True),
        ), replay

    def _extract_rois(
        self, card: ModelCard, dataset: Dataset, label_map: Tensor, effort: float, run: Run
    ) -> tuple[RoIFeatures, list[Exemplar]]:
        """Tune the novel proposer, if the preset has one, and return the RoIs of the new images and all exemplars."""
        if not PRESETS[card.settings["preset"]].frozen:
            return trainer_for(self.detector, card, run).extract_rois(dataset), []
        exemplars, proposer = list(self.replay.exemplars), self.detector.proposer
        budget = ViewBudget(min(2 * len(dataset.samples), 100), 2, MOSAICS_PER_CLASS * len(novel_classes(dataset)), 100)
        views = FrozenTrainer(self.detector, card, run, self.features).view_dataset(STAGE, dataset, budget)
        chosen = set(np.random.default_rng(0).permutation(len(views.views))[:MAX_NEW_EXEMPLARS].tolist())
        for index, features in views.iter_features(views.shard_indices(), "Computing features"):
            boxes, labels, ignored, not_exhaustive = views.encoder(views.views[index])
            if index in chosen and (len(labels) or not not_exhaustive.all()):
                images = torch.tensor([image_id(crop.sample) for crop in views.views[index].crops])
                exemplars.append(
                    Exemplar(proposer.tokens(features).half().cpu(), boxes, label_map[labels], ignored, images)
                )
        if proposer.novel is not None:
            finetune_proposer(proposer.novel, exemplars, effort, run)
        return extract_rois(STAGE.name, self.detector, views), exemplars

    @default_torch_state()
    def fit(self, run: Run, effort: float = 1.0) -> None:
        """Learn the labels that were set since the last fit. If `run` is cancelled, they wait for the next one."""
        samples, before, trained = list(self.pending.values()), self.card, self.card.trained_classes
        dataset = Dataset(samples, tuple(sorted({name for s in samples for name in s.select(~s.ignored).labels})))
        card, replay = self._extended(dataset)
        with seeded_init(run.seed):
            head = reset_incremental_parts(self.detector, card)
        label_map = torch.tensor(
            [trained + card.added.index(n) if n in card.added else 0 for n in card.classes] + [BACKGROUND]
        )
        if samples:
            rois, exemplars = self._extract_rois(card, dataset, label_map, effort, run)
            table = RoITable.concat([replay.rois, to_incremental_labels(rois, self.detector, label_map, card)])
            replay = replace(replay, rois=table, exemplars=exemplars)
        elif replay.exemplars:
            finetune_proposer(self.detector.proposer.novel, replay.exemplars, effort, run)
        # A class that had few boxes is learned again from all of them. One that had many keeps its trained head.
        for name in set(dataset.classes) & set(before.novel) & set(card.classes[:trained]) - set(before.added):
            replay.rois.labels[replay.rois.labels == card.classes.index(name)] = label_map[card.classes.index(name)]

        head.cpu().centre.copy_(replay.rois.features[replay.rois.labels >= 0].float().mean(dim=0))
        sampler, counts = build_roi_sampler(card, head, replay.rois, card.settings["infer_unmarked"])
        criterion = HeadCriterion(head.to(run.device).head, STAGE, counts, run.generator)
        train_head(STAGE.name, criterion, sampler.to(run.device), head_steps(len(card.classes), 0.75 * effort), run)
        nearest = nearest_classes(card, before.classes, sampler, set(dataset.classes))
        self.card, self.replay, self.pending = replace(card, nearest=before.nearest | nearest), replay, {}


def add_to_model(model: Path, dataset: Dataset, out: Path, fingerprint: Mapping[str, Any]) -> None:
    """Load a model, fit it to the dataset with the fingerprint's seed and effort, and save it as `out`."""
    learner = IncrementalLearner.load(model)
    # `add` only ever brings more labels, so what the model knows of these images stays.
    learner.pending = {image_id(sample): sample for sample in dataset.samples}
    with open_run_dir(out, fingerprint) as store:
        learner.fit(Run(fingerprint["seed"], learner.detector.device, store), fingerprint["effort"])
        if (model / GEOMETRY_FILE).is_file():
            shutil.copyfile(model / GEOMETRY_FILE, out / GEOMETRY_FILE)
        learner.card = replace(learner.card, run=dict(fingerprint))
        learner.save(out)
