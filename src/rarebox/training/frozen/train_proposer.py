"""Training the dense proposer on cached features."""

import math
import random
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn

from rarebox.data.sampling import endless_indices
from rarebox.model.vit.dense_proposer import DenseProposer
from rarebox.prefetch import batched
from rarebox.training.engine import distributed
from rarebox.training.engine.loop import Schedule, fit, seed_of
from rarebox.training.engine.muon import Muon
from rarebox.training.engine.run_dir import RunDir
from rarebox.training.frozen.dense_loss import ProposerCriterion, object_sums
from rarebox.training.frozen.spill_buffer import SpillBuffer
from rarebox.training.frozen.view_dataset import ViewDataset
from rarebox.training.frozen.whitening import fit_lda_probes, fit_tokens

MOST_VIEWS = 6000  # a process
SAMPLED_PATCHES = 20_000
BATCHES_SORTED_TOGETHER = 8
DECAY = 0.1


def _chosen(course: ViewDataset) -> list[int]:
    """Return this process's views, or as many as it can keep at hand, with those of rare classes the likeliest."""
    numbers = course.share()
    keys = np.random.default_rng(0).exponential(size=len(numbers)) / course.repeats[numbers]
    return sorted(numbers[index] for index in np.argsort(keys)[:MOST_VIEWS])


def _study(course: ViewDataset, numbers: Sequence[int], proposer: DenseProposer) -> dict[str, Tensor]:
    """Return the proposer's `reduction`, fitted now if it never was, and each class's `fit_lda_probes`."""
    backbone, device = course.cache.backbone, course.cache.device
    patches, sums = [], torch.zeros(len(course.labeller.numbers), backbone.width + 1, device=device)
    generator, each = (
        torch.Generator().manual_seed(0),
        math.ceil(SAMPLED_PATCHES / distributed.world_size() / len(numbers)),
    )
    for number, features in course.read(numbers, "Computing features"):
        flat, marks = features.flatten(0, 1), course.labeller(course.views[number]).to(device)
        patches.append(flat[torch.randperm(len(flat), generator=generator)[:each].to(device)])
        sums += object_sums(features[:, :, -1], marks.boxes, marks.labels, len(sums), backbone.patch)
    sampled, sums = distributed.gather(torch.cat(patches)).float(), distributed.gather(sums[None]).sum(dim=0)
    if not proposer.reduction.is_fitted:
        fit_tokens(proposer.reduction, sampled.flatten(1))
    probes = fit_lda_probes(sampled[:, -1], sums[:, :-1] / sums[:, -1:].clamp(min=1e-6)) * (sums[:, -1] > 0)
    return {"probes": distributed.broadcast(probes), **proposer.reduction.state_dict()}


def optimisers_for(weights: list[nn.Parameter], rate: float) -> list[torch.optim.Optimizer]:
    matrices = [weight for weight in weights if weight.dim() > 1 and len(weight) > 8]  # not the output layers
    others = [weight for weight in weights if not any(weight is matrix for matrix in matrices)]
    adam = torch.optim.AdamW(others, betas=(0.9, 0.99), weight_decay=0, fused=True)
    return [adam, Muon(matrices, rate, DECAY)] if matrices else [adam]


def aspect_grouped_batches(repeats: np.ndarray, is_wide: list[bool], size: int, seed: int) -> Iterator[list[int]]:
    """Yield batches without end. Upright and wide views go apart, since padding one to the other wastes a third."""
    shuffler = random.Random(seed)
    for pool in batched(endless_indices(repeats, seed), BATCHES_SORTED_TOGETHER * size):
        pool.sort(key=is_wide.__getitem__)
        yield from shuffler.sample(list(batched(pool, size)), BATCHES_SORTED_TOGETHER)


def train_proposer(
    name: str,
    proposer: DenseProposer,
    learner: nn.Module,
    course: ViewDataset,
    schedule: Schedule,
    batch: int,
    run: RunDir,
) -> None:
    """Train `learner`, which is the proposer or a layer of it."""
    numbers = _chosen(course)
    studied = run.load_or_compute(f"{name} study", lambda: _study(course, numbers, proposer))
    probes = studied.pop("probes").to(course.cache.device)
    proposer.reduction.load_state_dict(studied)
    proposer.requires_grad_(False)
    optimisers = optimisers_for(list(learner.requires_grad_(True).parameters()), schedule.rate)
    is_wide = [course.views[number].size_wh[0] > course.views[number].size_wh[1] for number in numbers]
    size, seed = math.ceil(batch / distributed.world_size()), seed_of(run.seed, name, distributed.rank())

    def batches(first: int) -> Iterator[list[list[dict[str, Tensor]]]]:
        for number, features in course.read(numbers, "Preparing the proposer's lessons"):
            targets = course.targets(number, features, probes)
            shelf.append({"tokens": proposer.tokens(features).half(), "targets": targets})
        drawn = islice(aspect_grouped_batches(course.repeats[numbers], is_wide, size, seed), first, None)
        return ([[shelf[index] for index in indices]] for indices in drawn)

    with SpillBuffer(course.cache.device) as shelf:
        fit(name, ProposerCriterion(proposer), batches, optimisers, schedule, run)
