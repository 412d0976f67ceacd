"""Evaluation of a model or a detections file on one dataset."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, runtime_checkable

from rarebox.config.choices import Metric
from rarebox.config.model_card import DIGEST_LENGTH, ModelCard
from rarebox.data.class_names import resolve_names
from rarebox.data.dataset import Dataset
from rarebox.detections import Detections
from rarebox.evaluation.matching import precision_at_recalls, rank
from rarebox.evaluation.metrics import (
    IOU_THRESHOLDS,
    APValues,
    Metrics,
    ap_values,
    average_precision,
    known_classes,
    require_metric,
)
from rarebox.evaluation.operating_point import OperatingPoints
from rarebox.evaluation.per_class import EvalInputs, PairedDataset, pair
from rarebox.progress import track

MIN_CAP_LOSS = 0.1  # points of AP


@runtime_checkable
class Predictor(Protocol):
    """What evaluation needs of a model."""

    @property
    def card(self) -> ModelCard: ...

    def stream(self, images: Iterable[Path], *, min_score: float) -> Iterator[Detections]: ...


@dataclass(frozen=True)
class EvalResult:
    """Metrics, with the model and the boxes that gave them."""

    path: Path | None  # of the model or file, where it came from one
    card: ModelCard | None  # None for a detections file
    paired: PairedDataset
    scores: Metrics


def detect_all(model: Predictor, dataset: Dataset) -> list[Detections]:
    """Return every detection however weak, since AP judges the whole ranking."""
    found = model.stream([sample.path for sample in dataset.samples], min_score=0.0)
    return list(track(found, "Detecting", len(dataset.samples)))


def _uncapped(scores: Metrics, whole: dict[str, EvalInputs]) -> dict[str, APValues]:
    """Return the AP with every detection, of the classes whose AP the metric's limit visibly lowers."""
    higher = {}
    for name, boxes in whole.items():
        if boxes.count and not boxes.dt_within_cap.all():
            values = ap_values([precision_at_recalls(rank(boxes, scores.metric, IOU_THRESHOLDS), scores.metric)])
            if any((values[key] or 0) - (value or 0) >= MIN_CAP_LOSS for key, value in scores.mean([name]).items()):
                higher[name] = values
    return higher


def evaluate_model(
    dataset: Dataset,
    detections: list[Detections],
    *,
    path: Path | None,
    card: ModelCard | None,
    novel: Collection[str] | None,
    metric: Metric,
) -> EvalResult:
    """Score one source's detections under the dataset's spellings, and note the images that the model has seen."""
    spelled = resolve_names(detections[0].classes if detections else (), dataset.classes)
    if any(old != new for old, new in spelled.items()):
        classes = tuple(dict.fromkeys(spelled.values()))
        detections = [replace(d, labels=tuple(spelled[n] for n in d.labels), classes=classes) for d in detections]
    require_metric(dataset, metric)
    paired = pair(dataset, detections, metric)
    scores, whole = average_precision(dataset, paired, known_classes(detections), novel), paired.by_class(capped=False)
    thresholds = {spelled.get(name, name): value for name, value in card.thresholds.items()} if card else None
    scores = replace(scores, operating=OperatingPoints(paired, whole, thresholds), uncapped=_uncapped(scores, whole))
    if card is not None:
        trained_on = set(card.image_digests)
        shared = [s.name for s in dataset.samples if s.digest and s.digest[:DIGEST_LENGTH] in trained_on]
        scores = replace(scores, shared_images=shared)
    return EvalResult(path, card, paired, scores)
