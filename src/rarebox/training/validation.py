"""Scores on held-out data, and the thresholds that suit it."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch

from rarebox.config.model_card import ModelCard
from rarebox.data.dataset import Dataset
from rarebox.detections import Detections
from rarebox.evaluation.matching import f1_curve
from rarebox.evaluation.metrics import as_text, evaluate
from rarebox.evaluation.per_class import pair_by_class
from rarebox.inference.predictor import Model
from rarebox.inference.torch_backend import as_model
from rarebox.model.detector import Detector
from rarebox.progress import log, track
from rarebox.training.engine import distributed
from rarebox.training.engine.run import Run

MIN_VALIDATION_BOXES = 30  # boxes


def detect_sharded(model: Model, dataset: Dataset) -> list[Detections]:
    """Return every image's detections in every process. Each image is looked at by one."""
    numbers, index = distributed.shard(range(len(dataset.samples))), {name: n for n, name in enumerate(model.classes)}
    stream = model.stream((dataset.samples[number].path for number in numbers), min_score=0.0)
    own = [
        np.column_stack([np.full(len(found), number), found.boxes, found.scores, [index[n] for n in found.labels]])
        for found, number in zip(track(stream, "Validating", len(numbers)), numbers, strict=True)
    ]
    rows = distributed.gather(torch.from_numpy(np.concatenate([np.zeros((0, 7)), *own]))).numpy()
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    return [
        Detections(part[:, 1:5], part[:, 5], tuple(model.classes[int(n)] for n in part[:, 6]), tuple(model.classes))
        for part in np.split(rows, np.searchsorted(rows[:, 0], np.arange(1, len(dataset.samples))))
    ]


def validated_thresholds(
    thresholds: dict[str, float], novel: Collection[str], dataset: Dataset, found: list[Detections]
) -> dict[str, float]:
    """Return the thresholds of best F1 for the base and for the novel classes, where there are boxes enough to tell."""
    chosen, by_class = dict(thresholds), pair_by_class(dataset, found, "coco", capped=False)
    for group in (set(novel), set(thresholds) - set(novel)):
        classes = [inputs for name, inputs in by_class.items() if name in group]
        scores, f1 = f1_curve(classes)
        if sum(inputs.count for inputs in classes) >= MIN_VALIDATION_BOXES and f1.any():
            nearly_best = scores[f1 >= 0.98 * f1.max()]
            chosen |= dict.fromkeys(group, round(float(nearly_best[0] + nearly_best[-1]) / 2, 3))
    return chosen


def validate(card: ModelCard, detector: Detector, held_out: Dataset, stage: str, run: Run) -> ModelCard:
    """Log the scores on held-out data, and return the card with the thresholds that suit it."""
    found = detect_sharded(as_model(card, detector), held_out)
    scores = evaluate(held_out, found, novel=card.novel).to_dict()
    run.store.truncate_log(f"{stage} validation", -1)
    run.store.log_metrics(f"{stage} validation", 0, "val", scores)
    figures = (f"{group} {as_text(scores[group]['AP50'])}" for group in ("base", "novel", "all"))
    log.info(f"AP50 on --val after {stage}: {', '.join(figures)}")
    return replace(card, thresholds=validated_thresholds(card.thresholds, card.novel, held_out, found))
