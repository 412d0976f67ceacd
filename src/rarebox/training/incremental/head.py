"""Trains the incremental head on new and replayed RoIs, and fits its vetoes. R: RoIs. T: classes that `train` knew."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from rarebox.config.methods import Stage
from rarebox.config.model_card import ModelCard
from rarebox.config.presets import PRESETS
from rarebox.geometry.statistics import class_means, cosines
from rarebox.model.detector import Detector
from rarebox.model.incremental_head import IncrementalHead
from rarebox.training.augment.views import COMPLETE, PRESUMED, UNLABELLED
from rarebox.training.engine.run import Run
from rarebox.training.roi.completeness import Completeness
from rarebox.training.roi.criterion import ClassCounts, HeadCriterion
from rarebox.training.roi.replay import BACKGROUND, for_replay
from rarebox.training.roi.table import NOT_REJECTED, RoIFeatures, RoITable
from rarebox.training.roi.train_head import SURELY_OBJECT, RoISampler, head_steps, quick_stage_effort, train_head

STAGE = Stage("addition", margins="prior", resample=True)
STUDENT = replace(STAGE, name="addition distillation", margins="learned", distil=True)
FALSE_POSITIVE_SCORE = 0.1  # from which a detection where its class is complete and has no box is corrected
# From either of these, replayed background may be an unmarked object of an added class.
UNMARKED_SIMILARITY, UNMARKED_OBJECTNESS = 0.4, 0.1
HEAD_EFFORT, STUDENT_EFFORT = 0.75, 0.5
MAX_VETO_ROWS, VETO_RIDGE, VETO_GAIN, VETO_CAUTION = 600, 0.3, 8.0, 0.2


@torch.no_grad()
def with_false_positives(rois: RoIFeatures, detector: Detector, card: ModelCard) -> RoITable:
    """Return the reliable RoIs with the replay buffer's labels, and the trained head's false positives as rejected."""
    head, classes, table = detector.head, len(card.classes), rois.reliable().to("cpu")
    is_complete = rois.completeness.marking.cpu()[table.view] == COMPLETE
    suspects = table.far_from_gt & is_complete.any(dim=1)
    logits = head.classifier(head.project(table.features[suspects].to(detector.device).float()))
    scores = detector.class_probabilities(logits).cpu() * is_complete[suspects, : card.trained_classes]
    if PRESETS[card.settings["preset"]].scores_use_objectness:
        scores *= table.objectness[suspects, None]
    rows, wrong = (scores > FALSE_POSITIVE_SCORE).nonzero().T
    # Once replayed, a row no longer knows its view. One that can be no class must not pass for an unmarked object.
    plain = replace(table, far_from_gt=table.far_from_gt & ~is_complete.all(dim=1))
    return for_replay(RoITable.concat([plain, replace(plain[suspects][rows], rejected=wrong)]), classes)


def fit_vetoes(head: IncrementalHead, table: RoITable) -> None:
    """Fit, by class-balanced ridge regression, each trained class's rejected RoIs against its objects."""
    generator = torch.Generator().manual_seed(0)
    for index in table.rejected[(table.rejected != NOT_REJECTED) & (table.rejected < len(head.veto.bias))].unique():
        sides = [table.features[rows == index] for rows in (table.rejected, table.labels)]
        sides = [side[torch.randperm(len(side), generator=generator)[:MAX_VETO_ROWS]] for side in sides]
        inputs = F.pad(head.normalise(torch.cat(sides)), (0, 1), value=1.0)
        sizes = torch.tensor([len(side) for side in sides])
        targets, weights = (values.repeat_interleave(sizes) for values in (torch.tensor([1.0, -1.0]), 0.5 / sizes))
        weighted = inputs.T * weights
        solution = torch.linalg.solve(weighted @ inputs + VETO_RIDGE * torch.eye(len(weighted)), weighted @ targets)
        head.veto.weight[index], head.veto.bias[index] = (
            VETO_GAIN * solution[:-1],
            VETO_GAIN * (solution[-1] - VETO_CAUTION),
        )


def fit_incremental_head(
    head: IncrementalHead,
    card: ModelCard,
    replayed: RoITable,
    fresh: RoITable,
    completeness: Completeness,
    effort: float,
    run: Run,
) -> None:
    """Train a new head. `completeness` is that of the views of the fresh RoIs."""
    classes, added = len(card.classes), [*map(card.classes.index, card.added)]
    table = RoITable.concat([replace(replayed, view=torch.full_like(replayed.view, len(completeness.marking))), fresh])
    head.cpu().centre.copy_(
        table.features[table.labels != BACKGROUND].float().sum(dim=0) / (table.labels != BACKGROUND).sum().clamp(min=1)
    )
    fit_vetoes(head, table)
    if added:
        shows_trained = completeness.marking[:, [n for n in range(classes) if n not in added]] != UNLABELLED
        features, labels = head.normalise(table.features), table.labels % (classes + 1)
        # The trained proposer learned that these classes were background, so its objectness cannot vouch for them.
        means = class_means(features, labels, classes + 1)[added]
        is_similar = (features @ means.T > UNMARKED_SIMILARITY * means.square().sum(dim=1)).any(dim=1)
        is_old_background = table.far_from_gt & (torch.arange(len(table)) < len(replayed))
        promoted = is_old_background & (is_similar | (table.objectness > UNMARKED_OBJECTNESS))
        objectness = torch.where(promoted, table.objectness.clamp(min=SURELY_OBJECT + 0.01), table.objectness)
        table = replace(table, features=features, labels=labels, objectness=objectness)
        # The rest of it may hide such objects too, and views that label the older classes give better negatives.
        is_kept = promoted | ~is_old_background | (table.rejected != NOT_REJECTED)
        table = table[is_kept | ~shows_trained.any()]
        table = table.to(run.device)
        of_replayed = torch.full((1, classes), PRESUMED, dtype=torch.int8).index_fill(
            1, torch.tensor(added), UNLABELLED
        )
        completeness = replace(completeness, marking=torch.cat([completeness.marking, of_replayed]))

        counts = completeness.box_counts
        weights = counts * (counts.square().sum() / counts.sum() / counts.clamp(min=1)).sqrt().clamp(min=1)
        sampler = RoISampler.of(table, weights, completeness, infer=card.settings["infer_unmarked"])
        boxes = torch.cat([counts, counts.sum()[None]])
        for stage, length in ((STAGE, HEAD_EFFORT), (STUDENT, STUDENT_EFFORT)):
            criterion = HeadCriterion(head.to(run.device).head, stage, ClassCounts(boxes, boxes), run.generator)
            train_head(stage.name, criterion, sampler, head_steps(classes, length * quick_stage_effort(effort)), run)
    head.to(run.device)


def nearest_classes(
    head: IncrementalHead, table: RoITable, card: ModelCard, earlier: int, names: set[str]
) -> dict[str, str | None]:
    """Return, for each named class, the one among the first `earlier` whose mean embedding is nearest to its own."""
    objects = table[table.labels != BACKGROUND]
    means: Tensor = class_means(
        head.normalise(objects.features.to(head.centre.device)).cpu(), objects.labels, len(card.classes)
    )
    nearest: dict[str, str | None] = {}
    for name in names:
        similarity = cosines(means[own := card.classes.index(name)], means).tolist()
        others = [
            (similarity[index], card.classes[index]) for index in range(earlier) if index != own and means[index].any()
        ]
        nearest[name] = max(others)[1] if others else None
    return dict(sorted(nearest.items()))
