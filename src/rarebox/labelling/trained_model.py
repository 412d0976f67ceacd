"""The model that `--model` names. It proposes its own classes, and its weights never change."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from rarebox.config.presets import PRESETS
from rarebox.detections import Detections
from rarebox.evaluation.matching import box_iou
from rarebox.labelling.annotation import Annotation
from rarebox.labelling.calibration import WINDOW, ThresholdTuner, rescaled, work_saved
from rarebox.labelling.model_protocol import DEFAULT_MIN_SCORE
from rarebox.labelling.proposals import SAME_OBJECT_IOU
from rarebox.model.build import ViTDetector
from rarebox.model.detector import Detector
from rarebox.training.frozen.feature_cache import cached_model
from rarebox.training.incremental.learner import IncrementalLearner
from rarebox.training.roi.table import RoITable

MIN_SCORE = 0.01
REPLAYED_PER_CLASS, MAX_REPLAYED = 25, 600  # objects. More would outvote the first boxes of a new class.
MIN_LEAD = 5  # corrections saved in the latest images, from which the online detector takes over a class


class TrainedModel:
    """Detects each image once. Only the factor on its thresholds follows the person's corrections."""

    def __init__(self, folder: Path) -> None:
        loaded = IncrementalLearner.load(folder)
        self.card, self._detector, self._replay = loaded.card, loaded.detector, loaded.replay
        self.is_frozen = PRESETS[self.card.settings["preset"]].frozen
        self._model, self._tuner = cached_model(self.card, self._detector), ThresholdTuner()
        self._found: dict[Path, Detections] = {}
        self._leads: dict[
            Path, dict[str, float]
        ] = {}  # by class, the work that the online detector saved over this one

    def online_start(self) -> tuple[ViTDetector, RoITable]:
        """Return a copy of a frozen preset's detector to train online, and the objects that the model remembers."""
        own, rois = self._detector, self._replay.rois
        proposer = copy.deepcopy(own.proposer)
        proposer.novel = proposer.tuned_objectness = None
        count = min(REPLAYED_PER_CLASS * len(self.card.classes), MAX_REPLAYED)
        objects = rois[rois.labels >= 0].to("cpu").capped(count, torch.Generator().manual_seed(0))
        return Detector(own.backbone, proposer, own.pooler, own.head, own.postprocess), objects

    def merged_with(self, path: Path, online: Detections, box_counts: Mapping[str, int]) -> Detections:
        """Return this model's detections and the online detector's, which has learned from those `box_counts`.

        The latter count for classes of which it has had as many boxes as this model, as it has of every new one. They
        alone count where they have lately needed fewer corrections, as they may on another kind of image. Where the
        online detector is sure that an object is of such a class, this model's guess of another class gives way.
        """
        leads = [*self._leads.values()][-WINDOW:]
        lost = {name for name in self.card.classes if sum(lead.get(name, 0) for lead in leads) >= MIN_LEAD}
        own = self._scaled(path)
        own = own.filter([name for name in own.classes if name not in lost])
        online = online.filter([n for n in online.classes if n in lost or box_counts[n] >= self.card.counts.get(n, 0)])
        sure = online.filter(min_score=DEFAULT_MIN_SCORE)
        differs = np.array(own.labels, dtype=object)[:, None] != np.array(sure.labels, dtype=object)
        rivals = (box_iou(own.boxes, sure.boxes) >= SAME_OBJECT_IOU) * differs * sure.scores
        scores = np.concatenate([own.scores * (1 - rivals.max(axis=1, initial=0)), online.scores])
        return Detections(np.concatenate([own.boxes, online.boxes]), scores, own.labels + online.labels).best()

    def record(self, path: Path, online: Detections, truth: Annotation) -> None:
        """Learn from a complete image, given the online detector's scaled detections from before it was labelled."""
        lead: dict[str, float] = defaultdict(float)
        for sign, found in ((1, online), (-1, self._scaled(path))):
            shown, saved = work_saved(found.filter(min_score=DEFAULT_MIN_SCORE), truth)
            for name, work in zip(shown.labels, saved, strict=True):
                lead[name] += sign * work
        self._leads[path] = lead
        self._tuner.record(path, self._raw(path), self.card.thresholds, truth)

    def _scaled(self, path: Path) -> Detections:
        return rescaled(self._raw(path), {name: self._tuner.factor * cut for name, cut in self.card.thresholds.items()})

    def _raw(self, path: Path) -> Detections:
        if path not in self._found:
            self._found[path] = self._model.detect(path, min_score=MIN_SCORE)[0]
        return self._found[path]
