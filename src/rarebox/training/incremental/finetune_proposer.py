"""Where added classes are: a copy of the proposer, tuned on the views of all that was added so far."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from rarebox.model.vit.dense_proposer import DenseProposer
from rarebox.training.augment.views import Targets
from rarebox.training.engine.loop import Schedule, fit, seed_of
from rarebox.training.engine.run_dir import RunDir
from rarebox.training.frozen.dense_loss import ProposerCriterion, cell_targets, object_sums
from rarebox.training.frozen.train_proposer import aspect_grouped_batches, optimisers_for
from rarebox.training.frozen.whitening import fit_lda_probes
from rarebox.training.roi.replay import Exemplar, groups_of

STEPS, BATCH, RATE = 100, 2, 2e-3  # for two classes, and in step with the square root of their number
SAMPLED_PATCHES = 20_000


def _lessons(examples: Sequence[Exemplar], patch: int) -> list[dict[str, Tensor]]:
    """Return tokens and targets. Any added class may be unmarked in an example with boxes, whenever it came."""
    count = 1 + int(torch.cat([example.labels for example in examples]).max())
    sums = torch.stack([object_sums(e.tokens, e.boxes, e.labels, count, patch) for e in examples]).sum(dim=0)
    stride = math.ceil(sum(example.tokens.shape[:2].numel() for example in examples) / SAMPLED_PATCHES)
    sampled = torch.cat([example.tokens.flatten(0, 1)[::stride] for example in examples]).float()
    sums = sums[sums[:, -1] > 0]
    probes, lessons = fit_lda_probes(sampled, sums[:, :-1] / sums[:, -1:]), []
    for tokens, boxes, labels, ignored in examples:
        likeness = (tokens.float() @ probes[:-1] + probes[-1]).amax(dim=-1) * (len(labels) > 0)
        marks = Targets(boxes, labels, ignored, open=torch.ones(count, dtype=torch.bool))
        lessons.append({"tokens": tokens, "targets": cell_targets(marks, likeness, False, patch)})
    return lessons


def finetune_proposer(finder: DenseProposer, examples: Sequence[Exemplar], effort: float, run: RunDir) -> None:
    """Teach the finder every added class at once. Each class, and the corrections, get the same share of the steps."""
    groups = groups_of(examples)
    if (groups < 0).all():
        return
    device = finder.sides.weight.device
    lessons = [{name: part.to(device) for name, part in lesson.items()} for lesson in _lessons(examples, finder.patch)]
    _, members, sizes = np.unique(groups.numpy(), return_inverse=True, return_counts=True)
    steps = max(1, round(STEPS * effort * min(4.0, math.sqrt(max(len(sizes), 2) / 2))))
    is_wide = [example.tokens.shape[1] > example.tokens.shape[0] for example in examples]

    def batches(first: int) -> Iterator[list[list[dict[str, Tensor]]]]:
        drawn = aspect_grouped_batches(sizes.max() / sizes[members], is_wide, BATCH, seed_of(run.seed, "finder"))
        return ([[lessons[index] for index in indices]] for indices in islice(drawn, first, None))

    optimisers = optimisers_for(list(finder.requires_grad_(True).parameters()), RATE)
    fit(
        "finder",
        ProposerCriterion(finder),
        batches,
        optimisers,
        Schedule(steps, RATE, min(5, steps // 4), clip=2.0),
        run,
    )
