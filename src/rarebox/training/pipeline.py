"""From labelled images to a model: `run_stages` trains in memory, and `train_model` adds the model's folder."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import msgspec

from rarebox.config.methods import Stage, stages_of
from rarebox.config.model_card import GEOMETRY_FILE, ModelCard, digests_of
from rarebox.config.presets import PRESETS
from rarebox.config.settings import Settings
from rarebox.data.dataset import Dataset
from rarebox.data.sampling import rarity
from rarebox.files.atomic import atomic_file
from rarebox.model.build import build_backbone, build_detector
from rarebox.model.detector import Detector
from rarebox.model.device import choose_device, default_torch_state, seeded_init
from rarebox.model.pretrained import describe_backbone, weights_path
from rarebox.model.serialization import save_model
from rarebox.progress import log
from rarebox.training.auto_config import resolve, untiled_classes, with_room
from rarebox.training.calibration import calibrated, default_threshold
from rarebox.training.diagnostics import geometry_of
from rarebox.training.engine import distributed
from rarebox.training.engine.checkpoints import open_run_dir
from rarebox.training.engine.run import Run
from rarebox.training.estimates import cross_validate
from rarebox.training.refiner import init_refiner, train_refiner
from rarebox.training.roi.criterion import ClassCounts, HeadCriterion
from rarebox.training.roi.label_store import LabelStore
from rarebox.training.roi.replay import ReplayBuffer, for_replay
from rarebox.training.roi.train_head import quick_stage_effort
from rarebox.training.subsets import novel_classes, subset
from rarebox.training.trainer import Trainer, trainer_for
from rarebox.training.validation import validate


def init_model(dataset: Dataset, settings: Settings) -> tuple[ModelCard, Detector]:
    """Return the card of a new model for that data, and its untrained detector on the pretrained backbone."""
    architecture = with_room(PRESETS[settings.preset].architecture, dataset)
    description = describe_backbone(settings.backbone)
    weights = weights_path(description["name"])
    with seeded_init(settings.seed):
        backbone = build_backbone(architecture, description, weights)
        resolved, size = resolve(settings, dataset, backbone.size_multiple)
        card = ModelCard(
            classes=list(dataset.classes),
            counts=dataset.box_counts(),
            thresholds={
                name: default_threshold(count, settings.preset) for name, count in dataset.box_counts().items()
            },
            settings=json.loads(json.dumps(asdict(resolved))),
            backbone=description,
            size=asdict(size),
            trained_classes=len(dataset.classes),
            image_digests=digests_of(dataset),
            may_tile=settings.tile != 0,
            untiled=untiled_classes(dataset, size, resolved.tile) if settings.tile == "auto" else [],
            architecture=architecture,
        )
        return card, build_detector(card, backbone)


def count_classes(dataset: Dataset, settings: Settings) -> ClassCounts:
    """Return the class counts from which the margins follow, with background's pseudo-count."""
    usual = PRESETS[settings.preset].background_share * sum(dataset.box_counts().values())
    return ClassCounts.of(dataset, usual if settings.background_count == "auto" else settings.background_count)


def run_stages(trainer: Trainer, dataset: Dataset, settings: Settings) -> Iterator[tuple[Stage, HeadCriterion]]:
    """Train each stage of the method in turn, and yield it with its criterion when it has ended."""
    for stage in stages_of(settings):
        data = subset(dataset, stage.data, novel_classes(dataset), settings.seed)
        yield stage, trainer.train(stage, data, count_classes(data, settings))


@default_torch_state()
def train_model(
    dataset: Dataset,
    held_out: Dataset | None,
    settings: Settings,
    out: Path,
    fingerprint: Mapping[str, Any],
    *,
    tensorboard: bool,
) -> None:
    """Train a model into the folder `out`, or continue the run with that fingerprint there."""
    device, stages = choose_device(), stages_of(settings)
    for stage in stages:  # data that a stage cannot use is refused before any time is spent
        subset(dataset, stage.data, novel_classes(dataset), settings.seed)
    with distributed.process_group(device):
        with distributed.barrier_on_error():
            card, detector = init_model(dataset, settings)
            card = init_refiner(card, detector)
        tiles = f", in tiles of {card.settings['tile']} pixels" if card.settings["tile"] else ""
        log.info(
            f"Training {settings.method} on {device.type} at an image size of {card.settings['image_size']}{tiles}."
        )
        with open_run_dir(out, fingerprint, tensorboard=tensorboard) as store:
            run = Run(settings.seed, device, store)
            trainer = trainer_for(detector.to(device), card, run)
            for stage, criterion in run_stages(trainer, dataset, settings):  # noqa: B007, the last criterion is kept
                # A frozen preset's stages take seconds, and validating takes a pass of the backbone.
                if held_out is not None and stage != stages[-1] and not PRESETS[settings.preset].frozen:
                    validate(card, detector, held_out, stage.name, run)
            rois = trainer.extract_rois(dataset)
            # With the paper preset each view costs a pass of the network, and only a rare class is likely to be lost.
            checked = [name for name, count in card.counts.items() if trainer.views or rarity(count)]
            effort = min(1.0, quick_stage_effort(settings.effort))
            estimates = cross_validate(rois.reliable(), rois.completeness, effort, run) if trainer.views else {}
            card = calibrated(card, detector, dataset, trainer.views, checked, estimates)
            if detector.refiner:
                train_refiner(detector.refiner, card, dataset.samples, run)
            if held_out is not None:
                card = validate(card, detector, held_out, stages[-1].name, run)
            with distributed.barrier_on_error():
                if distributed.rank() == 0:
                    geometry = geometry_of(criterion, rois.table, count_classes(dataset, settings), card.classes)
                    with atomic_file(out / GEOMETRY_FILE) as draft:
                        draft.write_text(json.dumps(geometry))
                    table, labels = (
                        for_replay(rois.reliable(), len(card.classes)),
                        LabelStore.of(dataset.samples, card.classes),
                    )
                    replay = ReplayBuffer(table, labels, trainer.views.exemplars(rois.table) if trainer.views else ())
                    architecture = msgspec.structs.replace(card.architecture, has_base_head=bool(detector.base_head))
                    card = replace(card, architecture=architecture, run=dict(fingerprint))
                    save_model(out, card, detector, replay.bounded().tensors())
