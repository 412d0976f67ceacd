"""The model that `--model` names. It proposes its own classes, and its weights never change."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from rarebox.config.presets import PRESETS
from rarebox.data.dataset import NOVEL_MAX_BOXES
from rarebox.detections import Detections
from rarebox.evaluation.matching import box_iou
from rarebox.labelling.annotation import Annotation
from rarebox.labelling.calibration import ThresholdTuner, rescaled
from rarebox.labelling.model_protocol import DEFAULT_MIN_SCORE
from rarebox.labelling.proposals import SAME_OBJECT_IOU
from rarebox.model.build import ViTDetector
from rarebox.model.detector import Detector
from rarebox.training.frozen.feature_cache import cached_model
from rarebox.training.incremental.learner import IncrementalLearner
from rarebox.training.roi.table import RoITable

MIN_SCORE = 0.01


class TrainedModel:
    """Detects each image once. Only the factor on its thresholds follows the person's corrections."""

    def __init__(self, folder: Path) -> None:
        loaded = IncrementalLearner.load(folder)
        self.card, self._detector, self._replay = loaded.card, loaded.detector, loaded.replay
        self.is_frozen = PRESETS[self.card.settings["preset"]].frozen
        self._model, self._tuner = cached_model(self.card, self._detector), ThresholdTuner()
        self._found: dict[Path, Detections] = {}

    def online_start(self) -> tuple[ViTDetector, RoITable]:
        """Return a copy of a frozen preset's detector to train online, and the objects that the model remembers."""
        own, rois = self._detector, self._replay.rois
        proposer = copy.deepcopy(own.proposer)
        proposer.novel = proposer.tuned_objectness = None
        objects = rois[rois.labels >= 0]
        objects = replace(objects, view=0 * objects.view).to(own.device)
        return Detector(own.backbone, proposer, own.pooler, own.head, own.postprocess), objects

    def merged_with(self, path: Path, online: Detections, box_counts: Mapping[str, int]) -> Detections:
        """Return this model's detections and the online detector's, which has learned from those `box_counts`.

        The latter count for new classes, and for those of which it has enough boxes to know better. Where it is sure
        that an object is of such a class, this model's guess of another class gives way.
        """
        own = rescaled(self._raw(path), {name: self._tuner.factor * cut for name, cut in self.card.thresholds.items()})
        known = [n for n in online.classes if box_counts[n] >= min(self.card.counts.get(n, 0), NOVEL_MAX_BOXES)]
        online = online.filter(known)
        sure = online.filter(min_score=DEFAULT_MIN_SCORE)
        differs = np.array(own.labels, dtype=object)[:, None] != np.array(sure.labels, dtype=object)
        rivals = (box_iou(own.boxes, sure.boxes) >= SAME_OBJECT_IOU) * differs * sure.scores
        scores = np.concatenate([own.scores * (1 - rivals.max(axis=1, initial=0)), online.scores])
        return Detections(np.concatenate([own.boxes, online.boxes]), scores, own.labels + online.labels).best()

    def record(self, path: Path, truth: Annotation) -> None:
        """Tune the thresholds by a complete image, if the model has looked at it."""
        if path in self._found:
            self._tuner.record(path, self._found[path], self.card.thresholds, truth)

    def _raw(self, path: Path) -> Detections:
        if path not in self._found:
            self._found[path] = self._model.detect(path, min_score=MIN_SCORE)[0]
        return self._found[path]
