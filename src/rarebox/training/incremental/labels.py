"""What the head of an `IncrementalHead` is taught: regions under its outcomes, and how much each outcome weighs."""

from dataclasses import replace

import torch
from torch import Tensor

from rarebox.config.model_card import ModelCard
from rarebox.geometry.statistics import class_means, cosines
from rarebox.model.detector import Detector
from rarebox.model.incremental_head import IncrementalHead
from rarebox.model.vit.dense_proposer import DenseProposer
from rarebox.training.roi.criterion import ClassCounts
from rarebox.training.roi.replay import HARD_NEGATIVE, NOT_ADDED_CLASS, relabelled
from rarebox.training.roi.table import RoIFeatures, RoITable
from rarebox.training.roi.train_head import SURELY_OBJECT, RoISampler

ALARM_SCORE = 0.05  # from which a region of an image without boxes is corrected
LIKENESS = 0.4  # from which remembered background may be an added class, unmarked
CORRECTION_SHARE, CORRECTION_CAUTION = 0.1, 4.0


@torch.no_grad()
def as_outcomes(survey: RoIFeatures, detector: Detector, outcomes: Tensor, is_novel: Tensor) -> RoITable:
    """Return the new regions under the addition's labels. In a view without boxes, what fires is a correction."""
    head, table, not_exhaustive = detector.head, survey.table.to("cpu"), survey.not_exhaustive.cpu()
    with_boxes = torch.zeros(len(not_exhaustive), dtype=torch.bool)
    with_boxes[table.view[table.labels < len(is_novel)]] = True
    said_empty = ~with_boxes & ~not_exhaustive.all(dim=1)
    # The paper's detector does not multiply its scores by the objectness.
    factors = table.objectness if isinstance(detector.proposer, DenseProposer) else torch.ones(len(table))
    rows = said_empty[table.view] & (factors > ALARM_SCORE)
    empty = table[rows]
    logits = head.classifier(head.project(empty.features.to(head.box.weight.device).float()))
    belief, guess = head.probabilities(logits).cpu().max(dim=1)
    wrong = (belief * factors[rows] > ALARM_SCORE) & ~not_exhaustive[empty.view, guess]
    corrections = replace(
        empty, labels=torch.where(wrong, HARD_NEGATIVE, NOT_ADDED_CLASS), apart=torch.zeros_like(wrong)
    )
    known = survey.known(is_novel, other_background=True).to("cpu")
    return RoITable.joined([relabelled(known[~said_empty[known.view]], outcomes), corrections])


def lessons_of(
    card: ModelCard, addition: IncrementalHead, table: RoITable, infer: bool
) -> tuple[RoISampler, ClassCounts]:
    """Weigh the outcomes as `train` weighs classes, with the counts that the card records."""
    trained, names = card.trained_classes, [*card.classes[: card.trained_classes], *card.added]
    features, total = addition.inputs(table.features), len(names) + 3
    labels = table.labels % total
    counts = torch.tensor([card.counts[name] for name in names], dtype=torch.float)
    is_rare = torch.tensor([name in card.novel for name in names])
    weights = counts * (counts.square().sum() / counts.sum() / counts).sqrt().clamp(min=1)
    rows = torch.bincount(labels, minlength=total)
    # A correction's count is overstated, so that its margin makes it doubt only what is very like it.
    corrections = (rows[-3:-1] / 4).clamp(max=CORRECTION_SHARE * float(weights.sum()))
    boxes = torch.cat([counts, CORRECTION_CAUTION * corrections + 1, counts.sum()[None]])

    # The proposer was taught that these classes were background, so its objectness cannot vouch for them.
    means = class_means(features, labels, total)[trained : len(names)]
    likeness = features @ means.T / (means.square().sum(dim=1) + 1e-6)
    alike = table.apart & (likeness > LIKENESS).any(dim=1)
    objectness = torch.where(alike, table.objectness.clamp(min=SURELY_OBJECT + 0.01), table.objectness)
    may_be_unmarked = torch.cat([is_rare[:trained], torch.ones(len(card.added), dtype=torch.bool), torch.zeros(2) > 0])
    table = replace(table, features=features, labels=labels, objectness=objectness, view=torch.zeros_like(labels))
    lessons = RoISampler.of(
        table, torch.cat([weights, corrections]), (may_be_unmarked & (rows[:-1] > 0))[None], infer=infer
    )
    return lessons, ClassCounts(boxes, boxes)


def nearest_classes(
    card: ModelCard, before: ModelCard, lessons: RoISampler, classes: tuple[str, ...]
) -> dict[str, str | None]:
    """Return, for each of those classes, the earlier class whose mean feature lies nearest to its own."""
    names, table = [*card.classes[: card.trained_classes], *card.added], lessons.table
    means = class_means(table.features, table.labels, len(names) + 3)
    rows = torch.bincount(table.labels, minlength=len(names))
    nearest: dict[str, str | None] = {}
    for name in classes:
        closeness = cosines(means[card.trained_classes + card.added.index(name)], means).tolist()
        others = [
            (closeness[n], other)
            for n, other in enumerate(names)
            if other != name and other in before.classes and rows[n]
        ]
        nearest[name] = max(others)[1] if others else None
    return nearest
