"""Training a head on regions that were pooled once. R: regions. C: classes. N: classes plus background."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from rarebox.geometry.statistics import class_means
from rarebox.training.engine import distributed
from rarebox.training.engine.loop import Schedule, fit, seed_of
from rarebox.training.engine.run_dir import RunDir
from rarebox.training.roi.criterion import HeadCriterion, RoIBatch
from rarebox.training.roi.table import RoITable

BATCH = 256
RATE, DECAY = 1.5e-3, 1.0
NOISE = 0.5
BORROWED_SPREAD = 0.8
# A region away from the labels is background up to the first objectness, and surely some object from the second.
OBJECT_LIKE, SURELY_OBJECT = 0.2, 0.5
UNMARKED_ODDS = 3.0  # log: a class is far commoner than its few marked examples say
MISSED_ODDS = -1.0  # log: an object of a labelled class may have been overlooked
# The share of the steps before undecided regions take part. Any sooner, and a rare class can swallow its look-alike.
LABELS_FIRST = 0.6


def head_steps(classes: int, effort: float) -> int:
    return max(1, round(400 * effort * math.sqrt(max(1.0, classes / 12))))


@dataclass(frozen=True)
class RoISampler:
    """A table, with how often each row is drawn and what its undecided rows may be."""

    table: RoITable
    weights: Tensor  # (R,)
    undecided: Tensor  # (R,)
    not_exhaustive: Tensor  # (V, C)

    @classmethod
    def of(cls, table: RoITable, class_weights: Tensor, not_exhaustive: Tensor, *, infer: bool) -> "RoISampler":
        """Share the draws equally between background and objects, and among classes by their (C,) weights."""
        class_weights, not_exhaustive = class_weights.to(table.labels.device), not_exhaustive.to(table.labels.device)
        count = len(class_weights)
        is_object, rows = table.labels < count, torch.bincount(table.labels, minlength=count + 1)[:count]
        class_weights = class_weights * (rows > 0)
        by_class = F.pad(class_weights / class_weights.sum().clamp(min=1e-9) / rows.clamp(min=1), (0, 1))
        undecided = table.apart & (table.objectness > OBJECT_LIKE) & not_exhaustive.any(dim=1)[table.view]
        inferred = undecided & (table.objectness > SURELY_OBJECT) & infer
        hardness = table.objectness.clamp(min=0.02).sqrt() * ~is_object * (inferred | ~undecided)
        weights = by_class[table.labels] + hardness / hardness.sum().clamp(min=1e-9)
        return cls(table, weights, undecided, not_exhaustive)

    def to(self, device: torch.device) -> "RoISampler":
        return RoISampler(
            self.table.to(device), self.weights, self.undecided.to(device), self.not_exhaustive.to(device)
        )

    def possible(self, rows: Tensor) -> Tensor:
        """Return (R, N) log-weights of what each of those rows may be."""
        table = self.table
        odds = F.pad(torch.where(self.not_exhaustive[table.view[rows]], UNMARKED_ODDS, MISSED_ODDS), (0, 1))
        return torch.where(self.undecided[rows, None], odds, -math.inf).scatter(1, table.labels[rows, None], 0.0)


def _draws(weights: Tensor, steps: int, generator: torch.Generator) -> Tensor:
    if not steps:
        return torch.zeros(0, BATCH, dtype=torch.long)
    return torch.multinomial(weights.cpu().double() + 1e-30, steps * BATCH, True, generator=generator).view(-1, BATCH)


def teach(name: str, objective: HeadCriterion, lessons: RoISampler, steps: int, run: RunDir) -> None:
    """Run one stage of the head."""
    table, classes = lessons.table, lessons.not_exhaustive.shape[1]
    generator, device = torch.Generator().manual_seed(seed_of(run.seed, name)), table.labels.device
    early = 0 if objective.teacher else round(LABELS_FIRST * steps)
    draws = [
        _draws(lessons.weights.cpu() * ~lessons.undecided.cpu(), early, generator),
        _draws(lessons.weights, steps - early, generator),
    ]
    rows_by_step = torch.cat(draws).to(device)

    # Each object also takes on the way in which some other object differs from its class's mean.
    is_object, features = table.labels < classes, table.features.float()
    means = class_means(features.cpu(), table.labels.cpu(), classes + 1).to(device)
    lenders_by_step = _draws((table.overlap > 0.6).float(), steps, generator).to(device)
    regress = (is_object & (table.objectness >= 0)).float()

    def batches(first: int) -> Iterator[list[RoIBatch]]:
        for step in range(first, steps):
            rows, lenders = (
                drawn[step, distributed.rank() :: distributed.world_size()] for drawn in (rows_by_step, lenders_by_step)
            )
            own = features[rows]
            borrowed = (features[lenders] - means[table.labels[lenders]]) * is_object[rows, None]
            varied = own + BORROWED_SPREAD * borrowed + NOISE * torch.randn_like(own)
            yield [RoIBatch(varied, table.labels[rows], table.deltas[rows], regress[rows], lessons.possible(rows), own)]

    learning = [p for p in objective.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in learning if p.dim() > 1], "weight_decay": DECAY},
        {"params": [p for p in learning if p.dim() <= 1], "weight_decay": 0.0},
    ]
    fit(
        name,
        objective,
        batches,
        [torch.optim.AdamW(groups, fused=True)],
        Schedule(steps, RATE, min(20, steps // 4)),
        run,
    )
