"""The model behind the labelling page: a small detector on cached features, which learns online from every edit."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from rarebox.config.settings import Settings, settings_from
from rarebox.data.dataset import Sample
from rarebox.data.images import inspect_image
from rarebox.detections import Detections
from rarebox.errors import RareboxError
from rarebox.evaluation.matching import box_iou
from rarebox.inference.tiling import merge_windows
from rarebox.labelling import template_matching
from rarebox.labelling.annotation import Annotation, Xyxy, rounded
from rarebox.labelling.calibration import ThresholdTuner, rescaled
from rarebox.labelling.first_boxes import FirstBoxes, young_classes
from rarebox.labelling.framing import Framing, reframed, with_one_box
from rarebox.labelling.label_files import sample_of
from rarebox.labelling.model_protocol import MIN_PROPOSAL_SCORE, Fit
from rarebox.labelling.online_trainer import OnlineTrainer
from rarebox.labelling.trained_model import TrainedModel
from rarebox.model.device import choose_device, default_torch_state
from rarebox.training.augment.views import COMPLETE, PRESUMED
from rarebox.training.engine.run import Cancelled
from rarebox.training.frozen.feature_cache import DiskFeatureCache
from rarebox.training.frozen.feature_source import MemoryFeatureCache
from rarebox.training.pipeline import init_model

FEATURE_BYTES = 600e6  # kept in memory
MIN_SCORE = 0.01
KEPT_PROPOSALS = 500  # images, by which thresholds are tuned once they are complete
THRESHOLD = 0.39  # until complete images show a better one
ROUNDS_FOR_COMPLETE, ROUNDS_FOR_PARTIAL, MAX_ROUNDS = 0.7, 0.1, 30  # after which proposals reflect an image's labels
SPARE_ROUNDS = 2  # for each labelled image, after which more would only overfit
SNAP_IOU, SNAP_SCORE = 0.25, 0.1


def _blank_sample(path: Path) -> Sample:
    """Return an image without labels. Its digest changes when the file does, so that old features are not used."""
    sample, status = (
        sample_of(path, path.name, Annotation(inspect_image(path, verify=False).upright_wh), ()),
        path.stat(),
    )
    return replace(sample, digest=hashlib.sha256(repr((path, status.st_size, status.st_mtime_ns)).encode()).hexdigest())


class InteractiveLearner:
    """A `LabellingModel` of the `fast` preset, or of `settings`. `typical` are some of the images, to choose a size by.

    With `model`, a model folder, that model proposes its classes as it always did, and the online detector, which
    starts from its weights, proposes the others.
    """

    @default_torch_state()
    def __init__(self, typical: Sequence[Path], model: Path | None = None, settings: Settings | None = None) -> None:
        self._settings, self._typical = settings or settings_from({}), []
        for path in typical:
            with suppress(RareboxError):
                self._typical.append(_blank_sample(path))
        if not self._typical:
            raise RareboxError(f"{typical[0]}: cannot be read as an image, and nor can the others that were tried.")
        self._trained = TrainedModel(model) if model else None
        if self._trained and self._trained.is_frozen:
            card, (detector, rois) = self._trained.card, self._trained.online_start()
            counts, self._is_framed = card.counts, True
        else:
            card, detector = init_model(with_one_box(self._typical, 1), self._settings)
            counts, rois, self._is_framed = None, None, False
        self._framing, self._framed_boxes = Framing(card.working_size, card.settings["tile"]), 0
        detector.to(choose_device()).eval()
        self._features = MemoryFeatureCache(DiskFeatureCache(detector.backbone, detector.device), FEATURE_BYTES)
        self._trainer = OnlineTrainer(detector, self._features, counts, rois)
        self._first_boxes = FirstBoxes(detector.proposer, self._features)
        self._tuner = ThresholdTuner()
        self._labelled: dict[Path, tuple[Sample, int | None]] = {}  # each with what holds for every class, if anything
        self._before_labels: dict[Path, Detections] = {}
        self._proposed: OrderedDict[Path, Detections] = OrderedDict()  # the latest, unscaled
        self._young: list[str] | None = None  # the classes that are matched as templates; None when labels have changed
        self._unmirrored: dict[Path, None] = {}
        self._owed_rounds, self._spare_rounds = 0.0, 0

    @default_torch_state()
    def prepare(self, path: Path) -> NDArray[np.floating]:
        """Compute the features of an image as a whole, and return the mean of the last block's."""
        view = self._framing.views(_blank_sample(path))[0]
        features = next(self._features.read([view]))
        self._trainer.pca.observe(view.key, features)
        if not self._trainer.round and not self._labelled:
            self._trainer.update_pca()  # now, so that the first box does not wait for it
        # Copied, since a small tensor that is kept for each image fragments the heap by over a megabyte.
        return features[:, :, -1].float().mean(dim=(0, 1)).cpu().numpy().copy()

    @default_torch_state()
    def set_labels(self, path: Path, annotation: Annotation | None) -> None:
        """Replace an image's labels, or remove them."""
        self._owed_rounds, self._young = max(self._owed_rounds, 1 - ROUNDS_FOR_COMPLETE), None
        if annotation is None:
            self._labelled.pop(path, None)
            self._unmirrored.pop(path, None)
            self._trainer.set_views(path, [])
            return
        if path not in self._labelled and path in self._proposed:
            self._before_labels.setdefault(path, self._proposed[path])
        if annotation.complete and path in self._before_labels:
            before = self._before_labels[path]
            if self._trained:
                self._trained.record(path, self._scaled(before), annotation)
            self._tuner.record(path, before, dict.fromkeys(before.classes, THRESHOLD), annotation)
        sample = replace(sample_of(path, path.name, annotation, ()), digest=_blank_sample(path).digest)
        marking = COMPLETE if annotation.complete else PRESUMED if annotation.as_imported else None
        self._labelled.pop(path, None)
        self._labelled[path] = sample, marking
        try:
            self.prepare(path)
        except RareboxError:
            self.set_labels(path, None)
            raise
        self._owed_rounds += ROUNDS_FOR_PARTIAL if marking is None else ROUNDS_FOR_COMPLETE
        self._set_views(path)

    def _set_views(self, path: Path) -> None:
        sample, marking = self._labelled[path]
        self._trainer.set_views(path, self._framing.training_views(sample), marking)
        self._unmirrored[path] = None

    def _reframe(self) -> None:
        """Choose the image size and the tiles again, whenever the boxes have doubled or halved."""
        boxes = self._trainer.box_counts().total()
        if not boxes or self._is_framed or self._framed_boxes / 2 < boxes < 2 * self._framed_boxes:
            return
        samples = [sample for sample, _ in self._labelled.values()]
        before, self._framed_boxes = self._framing, boxes
        self._framing = reframed(before, self._typical, samples, self._settings)
        if self._framing.tile != before.tile:
            self._owed_rounds += ROUNDS_FOR_COMPLETE * (len(samples) - 1)
        if self._framing != before:
            # The two sizes are near, so older views still teach. Only as many are replaced as rounds are owed.
            for path in [*self._labelled][-max(1, round(self._owed_rounds / ROUNDS_FOR_COMPLETE)) :]:
                self._set_views(path)

    @default_torch_state()
    def fit(self, cancelled: Callable[[], bool]) -> Fit:
        """Run one round of online learning. If no labels are waiting, one image is first added as its mirror image."""
        if not self._trainer.box_counts():
            self._owed_rounds = 0
            return Fit.CONVERGED
        self._reframe()
        self._young = None  # the round may change the tokens
        if self._owed_rounds > 0:
            self._spare_rounds = min(SPARE_ROUNDS * len(self._labelled), MAX_ROUNDS)
        elif self._unmirrored and not self._framing.tile:
            path = self._unmirrored.popitem()[0]
            self._trainer.add_view(path, self._framing.views(self._labelled[path][0], mirrored=True)[0])
        with suppress(Cancelled):
            self._trainer.fit(cancelled)
            self._owed_rounds = max(0.0, round(min(self._owed_rounds, MAX_ROUNDS) - 1, 3))
            self._spare_rounds -= 1
        return Fit.BEHIND if self._owed_rounds else Fit.CURRENT if self._spare_rounds > 0 else Fit.CONVERGED

    def _update_templates(self) -> None:
        if self._young is None:
            known = self._trained.card.classes if self._trained else ()
            partial = [(sample, marking is None) for sample, marking in self._labelled.values()]
            young = [name for name in young_classes(partial) if name not in known]
            if young:
                self._reframe()
                self._trainer.update_pca()
            samples = [sample for sample, _ in self._labelled.values()]
            self._first_boxes.update(young, samples, self._framing, self._trainer.pca.views)
            self._young = young

    @torch.no_grad()
    def _online_detections(self, path: Path, cancelled: Callable[[], bool] = lambda: False) -> Detections:
        """Return the detections of the classes that have boxes, with their own scores."""
        self._update_templates()
        counts, young, trained = self._trainer.box_counts(), self._young or [], self._trainer.classes
        names = [*trained, *(name for name in young if name not in trained)]
        learned = [index for index, name in enumerate(trained) if name in counts and name not in young]
        views = self._framing.views(_blank_sample(path))
        by_window: list[NDArray[np.float64]] = []
        for view, features in zip(views, self._features.read(views), strict=True):
            if by_window and cancelled():
                raise Cancelled
            matches = self._first_boxes.detect(features, is_tile=bool(by_window))
            parts = [np.column_stack([own, np.full(len(own), names.index(name))]) for name, own in matches.items()]
            if learned:
                padded = self._trainer.detect(features.float(), view.size_wh[::-1])
                own = np.column_stack([part[0].cpu().numpy() for part in padded])
                parts.append(own[np.isin(own[:, 5], learned)])
            rows = np.concatenate([np.zeros((0, 6)), *parts]) / [*view.size_wh, *view.size_wh, 1, 1]
            by_window.append(rows[rows[:, 4] >= MIN_SCORE])
        rows = merge_windows(by_window, [view.crops[0].window for view in views], self._framing.size.long_side)
        return Detections(rows[:, :4], rows[:, 4], tuple(names[int(index)] for index in rows[:, 5])).best()

    def _scaled(self, found: Detections) -> Detections:
        thresholds = dict.fromkeys(found.classes, self._tuner.factor * THRESHOLD)
        return rescaled(found, thresholds | dict.fromkeys(self._young or (), template_matching.THRESHOLD))

    @default_torch_state()
    def detect(self, path: Path, cancelled: Callable[[], bool] = lambda: False) -> Detections:
        """Return an image's detections, best first, with scores that are scaled for the page."""
        found = self._online_detections(path, cancelled)
        self._proposed.pop(path, None)
        self._proposed[path] = found.filter([name for name in found.classes if name not in (self._young or ())])
        if len(self._proposed) > KEPT_PROPOSALS:
            self._proposed.popitem(last=False)
        found = self._scaled(found)
        if self._trained:
            found = self._trained.merged_with(path, found, self._trainer.box_counts())
        return found.filter(min_score=MIN_PROPOSAL_SCORE)

    def propose(self, path: Path, cancelled: Callable[[], bool] = lambda: False) -> Detections | None:
        """As `detect`, or None once `cancelled()`."""
        with suppress(Cancelled):
            return self.detect(path, cancelled)
        return None

    def snap(self, path: Path, xyxy: Xyxy) -> Xyxy:
        """Return the detection of any class that best fits a rough box, or the same box if none does."""
        found = self.detect(path).filter(min_score=SNAP_SCORE)
        overlaps = box_iou(found.boxes, np.array([xyxy]))[:, 0]
        fits = overlaps * np.sqrt(found.scores) * (overlaps >= SNAP_IOU)
        return rounded(found.boxes[fits.argmax()]) if fits.any() else xyxy
