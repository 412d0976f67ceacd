"""Adding classes to a model.

Since it starts afresh each time, classes that come one by one end much as they would have together.
"""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rarebox.config.methods import Stage
from rarebox.config.model_card import GEOMETRY_FILE, ModelCard, digests_of
from rarebox.config.settings import settings_from
from rarebox.data.dataset import Dataset
from rarebox.model.build import build_incremental_head
from rarebox.model.detector import Detector
from rarebox.model.device import choose_device
from rarebox.model.serialization import REPLAY_FILE, load_detector, read_checked, save_model
from rarebox.training.augment.plan import ViewBudget
from rarebox.training.augment.views import TargetEncoder
from rarebox.training.engine.run_dir import RunDir, open_run
from rarebox.training.frozen.extract_rois import pool
from rarebox.training.frozen.trainer import FrozenTrainer
from rarebox.training.incremental.finetune_proposer import finetune_proposer
from rarebox.training.incremental.labels import as_outcomes, lessons_of, nearest_classes
from rarebox.training.roi.criterion import HeadCriterion
from rarebox.training.roi.replay import BACKGROUND, Exemplar, ReplayBuffer
from rarebox.training.roi.table import RoIFeatures, RoITable
from rarebox.training.roi.train_head import head_steps, teach
from rarebox.training.subsets import novel_classes
from rarebox.training.trainer import trainer_for
from rarebox.training.validation import default_thresholds

STAGE = Stage("addition", margins="prior", resample=True)
COLLAGES_A_CLASS = 6
MOST_EXAMPLES = 800  # of the new views, for the finder


def _extended(card: ModelCard, dataset: Dataset, description: Mapping[str, Any]) -> ModelCard:
    classes, more = list(dict.fromkeys([*card.classes, *dataset.classes])), dataset.box_counts()
    counts = {name: card.counts.get(name, 0) + more.get(name, 0) for name in classes}
    # A threshold that --val or the user chose stays. The others follow the counts.
    earlier, usual = (default_thresholds(boxes, card.settings["preset"]) for boxes in (card.counts, counts))
    return replace(
        card,
        classes=classes,
        counts=counts,
        thresholds=usual | {name: own for name, own in card.thresholds.items() if own != earlier[name]},
        added=list(dict.fromkeys([*card.added, *dataset.classes])),
        run=dict(description),
        image_digests=sorted({*card.image_digests, *digests_of(dataset)}),
    )


def _look(
    trainer: FrozenTrainer, dataset: Dataset, finder: Any, outcomes: Tensor, earlier: Sequence[Exemplar]
) -> tuple[RoIFeatures, list[Exemplar]]:
    """Teach the finder where the boxes are, and return the new regions that it and the proposer find."""
    examples, collages = list(earlier), COLLAGES_A_CLASS * len(novel_classes(dataset))
    course = trainer.course(STAGE, dataset, ViewBudget(min(2 * len(dataset.samples), 100), 2, collages, 100))
    chosen = set(np.random.default_rng(0).permutation(len(course.views))[:MOST_EXAMPLES].tolist())
    for number, features in course.read(course.share(), "Computing features"):
        boxes, labels, ignored, unmarked = course.labeller(course.views[number])
        if number in chosen and (len(labels) or not unmarked.all()):
            tokens = trainer.detector.proposer.tokens(features).half().cpu()
            examples.append(Exemplar(tokens, boxes, outcomes[labels], ignored))
    if finder is not None:
        finetune_proposer(finder, examples, trainer.settings.effort, trainer.run)
    return pool(STAGE.name, trainer.detector, course, trainer.run, finder), examples


def _learn(
    before: ModelCard,
    card: ModelCard,
    detector: Detector,
    memory: ReplayBuffer,
    dataset: Dataset,
    effort: float,
    run: RunDir,
) -> tuple[ReplayBuffer, dict[str, str | None]]:
    device, trained = detector.head.box.weight.device, card.trained_classes
    settings = replace(settings_from(card.settings), effort=effort, seed=run.seed)
    novel = {*before.novel, *novel_classes(dataset)}
    trainer = trainer_for(detector, settings, card.classes, novel, run)
    torch.manual_seed(run.seed)
    addition = build_incremental_head(detector, trained, [card.classes.index(name) for name in card.added]).to(device)
    outcomes = torch.tensor(
        [trained + card.added.index(n) if n in card.added else 0 for n in card.classes] + [BACKGROUND]
    )
    examples = memory.examples
    if isinstance(trainer, FrozenTrainer):
        survey, examples = _look(trainer, dataset, addition.finder, outcomes, examples)
    else:
        survey = trainer.survey(dataset)
    fresh = as_outcomes(survey, detector, outcomes, TargetEncoder(card.classes, novel).is_novel)
    table = RoITable.joined([memory.regions, fresh])
    # A class that had few boxes is learned again from all of them. One that had many keeps its trained head.
    for name in set(dataset.classes) & set(before.novel) & set(card.classes[:trained]) - set(before.added):
        number = card.classes.index(name)
        table.labels[table.labels == number] = outcomes[number]

    addition.cpu().centre.copy_(table.features[table.labels >= 0].float().mean(dim=0))
    lessons, counts = lessons_of(card, addition, table, settings.infer_unmarked)
    detector.addition = addition.to(device)
    objective = HeadCriterion(addition.head, STAGE, counts)
    teach(STAGE.name, objective, lessons.to(device), head_steps(len(card.classes), 0.75 * effort), run)
    return ReplayBuffer(table, examples).bounded(), nearest_classes(card, before, lessons, dataset.classes)


def add_to_model(model: Path, dataset: Dataset, out: Path, description: Mapping[str, Any]) -> None:
    before, detector = load_detector(model)
    memory = ReplayBuffer.from_tensors(read_checked(model, before, REPLAY_FILE))
    card = _extended(before, dataset, description)
    with torch.random.fork_rng(devices=[]), open_run(out, description, description["seed"]) as run:
        detector.to(choose_device())
        memory, nearest = _learn(before, card, detector, memory, dataset, description["effort"], run)
        if (model / GEOMETRY_FILE).is_file():
            shutil.copyfile(model / GEOMETRY_FILE, out / GEOMETRY_FILE)
        save_model(out, replace(card, nearest=before.nearest | nearest), detector, memory.tensors())
