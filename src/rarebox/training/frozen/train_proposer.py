"""Trains the dense proposer on cached features."""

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
from rarebox.training.engine.loop import Schedule, fit
from rarebox.training.engine.muon import Muon
from rarebox.training.engine.run import Run, seed_of
from rarebox.training.frozen.dense_loss import ProposerCriterion, object_sums
from rarebox.training.frozen.spill_buffer import SpillBuffer
from rarebox.training.frozen.view_dataset import ViewDataset
from rarebox.training.frozen.whitening import fit_lda_probes, fit_token_pca

MAX_VIEWS = 6000  # a process
SAMPLED_PATCHES = 20_000
BATCHES_SORTED_TOGETHER = 8
PROPOSER_WEIGHT_DECAY = 0.1


def _subsample_views(views: ViewDataset) -> list[int]:
    """Return this process's views, or as many as it can keep at hand, with those of rare classes the likeliest."""
    indices = views.shard_indices()
    keys = np.random.default_rng(0).exponential(size=len(indices)) / views.repeats[indices]
    return sorted(indices[place] for place in np.argsort(keys)[:MAX_VIEWS])


def _fit_pca_and_probes(views: ViewDataset, indices: Sequence[int], proposer: DenseProposer) -> dict[str, Tensor]:
    """Return the proposer's PCA, fitted now if it never was, and an LDA probe for each class."""
    backbone, device = views.features.backbone, views.run.device
    patches, sums = [], torch.zeros(len(views.encoder.class_index), backbone.dim + 1, device=device)
    generator, each = (
        torch.Generator().manual_seed(0),
        math.ceil(SAMPLED_PATCHES / distributed.world_size() / len(indices)),
    )
    for index, features in views.iter_features(indices, "Computing features"):
        flat, targets = features.flatten(0, 1), views.encoder(views.views[index]).to(device)
        patches.append(flat[torch.randperm(len(flat), generator=generator)[:each].to(device)])
        sums += object_sums(features[:, :, -1], targets.boxes, targets.labels, len(sums), backbone.patch)
    sampled, sums = distributed.gather(torch.cat(patches)).float(), distributed.gather(sums[None]).sum(dim=0)
    if not proposer.projection.is_fitted:
        fit_token_pca(proposer.projection, sampled.flatten(1))
    probes = fit_lda_probes(sampled[:, -1], sums[:, :-1] / sums[:, -1:].clamp(min=1e-6)) * (sums[:, -1] > 0)
    return {"probes": distributed.broadcast(probes), **proposer.projection.state_dict()}


def optimisers_for(weights: list[nn.Parameter], lr: float) -> list[torch.optim.Optimizer]:
    """Return Muon for the hidden weight matrices, and AdamW for the other parameters."""
    matrices = [weight for weight in weights if weight.dim() > 1 and len(weight) > 8]  # not the output layers
    others = [weight for weight in weights if not any(weight is matrix for matrix in matrices)]
    adam = torch.optim.AdamW(others, betas=(0.9, 0.99), weight_decay=0, fused=True)
    return [adam, Muon(matrices, lr, PROPOSER_WEIGHT_DECAY)] if matrices else [adam]


def aspect_grouped_batches(repeats: np.ndarray, is_wide: list[bool], size: int, seed: int) -> Iterator[list[int]]:
    """Yield batches of indices without end, grouped by aspect ratio so that little of a batch is padding."""
    shuffler = random.Random(seed)
    for pool in batched(endless_indices(repeats, seed), BATCHES_SORTED_TOGETHER * size):
        pool.sort(key=is_wide.__getitem__)
        yield from shuffler.sample(list(batched(pool, size)), BATCHES_SORTED_TOGETHER)


def train_proposer(
    name: str,
    proposer: DenseProposer,
    trainable: nn.Module,
    views: ViewDataset,
    schedule: Schedule,
    batch: int,
    run: Run,
) -> None:
    """Train `trainable`, which is the proposer or a layer of it."""
    indices = _subsample_views(views)
    fitted = run.load_or_compute(f"{name} study", lambda: _fit_pca_and_probes(views, indices, proposer))
    probes = fitted.pop("probes").to(views.run.device)
    proposer.projection.load_state_dict(fitted)
    proposer.requires_grad_(False)
    optimisers = optimisers_for(list(trainable.requires_grad_(True).parameters()), schedule.lr)
    is_wide = [views.views[index].size_wh[0] > views.views[index].size_wh[1] for index in indices]
    size, seed = math.ceil(batch / distributed.world_size()), seed_of(run.seed, name, distributed.rank())

    def batches(first: int) -> Iterator[list[list[dict[str, Tensor]]]]:
        for index, features in views.iter_features(indices, "Assigning targets"):
            targets = views.dense_targets(index, features, probes)
            buffer.append({"tokens": proposer.tokens(features).half(), "targets": targets})
        drawn = islice(aspect_grouped_batches(views.repeats[indices], is_wide, size, seed), first, None)
        return ([[buffer[place] for place in places]] for places in drawn)

    with SpillBuffer(views.run.device) as buffer:
        fit(name, ProposerCriterion(proposer, run.generator), batches, optimisers, schedule, run)
