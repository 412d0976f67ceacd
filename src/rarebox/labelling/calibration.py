"""Scales a detector's scores so that 0.5 is the threshold that has saved the most work in the latest images."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rarebox.detections import Detections
from rarebox.labelling.annotation import Annotation, xyxy_array
from rarebox.labelling.model_protocol import DEFAULT_MIN_SCORE
from rarebox.labelling.proposals import unanswered
from rarebox.labelling.statistics import is_match

WINDOW = 20  # images
FACTORS = np.geomspace(0.4, 2, 33)
PRIOR_WEIGHT = 40.0  # in boxes, for the squared logarithm of the factor
SMOOTHING = 0.1  # in the logarithm of the score


def rescaled(found: Detections, thresholds: Mapping[str, float]) -> Detections:
    """Return the detections, best first, with each class's threshold moved to the default by a monotone map."""
    cut = np.array([thresholds[label] for label in found.labels]).clip(0.01, 0.95)
    odds = found.scores * (1 - cut) * DEFAULT_MIN_SCORE
    return replace(found, scores=odds / (odds + (1 - found.scores) * cut * (1 - DEFAULT_MIN_SCORE))).best()


def work_saved(found: Detections, truth: Annotation) -> tuple[Detections, NDArray[np.float64]]:
    """Return the best detection of each object in a complete image, and the corrections that showing it saves: ±1."""
    found = unanswered(found, None, found.classes)
    hits, labels = np.zeros(len(found), dtype=bool), np.array(found.labels, dtype=object)
    for name in set(found.labels):
        actual = xyxy_array([box for box in truth.boxes if box.label == name])
        hits[labels == name] = is_match(found.boxes[labels == name], actual)
    return found, np.where(hits, 1, -1.0)


class ThresholdTuner:
    """Finds one factor for all thresholds, from detections that were made before their image was learned from."""

    def __init__(self) -> None:
        self._gains: dict[Hashable, NDArray[np.float64]] = {}  # of each of the FACTORS, by image
        self.factor = 1.0

    def record(self, image: Hashable, found: Detections, thresholds: Mapping[str, float], truth: Annotation) -> None:
        """Count the work that each factor would have saved in a complete image."""
        found, saved = work_saved(found, truth)
        margins = np.log(found.scores / [thresholds[label] for label in found.labels]) - np.log(FACTORS)[:, None]
        self._gains[image] = (0.5 + 0.5 * np.tanh(margins / SMOOTHING / 2)) @ saved
        gains = np.sum([*self._gains.values()][-WINDOW:], axis=0) - PRIOR_WEIGHT * np.log(FACTORS) ** 2
        self.factor = float(FACTORS[gains.argmax()])
