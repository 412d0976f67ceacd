"""Online learning on a frozen backbone, in short rounds that start from the present weights.

The proposer has the losses, the optimisers and the loop of `train`. A round favours the views whose labels have
changed, and replays a class-balanced sample of the others. The learning rate stays constant, and the detector has the
exponential moving average (EMA) of the weights. Each round also fits a `KernelHead` to the RoIs of all views.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rarebox.labelling.kernel_head import MAX_ROWS, KernelHead
from rarebox.labelling.online_pca import OnlinePCA
from rarebox.labelling.token_crops import random_crop
from rarebox.model.build import ViTDetector
from rarebox.model.nms import PaddedDetections, batched_nms, top_candidates
from rarebox.model.vit.roi_pool import CENTRE_SCALE, mean_weights
from rarebox.training.augment.views import COMPLETE, TargetEncoder, Targets, View
from rarebox.training.engine.loop import Schedule, fit
from rarebox.training.engine.run import Run
from rarebox.training.frozen.dense_loss import ProposerBatch, ProposerCriterion, cell_targets, object_sums
from rarebox.training.frozen.feature_source import FeatureSource
from rarebox.training.frozen.train_proposer import optimisers_for
from rarebox.training.frozen.view_dataset import ViewDataset
from rarebox.training.frozen.whitening import fit_lda_probes
from rarebox.training.roi.table import NOT_REJECTED, RoITable, label_rois

PROPOSER_STEPS, PROPOSER_BATCH, PROPOSER_LR = 20, 2, 4e-3
EMA_SHARE, EMA_STEPS = 0.1, 40  # the average spans that share of the steps so far, up to that many
CHANGED_SHARE = 0.25  # of the proposer's crops
NEW_ROI_VIEWS, REFRESHED_ROI_VIEWS = 16, 1  # whose RoIs are pooled in one round, at most
POOLED_PROPOSALS, POOLED_OBJECTNESS = 10, 0.1  # a view, and two more for each object in it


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
        self._learning = copy.deepcopy(detector.proposer).requires_grad_(True)  # of which the detector's is the EMA
        self._learning.projection = detector.proposer.projection
        self.detector, self.features, self.pca = detector, features, OnlinePCA(detector.proposer, self._learning)
        self._earlier_counts, self._earlier_rois = Counter(earlier_counts), earlier_rois
        self._class_names = list(self._earlier_counts)  # never shortened, so that stored labels stay valid
        self._examples: dict[Path, list[_Example]] = {}
        self._optimisers = optimisers_for(self._learning, PROPOSER_LR)
        self._steps = 0  # since the latest new class
        self._head: KernelHead | None = None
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

    def update_pca(self) -> bool:
        """Fit the PCA to the views that it has observed if that is due, and say whether it was."""
        if is_due := self.pca.update():
            for example in (example for own in self._examples.values() for example in own):
                example.tokens = None
        return is_due

    def fit(self, cancelled: Callable[[], bool]) -> None:
        """Run one round. If it raises `Cancelled`, the steps taken so far are kept."""
        counts = self.box_counts() + self._earlier_counts
        if new_classes := [name for name in counts if name not in self._class_names]:
            self._class_names, self._steps = self._class_names + new_classes, 0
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
        steps = PROPOSER_STEPS // 2 if self.update_pca() else PROPOSER_STEPS  # so that no round takes much longer
        self._pool_rois(examples, views)
        self._fit_head(examples)
        self._train_proposer(examples, views, steps)
        for example in examples:
            example.is_changed = False

    @torch.no_grad()
    def _tokens(self, example: _Example) -> Tensor:
        if example.tokens is None:
            example.tokens = self.detector.proposer.tokens(next(self.features.read([example.view]))).half()
        return example.tokens

    def _probes(self, drawn: Sequence[tuple[_Example, Targets]]) -> Tensor:
        """Return (T + 1, C) LDA probes of the tokens, which find the objects that may be unmarked in those views."""
        classes, patch = len(self._class_names), self.detector.proposer.patch
        if all(example.marking == COMPLETE for example, _ in drawn):
            return torch.zeros(self.pca.tokens.shape[1] + 1, classes)
        by_view = [object_sums(self._tokens(example), own.boxes, own.labels, classes, patch) for example, own in drawn]
        sums = torch.stack(by_view).sum(dim=0).cpu()
        return fit_lda_probes(self.pca.tokens, sums[:, :-1] / sums[:, -1:].clamp(min=1e-6)) * (sums[:, -1] > 0)

    def _train_proposer(self, examples: Sequence[_Example], views: ViewDataset, steps: int) -> None:
        run, proposer, rng = views.run, self._learning, np.random.default_rng(views.run.seed)
        chances, changed = views.repeats / views.repeats.sum(), np.array([example.is_changed for example in examples])
        if changed.any():
            chances = (1 - CHANGED_SHARE) * chances + CHANGED_SHARE * changed / changed.sum()
        drawn = rng.choice(len(examples), (steps, PROPOSER_BATCH), p=chances).tolist()
        targets = {index: views.encoder(views.views[index]).to(run.device) for batch in drawn for index in batch}
        probes = self._probes([(examples[index], own) for index, own in targets.items()]).to(run.device)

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
            for indices in drawn[first:]:
                self._update_average()
                yield [ProposerBatch.of([*map(crop, indices)])]

        schedule = Schedule(steps, PROPOSER_LR, 1, milestones=(), max_grad_norm=2.0)
        fit("proposer", ProposerCriterion(proposer, run.generator), batches, self._optimisers, schedule, run)

    @torch.no_grad()
    def _update_average(self) -> None:
        self._steps += 1
        span = min(max(1.0, EMA_SHARE * self._steps), EMA_STEPS)
        for average, weight in zip(self.detector.proposer.parameters(), self._learning.parameters(), strict=True):
            average.lerp_(weight, 1 / span)

    def _describe(self, features: Tensor, boxes: Tensor) -> Tensor:
        """Return the (R, D) features of boxes in a view.

        The feature at a box's very centre tells classes that differ in detail apart far better than its mean does.
        A trained model's remembered objects do not have it, so there the features are that model's own.
        """
        pooler, features = self.detector.pooler, features.float()
        if self._earlier_rois is not None:
            return pooler(features[None], boxes[None])[0]
        at_centre = mean_weights(boxes / pooler.patch, features.shape[:2], CENTRE_SCALE)
        means = pooler.means(features[None], boxes[None])[0, :, features.shape[3] :]  # without the earliest block
        return torch.cat([at_centre @ features.flatten(0, 1)[:, 1:].flatten(1), means], dim=1)

    @torch.no_grad()
    def _pool_rois(self, examples: Sequence[_Example], views: ViewDataset) -> None:
        """Pool the RoIs of changed views, and of those whose RoIs came from the oldest proposer.

        This comes before the proposer learns from a view, so that its proposals there have its usual mistakes.
        """
        missing = [index for index, example in enumerate(examples) if example.rois is None]
        missing.sort(key=lambda index: (not examples[index].labels, -views.repeats[index]))
        pooled = sorted({*range(len(examples))} - {*missing}, key=lambda index: examples[index].roi_round)
        proposer, classes = self.detector.proposer.eval(), len(self._class_names)
        for index in missing[:NEW_ROI_VIEWS] + pooled[:REFRESHED_ROI_VIEWS]:
            views.run.check_cancelled()
            example = examples[index]
            targets, features = (
                views.encoder(example.view).to(views.run.device),
                next(self.features.read([example.view])),
            )
            count = min(POOLED_PROPOSALS + 2 * len(targets.labels), self.detector.postprocess.proposals)
            proposals, scores = (
                part[0] for part in proposer.decode(proposer(self._tokens(example)[None].float()), count)
            )
            boxes = torch.cat([targets.boxes, targets.rejected, proposals[scores > POOLED_OBJECTNESS]])
            objectness = F.pad(
                scores[scores > POOLED_OBJECTNESS], (len(targets.boxes) + len(targets.rejected), 0), value=-1
            )
            rois = label_rois(self._describe(features, boxes), boxes, objectness, targets, classes, example.view, index)
            if example.marking is None:  # whatever has no label may be an object
                rois = rois[(rois.labels < classes) | (rois.rejected != NOT_REJECTED)]
            example.rois, example.roi_classes, example.roi_round = rois.to("cpu"), classes, self.round

    def _fit_head(self, examples: Sequence[_Example]) -> None:
        classes, tables = len(self._class_names), [] if self._earlier_rois is None else [self._earlier_rois]
        for example in examples:
            if (rois := example.rois) is not None:
                tables.append(replace(rois, labels=rois.labels.where(rois.labels < example.roi_classes, classes)))
        if len(table := RoITable.concat(tables).capped(MAX_ROWS, torch.Generator().manual_seed(0))):
            self._head, self.classes = KernelHead(table, classes), list(self._class_names)

    @torch.no_grad()
    def detect(self, features: Tensor, size_hw: tuple[int, int]) -> PaddedDetections:
        """Detect the `classes` in a view's (h, w, L, D) features, as a batch of one."""
        assert self._head is not None
        config = self.detector.postprocess
        boxes, objectness, count = self.detector.proposer.eval().propose(
            features[None], size_hw, config.proposals, config.detections
        )
        scores = objectness[..., None] * self._head.scores(self._describe(features, boxes[0]).cpu()).to(boxes.device)
        found = top_candidates(boxes[:, :, None], scores, config.candidates + count - config.proposals)
        return batched_nms(found, found.scores, config, min(count, config.detections))
