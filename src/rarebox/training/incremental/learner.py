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
import torch

from rarebox.config.model_card import GEOMETRY_FILE, ModelCard, digests_of
from rarebox.config.presets import PRESETS
from rarebox.data.dataset import Dataset, Sample
from rarebox.model.build import reset_incremental_parts
from rarebox.model.detector import Detector
from rarebox.model.device import choose_device, default_torch_state, seeded_init
from rarebox.model.serialization import load_detector, read_checked, save_model
from rarebox.training.augment.views import TargetEncoder, image_id
from rarebox.training.auto_config import with_tiles_for
from rarebox.training.calibration import calibrated
from rarebox.training.engine.checkpoints import open_run_dir
from rarebox.training.engine.run import Run
from rarebox.training.frozen.extract_rois import extract_rois
from rarebox.training.frozen.feature_cache import DiskFeatureCache
from rarebox.training.frozen.feature_source import FeatureSource
from rarebox.training.frozen.view_dataset import ViewDataset
from rarebox.training.incremental.head import STAGE, fit_incremental_head, nearest_classes, with_false_positives
from rarebox.training.incremental.views import finetune_novel_proposer, plan_incremental_views
from rarebox.training.refiner import tune_refiner
from rarebox.training.roi.completeness import Completeness
from rarebox.training.roi.exemplars import Exemplar
from rarebox.training.roi.label_store import OBJECT, LabelStore
from rarebox.training.roi.replay import MAX_EXEMPLARS, ReplayBuffer
from rarebox.training.roi.table import RoITable
from rarebox.training.trainer import trainer_for
from rarebox.training.validation import validate

MAX_NEW_EXEMPLARS = 5 * MAX_EXEMPLARS  # from which the replay buffer chooses


