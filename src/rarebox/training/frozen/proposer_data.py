"""The proposer's training data: each view's tokens, and dense targets that allow for unmarked objects."""

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rarebox.data.sampling import endless_indices
from rarebox.model.box_ops import area
from rarebox.model.cuda_graphs import uses_graphs
from rarebox.model.vit.dense_proposer import DenseProposer
from rarebox.prefetch import batched
from rarebox.training.engine import distributed
from rarebox.training.frozen.dense_loss import MAX_IGNORED_FRACTION, ProposerBatch, cell_targets, object_sums
from rarebox.training.frozen.pseudo_labels import PseudoLabels
from rarebox.training.frozen.spill_buffer import SpillBuffer
from rarebox.training.frozen.view_dataset import ViewDataset
from rarebox.training.frozen.whitening import fit_lda_probes, fit_token_pca
from rarebox.training.roi.completeness import Completeness

MAX_VIEWS = 6000  # a process
SMALL_SIDE = 2.5  # patches: the extra weight of a larger object falls with its area
MOSTLY_UNMARKED_IGNORED = 0.7  # takes the place of MAX_IGNORED_FRACTION where most of a class is unmarked
SAMPLED_PATCHES = 20_000
BATCHES_SORTED_TOGETHER = 8
PSEUDO_WEIGHTS = (0.6, 1.0, 0.9)  # see `cell_targets`: a pseudo-label's box is rough


def aspect_grouped_batches(repeats: np.ndarray, is_wide: list[bool], size: int, seed: int) -> Iterator[list[int]]:
    """Yield batches of indices without end, grouped by aspect ratio so that little of a batch is padding."""
    shuffler = random.Random(seed)
    for pool in batched(endless_indices(repeats, seed), BATCHES_SORTED_TOGETHER * size):
        pool.sort(key=is_wide.__getitem__)
        yield from shuffler.sample(list(batched(pool, size)), BATCHES_SORTED_TOGETHER)


def _sample_patches(maps: Iterator[Tensor], count: int) -> Tensor:
    """Return random patches of the `count` (h, w, ...) maps of every process."""
    generator, each = torch.Generator().manual_seed(0), math.ceil(SAMPLED_PATCHES / distributed.world_size() / count)
    flat = (one.flatten(0, 1).flatten(1) for one in maps)
    patches = [rows[torch.randperm(len(rows), generator=generator)[:each].to(rows.device)] for rows in flat]
    return distributed.gather(torch.cat(patches)).float()


def local_indices(views: ViewDataset) -> list[int]:
    """Return the indices of the views on which this process trains the proposer."""
    return views.subsample(views.shard_indices(), MAX_VIEWS)


def fit_projection(name: str, proposer: DenseProposer, views: ViewDataset) -> None:
    """Fit the proposer's PCA to the views' features, unless it has one."""

    def fitted() -> dict[str, Tensor]:
        maps = (features for _, features in views.iter_features(local_indices(views), "Computing features"))
        fit_token_pca(proposer.projection, _sample_patches(maps, len(local_indices(views))))
        return proposer.projection.state_dict()

    if not proposer.projection.is_fitted:
        proposer.projection.load_state_dict(views.run.load_or_compute(f"{name} PCA", fitted))


