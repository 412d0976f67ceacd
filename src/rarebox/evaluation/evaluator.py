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
from rarebox.evaluation.metrics import Metrics, evaluate
from rarebox.progress import track


@runtime_checkable
class Predictor(Protocol):
    """What evaluation needs of a model."""

    @property
    def card(self) -> ModelCard: ...

    def stream(self, images: Iterable[Path], *, min_score: float) -> Iterator[Detections]: ...


@dataclass(frozen=True)
class EvalResult:
    """Metrics, with the detections and the model that gave them."""

    path: Path | None  # of the model or file, where it came from one
    card: ModelCard | None  # None for a detections file
    detections: list[Detections]  # one for each sample
    scores: Metrics


def detect_all(model: Predictor, dataset: Dataset) -> list[Detections]:
    """Return every detection however weak, since AP judges the whole ranking."""
    found = model.stream([sample.path for sample in dataset.samples], min_score=0.0)
    return list(track(found, "Detecting", len(dataset.samples)))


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
    scores = evaluate(dataset, detections, novel=novel, metric=metric)
    if card is not None:
        trained_on = set(card.image_digests)
        shared = [s.name for s in dataset.samples if s.digest and s.digest[:DIGEST_LENGTH] in trained_on]
        scores = replace(scores, shared_images=shared)
    return EvalResult(path, card, detections, scores)
