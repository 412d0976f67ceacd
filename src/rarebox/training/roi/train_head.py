"""Trains an RoI head on features that were pooled once. R: RoIs. C: classes. N: classes plus background."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from rarebox.geometry.statistics import class_means
from rarebox.training.engine import distributed
from rarebox.training.engine.loop import Schedule, fit
from rarebox.training.engine.run import Run, seed_of
from rarebox.training.roi.completeness import Completeness
from rarebox.training.roi.criterion import HeadCriterion, RoIBatch
from rarebox.training.roi.table import NOT_REJECTED, RoITable

ROIS_PER_STEP = 256
HEAD_LR, HEAD_WEIGHT_DECAY = 1.5e-3, 1.0
NOISE = 0.5
VARIANCE_TRANSFER_SCALE = 0.8
# An RoI away from the labels is background up to the first objectness, and surely some object from the second.
OBJECT_LIKE, SURELY_OBJECT = 0.2, 0.5
REJECTED_HARDNESS = 3.0  # a person's correction weighs as much as that many of the hardest background RoIs
# The fraction of the steps before pseudo-labels take part. Any sooner, and a rare class can swallow its look-alike.
LABELS_FIRST = 0.6
FULL_LENGTH_FROM = 0.3  # an effort


def quick_stage_effort(effort: float) -> float:
    """Return the effort for a stage that takes only seconds. Shortening it saves little, and can lose a class."""
    return max(effort, min(1.0, effort / FULL_LENGTH_FROM) ** 2)


def head_steps(classes: int, effort: float) -> int:
    """Return the length of a stage of the head, which grows with the square root of the classes."""
    return max(1, round(400 * effort * math.sqrt(max(1.0, classes / 12))))


@dataclass(frozen=True)
class RoISampler:
    """An RoI table with each row's sampling weight, and the unmarked rows that may get a pseudo-label."""

    table: RoITable
    weights: Tensor  # (R,)
    pseudo_candidates: Tensor  # (R,)
    completeness: Completeness

    @classmethod
    def of(cls, table: RoITable, class_weights: Tensor, completeness: Completeness, *, infer: bool) -> "RoISampler":
        """Share the draws equally between background and objects, and among classes by their (C,) weights."""
        device, count = table.labels.device, len(class_weights)
        is_object, rows = table.labels < count, torch.bincount(table.labels, minlength=count + 1)[:count]
        class_weights = class_weights.to(device) * (rows > 0)
        by_class = F.pad(class_weights / class_weights.sum().clamp(min=1e-9) / rows.clamp(min=1), (0, 1))
        chance = torch.rand(len(table), generator=torch.Generator().manual_seed(1))
        in_doubt = (chance < completeness.doubt_by_view[table.view.cpu()]).to(device)
        is_rejected = table.rejected != NOT_REJECTED
        candidates = table.far_from_gt & (table.objectness > OBJECT_LIKE) & in_doubt & ~is_rejected
        pseudo_labelled = candidates & (table.objectness > SURELY_OBJECT) & infer
        hardness = table.objectness.clamp(min=0.02).sqrt() * (pseudo_labelled | ~candidates)
        hardness = torch.where(is_rejected, REJECTED_HARDNESS, hardness) * ~is_object
        weights = by_class[table.labels] + hardness / hardness.sum().clamp(min=1e-9)
        return cls(table, weights, candidates, completeness.to(device))

    def label_log_prior(self, rows: Tensor) -> Tensor:
        """Return (R, N) log-weights of what each of those rows may be. A rejected one may be all but one class."""
        labels, rejected = self.table.labels[rows, None], self.table.rejected[rows, None]
        odds, classes = (
            F.pad(self.completeness.log_odds(self.table.view[rows]), (0, 1)),
            self.completeness.marking.shape[1],
        )
        is_rejected = (rejected != NOT_REJECTED) & (labels == classes)
        prior = torch.where(is_rejected, odds.clamp(max=0), odds.where(self.pseudo_candidates[rows, None], -math.inf))
        return prior.masked_fill(torch.arange(classes + 1, device=rows.device) == rejected, -math.inf).scatter(
            1, labels, 0.0
        )


def _draws(weights: Tensor, steps: int, generator: torch.Generator) -> Tensor:
    if not steps:
        return torch.zeros(0, ROIS_PER_STEP, dtype=torch.long)
    return torch.multinomial(weights.cpu().double() + 1e-30, steps * ROIS_PER_STEP, True, generator=generator).view(
        -1, ROIS_PER_STEP
    )


def train_head(name: str, criterion: HeadCriterion, sampler: RoISampler, steps: int, run: Run) -> None:
    """Run one stage of a head's training, with Gaussian noise and intra-class variance transfer as augmentation."""
    table, classes = sampler.table, sampler.completeness.marking.shape[1]
    generator, device = torch.Generator().manual_seed(seed_of(run.seed, name)), table.labels.device
    early = 0 if criterion.teacher else round(LABELS_FIRST * steps)
    draws = [
        _draws(sampler.weights.cpu() * ~sampler.pseudo_candidates.cpu(), early, generator),
        _draws(sampler.weights, steps - early, generator),
    ]
    rows_by_step = torch.cat(draws).to(device)

    # Each object also takes on the way in which some other object differs from its class's mean.
    is_object, features = table.labels < classes, table.features.float()
    means = class_means(features.cpu(), table.labels.cpu(), classes + 1).to(device)
    donors_by_step = _draws((table.gt_iou > 0.6).float(), steps, generator).to(device)
    regress = (is_object & (table.objectness >= 0)).float()

    def batches(first: int) -> Iterator[list[RoIBatch]]:
        for step in range(first, steps):
            rows, donors = (
                drawn[step, distributed.rank() :: distributed.world_size()] for drawn in (rows_by_step, donors_by_step)
            )
            clean = features[rows]
            residuals = (features[donors] - means[table.labels[donors]]) * is_object[rows, None]
            augmented = (
                clean
                + VARIANCE_TRANSFER_SCALE * residuals
                + NOISE * torch.randn(clean.shape, device=device, generator=run.generator)
            )
            yield [
                RoIBatch(
                    augmented,
                    table.labels[rows],
                    table.deltas[rows],
                    regress[rows],
                    sampler.label_log_prior(rows),
                    clean,
                )
            ]

    learning = [p for p in criterion.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in learning if p.dim() > 1], "weight_decay": HEAD_WEIGHT_DECAY},
        {"params": [p for p in learning if p.dim() <= 1], "weight_decay": 0.0},
    ]
    fit(
        name,
        criterion,
        batches,
        [torch.optim.AdamW(groups, fused=True)],
        Schedule(steps, HEAD_LR, min(20, steps // 4)),
        run,
    )