@dataclass(frozen=True)
class ProposerData:
    """The tokens of this process's views, with an LDA probe on them for each class. C: classes."""

    views: ViewDataset
    indices: list[int]
    tokens: SpillBuffer
    probes: Tensor

    @classmethod
    @contextmanager
    def open(cls, views: ViewDataset, proposer: DenseProposer) -> Iterator["ProposerData"]:
        """Project the views' features with the proposer's PCA, and hold the tokens while the block runs."""
        indices, classes, sums = local_indices(views), len(views.encoder.box_counts), torch.zeros(())
        with SpillBuffer(views.run.device) as tokens:
            for index, features in views.iter_features(indices, "Preparing features"):
                own, targets = proposer.tokens(features).half(), views.encoder(views.views[index]).to(features.device)
                tokens.append({"tokens": own})
                sums = sums + object_sums(own, targets.boxes, targets.labels, classes, proposer.patch).cpu()
            sums = distributed.gather(sums[None]).sum(dim=0)
            patches = _sample_patches((tokens[place]["tokens"] for place in range(len(indices))), len(indices))
            probes = fit_lda_probes(patches, sums[:, :-1] / sums[:, -1:].clamp(min=1e-6)) * (sums[:, -1] > 0)
            yield cls(views, indices, tokens, distributed.broadcast(probes).to(views.run.device))

    def _targets(self, place: int, completeness: Completeness, weights: Tensor, pseudo: PseudoLabels | None) -> Tensor:
        index, tokens = self.indices[place], self.tokens[place]["tokens"]
        targets, doubt = self.views.encoder(self.views.views[index]), completeness.doubt(index) * (weights > 0)
        kept = weights[targets.labels] > 0
        boxes, ignored, factors = targets.boxes[kept], targets.ignored, torch.ones(int(kept.sum()), 3)
        patch, own_weights = self.views.features.backbone.patch, weights[targets.labels[kept]]
        smallness = ((SMALL_SIDE * patch) ** 2 / area(boxes)).clamp(max=1)
        factors[:, :2] = own_weights.clamp(max=1).lerp(own_weights, smallness)[:, None]
        if pseudo is not None:
            # A pseudo-label of a class that seems fully marked is more likely a false positive.
            own = (pseudo.view == index).nonzero()[:, 0]
            own = own[torch.rand(len(own), generator=torch.Generator().manual_seed(index)) < doubt[pseudo.labels[own]]]
            sure, unsure = own[pseudo.is_sure[own]], own[~pseudo.is_sure[own]]
            boxes, ignored = torch.cat([boxes, pseudo.boxes[sure]]), torch.cat([ignored, pseudo.boxes[unsure]])
            factors = torch.cat([factors, torch.tensor(PSEUDO_WEIGHTS).expand(len(sure), 3)])
        probe_score = ((tokens.float() @ self.probes[:-1] + self.probes[-1]).cpu() * doubt).amax(dim=-1)
        far_weight = float(completeness.background_weights[index])
        max_ignored = MOSTLY_UNMARKED_IGNORED if completeness.is_mostly_unmarked(index) else MAX_IGNORED_FRACTION
        return cell_targets(boxes, factors, ignored, probe_score, far_weight, patch, max_ignored).to(tokens.device)

    def batches(
        self,
        places: Iterator[list[int]],
        completeness: Completeness,
        class_weights: Tensor,
        pseudo: PseudoLabels | None = None,
    ) -> Iterator[list[ProposerBatch]]:
        """Yield the batches of those places in `indices`, as `fit` takes them for `ProposerCriterion`.

        `class_weights` is (C,): how much each class's objects count. At 0 they are background, and what is
        above 1 applies in full to small objects only.
        """
        slots: dict[int, int] = {}
        # A CUDA graph replays one shape, and on a GPU padding costs next to nothing.
        sizes_wh = np.array([self.views.views[index].size_wh for index in self.indices])
        width, height = (sizes_wh.max(axis=0) // self.views.features.backbone.patch).tolist()
        min_hw = (height, width) if uses_graphs(self.views.run.device) else (0, 0)
        with SpillBuffer(self.views.run.device) as targets:
            for batch in places:
                for place in batch:
                    if place not in slots:
                        slots[place] = len(slots)
                        targets.append({"targets": self._targets(place, completeness, class_weights, pseudo)})
                yield [ProposerBatch.of([self.tokens[place] | targets[slots[place]] for place in batch], min_hw)]

    def draw(self, repeats: Sequence[float] | np.ndarray, batch_size: int, seed: int) -> Iterator[list[int]]:
        """Yield this process's part of each batch, as places in `indices`, each as often as its repeats say."""
        is_wide = [self.views.views[index].size_wh[0] > self.views.views[index].size_wh[1] for index in self.indices]
        return aspect_grouped_batches(
            np.array(repeats), is_wide, math.ceil(batch_size / distributed.world_size()), seed
        )
