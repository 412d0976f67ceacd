"""Renames, merges and removes a model's classes without training. C, T: all and trained classes, before the edit."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import torch
from torch import Tensor
from torch.nn import functional as F

from rarebox.config.model_card import GEOMETRY_FILE, ModelCard
from rarebox.files.atomic import atomic_file
from rarebox.files.parsing import read_json
from rarebox.model.detector import Detector
from rarebox.model.device import default_torch_state
from rarebox.model.serialization import load_detector, read_checked, save_model
from rarebox.training.augment.views import COMPLETE
from rarebox.training.engine.checkpoints import open_run_dir
from rarebox.training.incremental.head import fit_vetoes
from rarebox.training.roi.exemplars import Exemplar
from rarebox.training.roi.replay import ReplayBuffer

T = TypeVar("T")
REMOVED = -1


def _edited_card(card: ModelCard, names: Mapping[str, str]) -> ModelCard:
    def renamed(some: list[str]) -> list[str]:
        return list(dict.fromkeys(names[name] for name in some if name in names))

    def carried(values: Mapping[str, T]) -> dict[str, T]:
        """A merged class takes the value of its commonest member."""
        by_size = sorted((name for name in values if name in names), key=card.counts.__getitem__)
        return {names[name]: values[name] for name in by_size}

    def other(name: str | None, own: str) -> str | None:
        return None if names.get(name or "") == own else names.get(name or "")

    classes, thresholds = renamed(card.classes), carried(card.thresholds)
    checks = {
        n: replace(c, taken_for=other(c.taken_for, n), confused_with=other(c.confused_with, n))
        for n, c in carried(card.checks).items()
    }
    extra_logits = card.architecture.extra_logits + len(card.classes) - len(classes)
    head_classes = card.architecture.head_classes or card.trained_classes
    return replace(
        card,
        classes=classes,
        counts={new: sum(card.counts[old] for old in names if names[old] == new) for new in classes},
        thresholds={name: thresholds[name] for name in classes},
        added=renamed(card.added),
        nearest={name: other(nearest, name) for name, nearest in carried(card.nearest).items()},
        trained_classes=len(renamed(card.classes[: card.trained_classes])),
        checks=checks,
        untiled=[n for n in renamed(card.untiled) if all(old in card.untiled for old in names if names[old] == n)],
        architecture=msgspec.structs.replace(card.architecture, extra_logits=extra_logits, head_classes=head_classes),
    )


def _edited_exemplar(exemplar: Exemplar, index: Tensor, classes: int) -> Exemplar:
    labels, rejected = index[exemplar.labels], index[exemplar.rejected_labels]
    marking = F.pad(exemplar.marking, (0, len(index) - 1 - len(exemplar.marking)))
    least = marking.new_full((classes + 1,), COMPLETE).scatter_reduce(0, index[:-1] % (classes + 1), marking, "amin")
    return exemplar._replace(
        marking=least[:-1],
        boxes=exemplar.boxes[labels != REMOVED],
        labels=labels[labels != REMOVED],
        ignored=torch.cat([exemplar.ignored, exemplar.boxes[labels == REMOVED]]),
        rejected=exemplar.rejected[rejected != REMOVED],
        rejected_labels=rejected[rejected != REMOVED],
    )


def _edited_replay(replay: ReplayBuffer, index: Tensor, classes: int) -> ReplayBuffer:
    """`index` is (C + 1,): each class's new index or REMOVED, and then -1, which keeps the labels of background."""
    # "Not this class" may be false of the class into which it is merged. A removed class's objects become background.
    is_merged = (index[:, None] == index).sum(dim=1) > 1
    rejected_index, rois, labels = index.masked_fill(is_merged, REMOVED), replay.rois, replay.labels
    rois = rois[(rois.rejected < 0) | (rois.labels >= 0) | (rejected_index[rois.rejected] != REMOVED)]
    rois = replace(rois, labels=index[rois.labels], rejected=rejected_index[rois.rejected])
    labels = labels._replace(labels=torch.where(labels.kind == 0, index[labels.labels], rejected_index[labels.labels]))
    exemplars = [_edited_exemplar(exemplar, index, classes) for exemplar in replay.exemplars]
    return ReplayBuffer(rois, labels.select(labels.labels != REMOVED), exemplars)


def _edit_detector(detector: Detector, before: ModelCard, card: ModelCard, index: Tensor, replay: ReplayBuffer) -> None:
    columns = (index[:-1, None] == torch.arange(len(card.classes))).float()
    trained = columns[: before.trained_classes, : card.trained_classes]
    detector.class_map = trained if detector.class_map is None else detector.class_map @ trained
    if detector.refiner:  # a merged class takes the weights of its commonest member
        sizes = torch.tensor([before.counts[name] + 1 for name in before.classes])
        detector.refiner.select_classes((columns * sizes[:, None]).argmax(dim=0).tolist())
    if (head := detector.incremental_head) is not None:
        head.columns = head.columns @ columns
        head.reset_vetoes(card.trained_classes)
        fit_vetoes(head, replay.rois)
        if not card.added:
            detector.proposer.reset_novel_proposer(False)


@default_torch_state()
def edit_model(model: Path, names: Mapping[str, str], out: Path, fingerprint: Mapping[str, Any]) -> None:
    """Save as `out` the model whose classes have those new names. A class that is not among them is removed."""
    (before, detector), replay = load_detector(model), ReplayBuffer.from_tensors(read_checked(model, "replay"))
    card = replace(_edited_card(before, names), run=dict(fingerprint))
    index = torch.tensor([*(card.classes.index(names[n]) if n in names else REMOVED for n in before.classes), -1])
    replay = _edited_replay(replay, index, len(card.classes))
    _edit_detector(detector, before, card, index, replay)
    with open_run_dir(out, fingerprint):
        if (model / GEOMETRY_FILE).is_file() and len(card.classes) == len(before.classes):
            geometry = read_json(model / GEOMETRY_FILE)
            with atomic_file(out / GEOMETRY_FILE) as draft:
                draft.write_text(json.dumps(geometry | {"names": [names.get(n, n) for n in geometry["names"]]}))
        save_model(out, card, detector, replay.tensors())
