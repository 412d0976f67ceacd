"""Estimates how well each class generalises without a test set, by two-fold cross-validation of a quick RoI head.

The proposer is not cross-validated, since that would double the training, and each head has only half of the
boxes. So an estimate may err either way.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rarebox.training.engine.run import Run
from rarebox.training.roi.completeness import Completeness
from rarebox.training.roi.cross_fit import quick_head, split_by_image
from rarebox.training.roi.table import RoITable

CONFUSED_FROM = 0.1  # the fraction of a class's held-out objects that another class must win


class Estimate(NamedTuple):
    """What cross-validation says of one class."""

    ap50: float  # in percent
    held_out_ratio: float  # its objects' median probability with the head that has not seen them, over the other's
    confused_with: int | None


def _average_precision(scores: Tensor, is_true: Tensor, weights: Tensor, objects: int) -> float:
    order = scores.argsort(descending=True)
    hits, seen = (is_true * weights)[order], weights[order].cumsum(0)
    return float((hits.cumsum(0) / seen.clamp(min=1e-6) * hits).sum() / max(1, objects))


def _best_on_each_object(table: RoITable, index: int) -> tuple[Tensor, int]:
    """Return flags of the class's proposals that are no duplicates, and its number of objects.

    A row does not say which object it is on, so in each view as many of the best count as there are objects.
    """
    own = table.labels == index
    objects = torch.bincount(
        table.view[own & (table.objectness < 0) & (table.gt_iou > 0.999)], minlength=int(table.view.max()) + 1
    )
    rows = (own & (table.objectness >= 0)).nonzero()[:, 0]
    rows = rows[(table.view[rows] - table.objectness[rows].double() / 2).argsort()]
    place = torch.arange(len(rows)) - torch.searchsorted(table.view[rows], table.view[rows])
    return torch.zeros_like(own).index_fill(0, rows[place < objects[table.view[rows]]], True), int(objects.sum())


def cross_validate(table: RoITable, completeness: Completeness, effort: float, run: Run) -> dict[int, Estimate]:
    """Return an estimate for each class that has boxes in both halves of the images. Background is labelled C."""
    table = table.to("cpu")
    halves, estimates = split_by_image(table, completeness.box_counts), {}
    if len(halves) < 2:
        return {}
    heads = [quick_head(table[half].to(run.device), completeness, effort, run) for half in halves]
    held_out, seen = torch.zeros(2, len(table), len(completeness.box_counts), dtype=torch.half)
    with torch.no_grad():
        for rows in torch.arange(len(table)).split(8192):
            inputs, in_first = table.features[rows].to(run.device).float(), halves[0][rows, None]
            first, second = (head.probabilities(head(inputs).logits).half().cpu() for head in heads)
            held_out[rows], seen[rows] = torch.where(in_first, second, first), torch.where(in_first, first, second)
    views, place = table.view.unique(return_inverse=True)
    is_proposal, doubts = table.objectness >= 0, completeness.doubt(views)
    for index in range(len(completeness.box_counts)):
        is_true, objects = _best_on_each_object(table, index)
        if all((is_true & half).any() for half in halves):
            # Where the class may be unmarked, a detection far from every box says nothing either way.
            weights = (is_proposal & (is_true | (table.labels != index))) * (
                1 - doubts[place, index] * table.far_from_gt
            )
            precision = _average_precision(held_out[:, index] * table.objectness, is_true, weights, objects)
            ratio = held_out[is_true, index].float().median() / seen[is_true, index].float().median().clamp(min=1e-3)
            # The margins favour rare classes, which would seem to be every common class's rival.
            tempered = held_out[is_true] * completeness.box_counts**0.5
            winners = torch.bincount(tempered.argmax(dim=1), minlength=index + 1) / is_true.sum()
            share, rival = winners.index_fill(0, torch.tensor(index), 0).max(dim=0)
            confused_with = int(rival) if share >= CONFUSED_FROM else None
            estimates[index] = Estimate(round(100 * precision, 1), min(1.0, float(ratio)), confused_with)
    return estimates
