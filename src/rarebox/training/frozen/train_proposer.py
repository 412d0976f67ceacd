"""Trains the dense proposer on cached features, as positive-unlabelled learning with one round of self-training.

In the first steps, nothing that an LDA probe likens to a class is background. Then the half-trained proposer, a copy
of it that is tuned on the rare classes alone, and two quick heads find the unmarked objects. The other steps train on
those too, and on the hard background that is left.
"""

import copy
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor, nn

from rarebox.model.build import ViTDetector
from rarebox.model.vit.dense_proposer import DenseProposer
from rarebox.training.engine import distributed
from rarebox.training.engine.checkpoints import MemoryStore
from rarebox.training.engine.loop import Schedule, fit
from rarebox.training.engine.muon import Muon
from rarebox.training.engine.run import seed_of
from rarebox.training.frozen.dense_loss import ProposerBatch, ProposerCriterion
from rarebox.training.frozen.proposer_data import ProposerData
from rarebox.training.frozen.pseudo_labels import PseudoLabels, find_pseudo_labels
from rarebox.training.frozen.view_dataset import ViewDataset
from rarebox.training.roi.train_head import quick_stage_effort

PROPOSER_WEIGHT_DECAY = 0.1
FIRST_ROUND = 0.3  # of the steps
# The extra weight of a rare class's small objects in the first round. Without it, the search misses them.
RARE_EMPHASIS = 2
SPECIALIST_STEPS, SPECIALIST_BATCH = 0.15, 2  # the steps as a fraction of the proposer's own


def optimisers_for(network: nn.Module, lr: float) -> list[torch.optim.Optimizer]:
    """Return Muon for the hidden weight matrices that learn, and AdamW for the other parameters that do."""
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    matrices = [weight for weight in weights if weight.dim() > 1 and len(weight) > 8]  # not the output layers
    others = [weight for weight in weights if not any(weight is matrix for matrix in matrices)]
    adam = torch.optim.AdamW(others, betas=(0.9, 0.99), weight_decay=0, fused=True)
    return [adam, Muon(matrices, lr, PROPOSER_WEIGHT_DECAY)] if matrices else [adam]


def _specialists(
    network: DenseProposer, data: ProposerData, rarities: Tensor, schedule: Schedule
) -> list[DenseProposer]:
    """Return a copy of the proposer tuned on the rare classes alone, if there are both rare and common ones.

    Beside a common object, the proposer tends to give that object's box for a rare one. This copy cannot.
    """
    views = data.views
    if not rarities.any() or rarities[views.encoder.box_counts > 0].all():
        return []
    specialist, run = copy.deepcopy(network), replace(views.run, store=MemoryStore())
    repeats = [1e-3 + float(rarities[views.encoder(views.views[n]).labels].sum().clamp(max=1)) for n in data.indices]
    places = data.draw(repeats, SPECIALIST_BATCH, seed_of(run.seed, distributed.rank()))
    steps = max(1, round(SPECIALIST_STEPS * schedule.steps))
    short = replace(schedule, steps=steps, lr=min(schedule.lr, 2e-3), warmup_steps=min(5, steps // 4))
    batches = data.batches(places, views.completeness.before_search(), rarities)
    criterion = ProposerCriterion(specialist, run.generator)
    fit("rare classes", criterion, lambda _: batches, optimisers_for(specialist, short.lr), short, run)
    return [specialist]


def train_proposer(
    name: str,
    detector: ViTDetector,
    network: DenseProposer,
    views: ViewDataset,
    schedule: Schedule,
    batch_size: int,
    effort: float | None,
) -> ViewDataset:
    """Train those parameters of `network` that require gradients. It is the detector's proposer or its novel one.

    Return the views with the evidence of their completeness. `effort` is that of the schedule, or None for no
    self-training.
    """
    run, key, rarities = views.run, f"{name} pseudo-labels", torch.tensor([*views.encoder.rarity.values()])
    evidence = run.store.load(key) or {}

    def batches(first: int) -> Iterator[list[ProposerBatch]]:
        with ProposerData.open(views, detector.proposer) as data:
            places = data.draw(views.repeats[data.indices], batch_size, seed_of(run.seed, name, distributed.rank()))
            places, completeness, pseudo = islice(places, first, None), views.completeness, None
            if effort:
                first_round = islice(places, max(0, round(FIRST_ROUND * schedule.steps) - first))
                yield from data.batches(first_round, completeness.before_search(), 1 + RARE_EMPHASIS * rarities)
                if not evidence:
                    quick = quick_stage_effort(effort)
                    unshortened = replace(schedule, steps=round(schedule.steps * quick / effort))
                    networks = [network, *_specialists(network, data, rarities, unshortened)]
                    found = find_pseudo_labels(detector, networks, views, data.indices, data.tokens, min(1.0, quick))
                    evidence.update(found._asdict())
                    run.store.save(key, evidence)
                completeness, pseudo = (
                    replace(completeness, found_ratio=evidence["found_ratio"]),
                    PseudoLabels(**evidence),
                )
            yield from data.batches(places, completeness, 1 + rarities, pseudo)

    fit(name, ProposerCriterion(network, run.generator), batches, optimisers_for(network, schedule.lr), schedule, run)
    found_ratio = evidence.get("found_ratio", views.completeness.found_ratio)
    return replace(views, completeness=replace(views.completeness, found_ratio=found_ratio))
