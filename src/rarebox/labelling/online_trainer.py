"""Online learning of a frozen preset's proposer and RoI head, in short rounds that start from the present weights.

The losses, the RoI sampler and the loop are those of `train`. A round favours the views whose labels have changed,
and replays a class-balanced sample of the others.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rarebox.config.methods import Stage
from rarebox.labelling.online_pca import GROWTH, OnlinePCA
from rarebox.labelling.token_crops import random_crop
from rarebox.model.build import ViTDetector
from rarebox.model.device import seeded_init
from rarebox.model.roi_head import Classifier
from rarebox.training.augment.views import TargetEncoder, View
from rarebox.training.engine.loop import Schedule, fit
from rarebox.training.engine.run import Run
from rarebox.training.frozen.dense_loss import ProposerBatch, ProposerCriterion, cell_targets, object_sums
from rarebox.training.frozen.extract_rois import extract_rois
from rarebox.training.frozen.feature_source import FeatureSource
from rarebox.training.frozen.train_proposer import optimisers_for
from rarebox.training.frozen.view_dataset import ViewDataset
from rarebox.training.frozen.whitening import fit_lda_probes
from rarebox.training.roi.criterion import ClassCounts, HeadCriterion
from rarebox.training.roi.table import RoIFeatures, RoITable
from rarebox.training.roi.train_head import RoISampler, train_head

STAGE = Stage("labelling", margins="prior", resample=True)
PROPOSER_STEPS, PROPOSER_BATCH, PROPOSER_LR = 10, 2, 4e-3
HEAD_STEPS = 26
CHANGED_SHARE = 0.25  # of the proposer's crops
NEW_ROI_VIEWS, REFRESHED_ROI_VIEWS = 16, 2  # whose RoIs are pooled in one round, at most
WHITENING_IMAGES = 16  # from which the whitening is not fitted again


@dataclass(eq=False)
class _Example:
    view: View
    marking: int | None
    is_changed: bool = True
    tokens: Tensor | None = None
    rois: RoITable | None = None
    roi_classes: int = 0  # how many classes there were, which is the label of its background
    roi_round: int = -1

    @property
    def labels(self) -> tuple[str, ...]:
        return self.view.crops[0].sample.labels


class OnlineTrainer:
    """Trains a detector in place on labelled views, which are set and removed by image.

    `earlier_rois` are a trained model's remembered objects, labelled in the order of `earlier_counts`. They are
    replayed, so that the head tells a new class from those.
    """

    def __init__(
        self,
        detector: ViTDetector,
        features: FeatureSource,
        earlier_counts: Mapping[str, int] | None = None,
        earlier_rois: RoITable | None = None,
    ) -> None:
        self.detector, self.features, self.pca = detector, features, OnlinePCA(detector.proposer)
        self._earlier_counts, self._earlier_rois = Counter(earlier_counts), earlier_rois
        self._class_names = list(self._earlier_counts)  # never shortened, so that stored labels stay valid
        self._examples: dict[Path, list[_Example]] = {}
        self._optimisers = optimisers_for(detector.proposer.requires_grad_(True), PROPOSER_LR)
        self._whitened_images = WHITENING_IMAGES if detector.pooler.whitening.is_fitted else 0
        self._head_boost = 1
        self.classes: list[str] = []  # of the head's outputs; none until a round has ended
        self.round = 0

    def set_views(self, image: Path, views: Sequence[View], marking: int | None = None) -> None:
        """Replace an image's views, which carry its labels. Without views, the image is forgotten.

        `marking` is COMPLETE or PRESUMED where that holds for every class, also for those that come later.
        """
        self._examples.pop(image, None)
        if views:
            self._examples[image] = [_Example(view, marking) for view in views]

    def add_view(self, image: Path, view: View) -> None:
        """Give an image one more view."""
        self._examples[image].append(_Example(view, self._examples[image][0].marking))

    def box_counts(self) -> Counter[str]:
        """Return the number of boxes of each class that can be learned from."""
        samples = (own[0].view.crops[0].sample for own in self._examples.values())
        return Counter(name for sample in samples for name in compress(sample.labels, ~sample.ignored))

    def update_pca(self) -> None:
        """Fit the PCA to the views that it has observed, if that is due."""
        if self.pca.update():
            for example in (example for own in self._examples.values() for example in own):
                example.tokens = None

    def fit(self, cancelled: Callable[[], bool]) -> None:
        """Run one round. If it raises `Cancelled`, the steps taken so far are kept."""
        counts = self.box_counts() + self._earlier_counts
        self._class_names += [name for name in counts if name not in self._class_names]
        encoder = TargetEncoder({name: counts[name] for name in self._class_names})
        examples = [example for own in self._examples.values() for example in own]
        # Repeat factor sampling: a view is drawn in inverse proportion to the root of its rarest class's frequency.
        frequency = Counter(name for example in examples for name in set(example.labels))
        repeats = [min((frequency[name] for name in e.labels), default=len(examples)) ** -0.5 for e in examples]
        self.round += 1
        run = Run(self.round, self.detector.device, cancelled=cancelled)
        views = ViewDataset.of([example.view for example in examples], repeats, encoder, self.features, run)
        for index, example in enumerate(examples):
            if example.marking is not None:
                views.completeness.marking[index] = example.marking
        self.update_pca()
        self._train_proposer(examples, views)
        self._train_head(examples, views)
        for example in examples:
            example.is_changed = False

    @torch.no_grad()
    def _tokens(self, example: _Example) -> Tensor:
        if example.tokens is None:
            example.tokens = self.detector.proposer.tokens(next(self.features.read([example.view]))).half()
        return example.tokens

    def _train_proposer(self, examples: Sequence[_Example], views: ViewDataset) -> None:
        run, proposer, rng = views.run, self.detector.proposer, np.random.default_rng(views.run.seed)
        is_new_class = len(self.classes) < len(self._class_names)
        steps = PROPOSER_STEPS * (2 if is_new_class else 1)
        chances, changed = views.repeats / views.repeats.sum(), np.array([example.is_changed for example in examples])
        if changed.any():
            chances = (1 - CHANGED_SHARE) * chances + CHANGED_SHARE * changed / changed.sum()
        drawn = rng.choice(len(examples), (steps, PROPOSER_BATCH), p=chances).tolist()
        targets = {index: views.encoder(views.views[index]).to(run.device) for batch in drawn for index in batch}
        classes = len(self._class_names)
        sums = torch.stack(
            [
                object_sums(self._tokens(examples[i]), t.boxes, t.labels, classes, proposer.patch)
                for i, t in targets.items()
            ]
        ).sum(dim=0)
        probes = fit_lda_probes(self.pca.tokens, sums[:, :-1] / sums[:, -1:].clamp(min=1e-6)) * (sums[:, -1] > 0)

        def crop(index: int) -> dict[str, Tensor]:
            tokens, own = random_crop(self._tokens(examples[index]), targets[index], proposer.patch, rng)
            doubt = views.completeness.doubt(index).to(run.device)
            score = ((tokens @ probes[:-1] + probes[-1]) * doubt).amax(dim=-1)
            weight = float(views.completeness.background_weights[index])
            cells = cell_targets(
                own.boxes, tokens.new_ones(len(own.boxes), 3), own.ignored, score, weight, proposer.patch
            )
            return {"tokens": tokens, "targets": cells}

        def batches(first: int) -> Iterator[list[ProposerBatch]]:
            return ([ProposerBatch.of([*map(crop, indices)])] for indices in drawn[first:])

        schedule = Schedule(steps, PROPOSER_LR, 1, max_grad_norm=2.0)
        fit("proposer", ProposerCriterion(proposer, run.generator), batches, self._optimisers, schedule, run)

    def _pool_rois(self, examples: Sequence[_Example], views: ViewDataset) -> None:
        """Pool the RoIs of changed views, and of those whose RoIs came from the oldest proposer."""
        detector, with_boxes = self.detector, sum(bool(own[0].labels) for own in self._examples.values())
        if self._whitened_images < WHITENING_IMAGES and with_boxes >= max(1, GROWTH * self._whitened_images):
            views = replace(views, run=replace(views.run, cancelled=lambda: False))  # `detect` needs a whitening
            detector.pooler.whitening.matrix.zero_()  # so that `extract_rois` fits it
            self._whitened_images, self._head_boost = with_boxes, 3
            for example in examples:
                example.rois = None
        missing = [index for index, example in enumerate(examples) if example.rois is None]
        missing.sort(key=lambda index: (not examples[index].labels, -views.repeats[index]))
        pooled = sorted({*range(len(examples))} - {*missing}, key=lambda index: examples[index].roi_round)
        chosen = missing[:NEW_ROI_VIEWS] + pooled[:REFRESHED_ROI_VIEWS]
        table = extract_rois(STAGE.name, detector, views.select(chosen)).table
        for place, example in enumerate(examples[index] for index in chosen):
            example.rois, example.roi_round = table[table.view == place], self.round
            example.roi_classes = len(self._class_names)

    def _train_head(self, examples: Sequence[_Example], views: ViewDataset) -> None:
        self._pool_rois(examples, views)
        head, run, classes = self.detector.head, views.run, len(self._class_names)
        if self.classes != self._class_names:
            with seeded_init(0):  # the ETF is made anew, one size larger. The layers before it are kept.
                head.classifier = Classifier(head.box.in_features, classes, "etf").to(run.device)
            self.classes, self._head_boost = list(self._class_names), 3
        tables = [] if self._earlier_rois is None else [self._earlier_rois]
        for index, example in enumerate(examples):
            if (rois := example.rois) is not None:
                labels = rois.labels.where(rois.labels < example.roi_classes, classes)
                tables.append(replace(rois, labels=labels, view=torch.full_like(rois.view, index)))
        counts, table = views.encoder.box_counts, RoIFeatures(RoITable.concat(tables), views.completeness).reliable()
        boxes = torch.cat([counts, counts.sum()[None]])
        criterion = HeadCriterion(head, STAGE, ClassCounts(boxes, boxes), run.generator)
        sampler = RoISampler.of(table, counts.sqrt(), views.completeness, infer=True)
        # A head that is cut short after a reset would propose nonsense.
        run = run if self._head_boost == 1 else replace(run, cancelled=lambda: False)
        train_head("head", criterion, sampler, self._head_boost * HEAD_STEPS, run)
        self._head_boost = 1
