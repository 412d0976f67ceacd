"""The labels and sampling weights of the incremental head. model/incremental_head.py gives its logit layout."""

from dataclasses import replace

import torch
from torch import Tensor

from rarebox.config.model_card import ModelCard
from rarebox.config.presets import PRESETS
from rarebox.geometry.statistics import class_means, cosines
from rarebox.model.detector import Detector
from rarebox.model.incremental_head import EXTRA_LOGITS, HARD_NEGATIVE, NOT_ADDED_CLASS, IncrementalHead
from rarebox.training.roi.criterion import ClassCounts
from rarebox.training.roi.replay import relabelled
from rarebox.training.roi.table import RoIFeatures, RoITable
from rarebox.training.roi.train_head import SURELY_OBJECT, RoISampler

HARD_NEGATIVE_SCORE = 0.05  # from which a region of an image without boxes is corrected
UNMARKED_SIMILARITY = 0.4  # from which remembered background may be an added class, unmarked
CORRECTION_SHARE, CORRECTION_CAUTION = 0.1, 4.0


@torch.no_grad()
def to_incremental_labels(rois: RoIFeatures, detector: Detector, label_map: Tensor, card: ModelCard) -> RoITable:
    """Return new RoIs under the head's labels. In a view without boxes, detections are hard negatives."""
    head, table, not_exhaustive = detector.head, rois.table.to("cpu"), rois.not_exhaustive.cpu()
    is_novel = torch.tensor([name in card.novel for name in card.classes])
    with_boxes = torch.zeros(len(not_exhaustive), dtype=torch.bool)
    with_boxes[table.view[table.labels < len(is_novel)]] = True
    said_empty = ~with_boxes & ~not_exhaustive.all(dim=1)
    factors = table.objectness if PRESETS[card.settings["preset"]].scores_use_objectness else torch.ones(len(table))
    rows = said_empty[table.view] & (factors > HARD_NEGATIVE_SCORE)
    empty = table[rows]
    logits = head.classifier(head.project(empty.features.to(head.box.weight.device).float()))
    probability, guess = head.probabilities(logits).cpu().max(dim=1)
    wrong = (probability * factors[rows] > HARD_NEGATIVE_SCORE) & ~not_exhaustive[empty.view, guess]
    corrections = replace(
        empty, labels=torch.where(wrong, HARD_NEGATIVE, NOT_ADDED_CLASS), far_from_gt=torch.zeros_like(wrong)
    )
    known = rois.reliable(is_novel, other_background=True).to("cpu")
    return RoITable.concat([relabelled(known[~said_empty[known.view]], label_map), corrections])


def build_roi_sampler(
    card: ModelCard, head: IncrementalHead, table: RoITable, infer: bool
) -> tuple[RoISampler, ClassCounts]:
    """Return the head's sampler and class counts, with classes weighted as `train` weights them."""
    trained, names = card.trained_classes, [*card.classes[: card.trained_classes], *card.added]
    features, total = head.normalise(table.features), len(names) + EXTRA_LOGITS
    labels = table.labels % total
    counts = torch.tensor([card.counts[name] for name in names], dtype=torch.float)
    is_rare = torch.tensor([name in card.novel for name in names])
    weights = counts * (counts.square().sum() / counts.sum() / counts).sqrt().clamp(min=1)
    rows = torch.bincount(labels, minlength=total)
    # A correction's count is overstated, so that its margin makes it doubt only what is very like it.
    corrections = (rows[[HARD_NEGATIVE, NOT_ADDED_CLASS]] / 4).clamp(max=CORRECTION_SHARE * float(weights.sum()))
    boxes = torch.cat([counts, CORRECTION_CAUTION * corrections + 1, counts.sum()[None]])

    # The proposer was taught that these classes were background, so its objectness cannot vouch for them.
    means = class_means(features, labels, total)[trained : len(names)]
    similarity = features @ means.T / (means.square().sum(dim=1) + 1e-6)
    alike = table.far_from_gt & (similarity > UNMARKED_SIMILARITY).any(dim=1)
    objectness = torch.where(alike, table.objectness.clamp(min=SURELY_OBJECT + 0.01), table.objectness)
    may_be_unmarked = torch.cat([is_rare[:trained], torch.ones(len(card.added), dtype=torch.bool), torch.zeros(2) > 0])
    table = replace(table, features=features, labels=labels, objectness=objectness, view=torch.zeros_like(labels))
    sampler = RoISampler.of(
        table, torch.cat([weights, corrections]), (may_be_unmarked & (rows[:-1] > 0))[None], infer=infer
    )
    return sampler, ClassCounts(boxes, boxes)


def nearest_classes(
    card: ModelCard, earlier: list[str], sampler: RoISampler, classes: set[str]
) -> dict[str, str | None]:
    """Return, for each of those classes, the earlier class whose mean feature lies nearest to its own."""
    names, table = [*card.classes[: card.trained_classes], *card.added], sampler.table
    means = class_means(table.features, table.labels, len(names) + EXTRA_LOGITS)
    rows = torch.bincount(table.labels, minlength=len(names))
    nearest: dict[str, str | None] = {}
    for name in classes:
        closeness = cosines(means[card.trained_classes + card.added.index(name)], means).tolist()
        others = [
            (closeness[n], other) for n, other in enumerate(names) if other != name and other in earlier and rows[n]
        ]
        nearest[name] = max(others)[1] if others else None
    return nearest
