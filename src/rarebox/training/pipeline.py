"""From labelled images to a model folder: the stages of a method, then everything that the folder records."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from rarebox.config.methods import stages_of
from rarebox.config.model_card import GEOMETRY_FILE, Card, digests_of
from rarebox.config.settings import Settings
from rarebox.data.dataset import Dataset
from rarebox.evaluation.metrics import evaluate
from rarebox.evaluation.scores import as_text
from rarebox.files.atomic import atomic_file
from rarebox.model.build import build_detector, working_size
from rarebox.model.detector import Detector
from rarebox.model.device import choose_device
from rarebox.model.pretrained import describe_backbone, weights_path
from rarebox.model.serialization import as_model, save_model
from rarebox.progress import log
from rarebox.training.auto_config import with_room, with_sizes
from rarebox.training.diagnostics import geometry_of
from rarebox.training.engine import distributed
from rarebox.training.engine.run_dir import Run, running
from rarebox.training.roi.criterion import Census
from rarebox.training.roi.replay import BACKGROUND, Memory, relabelled
from rarebox.training.subsets import novel_classes, subset
from rarebox.training.trainer import trainer_for
from rarebox.training.validation import detect_sharded, usual_thresholds, validated_thresholds


def untrained(dataset: Dataset, settings: Settings, description: Mapping[str, Any]) -> tuple[Card, Settings, Detector]:
    """Return a new detector on its pretrained backbone, its card, and the settings with the sizes filled in."""
    assert settings.backbone is not None
    backbone, weights = describe_backbone(settings.backbone), weights_path(settings.backbone)
    settings = with_room(settings, dataset)
    torch.manual_seed(settings.seed)
    detector = build_detector(settings, len(dataset.classes), backbone, weights)
    if settings.preset != "paper":
        settings = with_sizes(settings, dataset, detector.backbone.patch)
    card = Card(
        classes=list(dataset.classes),
        counts=dataset.box_counts(),
        thresholds=usual_thresholds(dataset.box_counts(), settings.preset),
        settings=json.loads(json.dumps(asdict(settings))),
        backbone=backbone,
        size=asdict(working_size(settings, detector)),
        trained_classes=len(dataset.classes),
        run=dict(description),
        image_digests=digests_of(dataset),
    )
    return card, settings, detector


def census_of(dataset: Dataset, settings: Settings, background_share: float) -> Census:
    return Census.of(dataset, settings.background_count or background_share * sum(dataset.box_counts().values()))


def _validate(card: Card, detector: Detector, held_out: Dataset, stage: str, run: Run) -> Card:
    """Log the scores on held-out data, and return the card with the thresholds that suit it."""
    found = detect_sharded(as_model(card, detector), held_out)
    scores = evaluate(held_out, found, novel=card.novel).to_dict()
    run.rewind(f"{stage} validation", -1)
    run.record(f"{stage} validation", 0, "val", scores)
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
    with distributed.joined(device), torch.random.fork_rng(devices=[]):
        with distributed.together():
            card, settings, detector = untrained(dataset, settings, description)
        tiles = f", in tiles of {settings.tile} pixels" if settings.tile else ""
        log.info(f"Training {settings.method} on {device.type} at an image size of {settings.image_size}{tiles}.")
        with running(out, description, settings.seed, tensorboard=tensorboard) as run:
            trainer = trainer_for(detector.to(device), settings, dataset.classes, novel, run)
            for stage in stages:
                census = census_of(parts[stage.data], settings, trainer.background_share)
                objective = trainer.train(stage, parts[stage.data], census)
                # A frozen preset's stages take seconds, and validating takes a pass of the backbone.
                if held_out is not None and (stage is stages[-1] or settings.preset == "paper"):
                    card = _validate(card, detector, held_out, stage.name, run)
            survey = trainer.survey(dataset)
            with distributed.together():
                if distributed.rank() == 0:
                    census = census_of(dataset, settings, trainer.background_share)
                    with atomic_file(out / GEOMETRY_FILE) as draft:
                        draft.write_text(json.dumps(geometry_of(objective, survey.table, census, dataset.classes)))
                    known = survey.known(torch.tensor([name in novel for name in dataset.classes]))
                    outcomes = torch.tensor([*range(len(dataset.classes)), BACKGROUND])
                    save_model(out, card, detector, Memory(relabelled(known, outcomes)).bounded().tensors())
