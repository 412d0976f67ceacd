"""From labelled images to a model folder: the stages of a method, then everything that the folder records."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from rarebox.config.methods import stages_of
from rarebox.config.model_card import GEOMETRY_FILE, ModelCard, digests_of
from rarebox.config.settings import Settings
from rarebox.data.dataset import Dataset
from rarebox.evaluation.metrics import as_text, evaluate
from rarebox.files.atomic import atomic_file
from rarebox.model.build import build_detector, working_size
from rarebox.model.detector import Detector
from rarebox.model.device import choose_device
from rarebox.model.pretrained import describe_backbone, weights_path
from rarebox.model.serialization import as_model, save_model
from rarebox.progress import log
from rarebox.training.auto_config import auto_image_size, auto_max_detections
from rarebox.training.diagnostics import geometry_of
from rarebox.training.engine import distributed
from rarebox.training.engine.run_dir import RunDir, open_run
from rarebox.training.roi.criterion import ClassCounts
from rarebox.training.roi.replay import BACKGROUND, ReplayBuffer, relabelled
from rarebox.training.subsets import novel_classes, subset
from rarebox.training.trainer import trainer_for
from rarebox.training.validation import default_thresholds, detect_sharded, validated_thresholds


def init_model(
    dataset: Dataset, settings: Settings, description: Mapping[str, Any]
) -> tuple[ModelCard, Settings, Detector]:
    """Return a new detector on its pretrained backbone, its card, and the settings with the sizes filled in."""
    assert settings.backbone is not None
    backbone, weights = describe_backbone(settings.backbone), weights_path(settings.backbone)
    settings = auto_max_detections(settings, dataset)
    torch.manual_seed(settings.seed)
    detector = build_detector(settings, len(dataset.classes), backbone, weights)
    if settings.preset != "paper":
        settings = auto_image_size(settings, dataset, detector.backbone.patch)
    card = ModelCard(
        classes=list(dataset.classes),
        counts=dataset.box_counts(),
        thresholds=default_thresholds(dataset.box_counts(), settings.preset),
        settings=json.loads(json.dumps(asdict(settings))),
        backbone=backbone,
        size=asdict(working_size(settings, detector)),
        trained_classes=len(dataset.classes),
        run=dict(description),
        image_digests=digests_of(dataset),
    )
    return card, settings, detector


def count_classes(dataset: Dataset, settings: Settings, background_share: float) -> ClassCounts:
    return ClassCounts.of(dataset, settings.background_count or background_share * sum(dataset.box_counts().values()))


def _validate(card: ModelCard, detector: Detector, held_out: Dataset, stage: str, run: RunDir) -> ModelCard:
    """Log the scores on held-out data, and return the card with the thresholds that suit it."""
    found = detect_sharded(as_model(card, detector), held_out)
    scores = evaluate(held_out, found, novel=card.novel).to_dict()
    run.truncate_log(f"{stage} validation", -1)
    run.log_metrics(f"{stage} validation", 0, "val", scores)
    figures = (f"{group} {as_text(scores[group]['AP50'])}" for group in ("base", "novel", "all"))
    log.info(f"AP50 on --val after {stage}: {', '.join(figures)}")
    return replace(card, thresholds=validated_thresholds(card.thresholds, card.novel, held_out, found))


def train_model(
    dataset: Dataset,
    held_out: Dataset | None,
    settings: Settings,
    out: Path,
    description: Mapping[str, Any],
    *,
    tensorboard: bool,
) -> None:
    device, novel, stages = choose_device(), novel_classes(dataset), stages_of(settings)
    parts = {stage.data: subset(dataset, stage.data, novel, settings.seed) for stage in stages}
    with distributed.process_group(device), torch.random.fork_rng(devices=[]):
        with distributed.barrier_on_error():
            card, settings, detector = init_model(dataset, settings, description)
        tiles = f", in tiles of {settings.tile} pixels" if settings.tile else ""
        log.info(f"Training {settings.method} on {device.type} at an image size of {settings.image_size}{tiles}.")
        with open_run(out, description, settings.seed, tensorboard=tensorboard) as run:
            trainer = trainer_for(detector.to(device), settings, dataset.classes, novel, run)
            for stage in stages:
                counts = count_classes(parts[stage.data], settings, trainer.background_share)
                objective = trainer.train(stage, parts[stage.data], counts)
                # A frozen preset's stages take seconds, and validating takes a pass of the backbone.
                if held_out is not None and (stage is stages[-1] or settings.preset == "paper"):
                    card = _validate(card, detector, held_out, stage.name, run)
            survey = trainer.survey(dataset)
            with distributed.barrier_on_error():
                if distributed.rank() == 0:
                    counts = count_classes(dataset, settings, trainer.background_share)
                    with atomic_file(out / GEOMETRY_FILE) as draft:
                        draft.write_text(json.dumps(geometry_of(objective, survey.table, counts, dataset.classes)))
                    known = survey.known(torch.tensor([name in novel for name in dataset.classes]))
                    outcomes = torch.tensor([*range(len(dataset.classes)), BACKGROUND])
                    save_model(out, card, detector, ReplayBuffer(relabelled(known, outcomes)).bounded().tensors())