class IncrementalLearner:
    """A model in memory whose labels can be set and removed by image. `fit` brings the detector up to date."""

    def __init__(
        self, card: ModelCard, detector: Detector, replay: ReplayBuffer, features: FeatureSource | None = None
    ) -> None:
        self.card, self.detector, self.replay, self.features = card, detector, replay, features
        self.pending: dict[int, Sample] = {}
        self._given_boxes: set[str] = set()  # the classes that have gained a box since the last fit

    @classmethod
    def load(cls, folder: Path) -> "IncrementalLearner":
        """Open a model folder, on the best device."""
        card, detector = load_detector(folder)
        return cls(card, detector.to(choose_device()), ReplayBuffer.from_tensors(read_checked(folder, "replay")))

    def save(self, folder: Path) -> None:
        """Write the model as it was after the latest fit."""
        save_model(folder, self.card, self.detector, self.replay.tensors())

    def set_labels(self, sample: Sample) -> None:
        """Replace all that the model remembers of an image by this sample, unless it says the same."""
        image, classes = image_id(sample), list(dict.fromkeys([*self.card.classes, *sample.labels]))
        earlier, now = self.replay.labels.of_images([image]), LabelStore.of([sample], classes)
        gained, lost = now.select(now.missing_from(earlier)), earlier.missing_from(now)
        if len(gained.image) or lost.any() or image in self.pending:
            self._given_boxes.update(classes[index] for index in gained.labels[gained.kind == OBJECT])
            # A mosaic cannot be made again without the other images, and more labels do not make it wrong.
            self.replay = self.replay.without([image], keep_mosaics=not lost.any())
            self.pending[image] = sample

    def add_labels(self, sample: Sample) -> None:
        """Merge the sample into what the model remembers of its image."""
        self.set_labels(self.replay.labels.merged_with(sample, self.card.classes))

    def remove(self, image: int) -> None:
        """Forget the image with that `image_id`."""
        self.replay = self.replay.without([image])
        self.pending.pop(image, None)

    def _extended(self, dataset: Dataset) -> tuple[ModelCard, LabelStore]:
        card, classes = self.card, list(dict.fromkeys([*self.card.classes, *dataset.classes]))
        labels = self.replay.labels.plus(LabelStore.of(dataset.samples, classes))
        card = replace(
            card,
            classes=classes,
            counts=labels.box_counts(classes),
            added=list(dict.fromkeys([*card.added, *dataset.classes])),
            image_digests=sorted({*card.image_digests, *digests_of(dataset)}),
            architecture=msgspec.structs.replace(card.architecture, has_incremental_head=True, extra_logits=0),
        )
        return with_tiles_for(card, dataset), labels

    def _frozen_views(self, card: ModelCard, dataset: Dataset, effort: float, run: Run) -> ViewDataset | None:
        """Return the views of a frozen preset, after tuning the novel proposer on them."""
        if not PRESETS[card.settings["preset"]].frozen or not (dataset.samples or self.replay.exemplars):
            return None
        self.features = self.features or DiskFeatureCache(self.detector.backbone, run.device)
        views = plan_incremental_views(card, dataset, self.replay.exemplars, self.features, run)
        return finetune_novel_proposer(self.detector, card, views, effort)

    @default_torch_state()
    def fit(self, run: Run, effort: float = 1.0) -> None:
        """Learn the labels that were set since the last fit. If `run` is cancelled, they wait for the next one."""
        samples, before, old = list(self.pending.values()), self.card, len(self.replay.exemplars)
        given = self._given_boxes.intersection(name for sample in samples for name in sample.labels)
        dataset = Dataset(samples, tuple(sorted(given, key=lambda name: (name.casefold(), name))))
        (card, labels), exemplars = self._extended(dataset), list(self.replay.exemplars)
        with seeded_init(run.seed):
            head = reset_incremental_parts(self.detector, card)

        if views := self._frozen_views(card, dataset, effort, run):
            rois = extract_rois(STAGE.name, self.detector, views)
            new = views.subsample(range(old, len(views.views)), MAX_NEW_EXEMPLARS)
            exemplars += [
                Exemplar.of(views.views[n], f, views.encoder) for n, f in views.iter_features(new, "Keeping exemplars")
            ]
        else:
            rois = trainer_for(self.detector, card, run).extract_rois(dataset) if samples else None  # type: ignore[assignment]
        fresh = with_false_positives(rois, self.detector, card) if rois else self.replay.rois[torch.arange(0)]
        completeness = rois.completeness if rois else Completeness.stated([], TargetEncoder(card.counts))
        fit_incremental_head(head, card, self.replay.rois, fresh, completeness, effort, run)

        if self.detector.refiner:
            tune_refiner(
                self.detector.refiner, card, samples, given.difference(card.classes[: card.trained_classes]), run
            )

        table = RoITable.concat([self.replay.rois, fresh[fresh.view >= old]])
        card = replace(card, nearest=before.nearest | nearest_classes(head, table, card, len(before.classes), given))
        self.card = calibrated(card, self.detector, dataset, views, given, {}, before)
        self.replay = ReplayBuffer(table, labels, exemplars).bounded([*map(card.classes.index, card.added)])
        self.pending, self._given_boxes = {}, set()


def add_to_model(
    model: Path, dataset: Dataset, held_out: Dataset | None, out: Path, fingerprint: Mapping[str, Any]
) -> None:
    """Load a model, fit it to the dataset with the fingerprint's seed and effort, and save it as `out`."""
    learner = IncrementalLearner.load(model)
    for sample in dataset.samples:
        # Whoever gives `add` an image without boxes says that it holds none of the classes that its source labels.
        learner.add_labels(sample if sample.labels else replace(sample, complete=sample.labelled))
    with open_run_dir(out, fingerprint) as store:
        run = Run(fingerprint["seed"], learner.detector.device, store)
        if learner.pending:
            learner.fit(run, fingerprint["effort"])
        if held_out is not None:
            learner.card = validate(learner.card, learner.detector, held_out, STAGE.name, run)
        if (model / GEOMETRY_FILE).is_file():
            shutil.copyfile(model / GEOMETRY_FILE, out / GEOMETRY_FILE)
        learner.card = replace(learner.card, run=dict(fingerprint))
        learner.save(out)
