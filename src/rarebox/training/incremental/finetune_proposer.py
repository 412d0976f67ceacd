"""Fine-tunes a copy of the dense proposer on the exemplars of the added classes."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from rarebox.model.vit.dense_proposer import DenseProposer
from rarebox.training.augment.views import Targets
from rarebox.training.engine.loop import Schedule, fit
from rarebox.training.engine.run import Run, seed_of
from rarebox.training.frozen.dense_loss import ProposerCriterion, cell_targets, object_sums
from rarebox.training.frozen.train_proposer import aspect_grouped_batches, optimisers_for
from rarebox.training.frozen.whitening import fit_lda_probes
from rarebox.training.roi.replay import Exemplar, main_classes

STEPS, BATCH, RATE = 100, 2, 2e-3  # for two classes, and in step with the square root of their number
SAMPLED_PATCHES = 20_000


def _dense_targets(exemplars: Sequence[Exemplar], patch: int) -> list[dict[str, Tensor]]:
    """Return tokens and targets. Any added class may be unmarked in an exemplar with boxes, whenever it came."""
    count = 1 + int(torch.cat([exemplar.labels for exemplar in exemplars]).max())
    sums = torch.stack([object_sums(e.tokens, e.boxes, e.labels, count, patch) for e in exemplars]).sum(dim=0)
    stride = math.ceil(sum(exemplar.tokens.shape[:2].numel() for exemplar in exemplars) / SAMPLED_PATCHES)
    sampled = torch.cat([exemplar.tokens.flatten(0, 1)[::stride] for exemplar in exemplars]).float()
    sums = sums[sums[:, -1] > 0]
    probes, views = fit_lda_probes(sampled, sums[:, :-1] / sums[:, -1:]), []
    for tokens, boxes, labels, ignored, _ in exemplars:
        probe_score = (tokens.float() @ probes[:-1] + probes[-1]).amax(dim=-1) * (len(labels) > 0)
        targets = Targets(boxes, labels, ignored, not_exhaustive=torch.ones(count, dtype=torch.bool))
        views.append({"tokens": tokens, "targets": cell_targets(targets, probe_score, False, patch)})
    return views


def finetune_proposer(proposer: DenseProposer, exemplars: Sequence[Exemplar], effort: float, run: Run) -> None:
    """Train on every added class at once. Each class, and the corrections, get the same share of the steps."""
    groups = main_classes(exemplars)
    if (groups < 0).all():
        return
    device = proposer.sides.weight.device
    views = [
        {name: part.to(device) for name, part in view.items()} for view in _dense_targets(exemplars, proposer.patch)
    ]
    _, members, sizes = np.unique(groups.numpy(), return_inverse=True, return_counts=True)
    steps = max(1, round(STEPS * effort * min(4.0, math.sqrt(max(len(sizes), 2) / 2))))
    is_wide = [exemplar.tokens.shape[1] > exemplar.tokens.shape[0] for exemplar in exemplars]

    def batches(first: int) -> Iterator[list[list[dict[str, Tensor]]]]:
        drawn = aspect_grouped_batches(sizes.max() / sizes[members], is_wide, BATCH, seed_of(run.seed, "finder"))
        return ([[views[index] for index in indices]] for indices in islice(drawn, first, None))

    optimisers = optimisers_for(list(proposer.requires_grad_(True).parameters()), RATE)
    fit(
        "finder",
        ProposerCriterion(proposer, run.generator),
        batches,
        optimisers,
        Schedule(steps, RATE, min(5, steps // 4), max_grad_norm=2.0),
        run,
    )
