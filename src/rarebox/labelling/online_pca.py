"""The proposer's PCA, fitted again as more images are seen, without losing what the proposer has learned."""

import torch
from torch import Tensor

from rarebox.model.vit.dense_proposer import DenseProposer
from rarebox.training.frozen.whitening import fit_token_pca

PATCHES, MAX_VIEWS = 4096, 32
GROWTH = 4  # of the views seen, after which the PCA is fitted again


class OnlinePCA:
    """Keeps random patches of the first views. A projection that was fitted elsewhere is never changed.

    All the `proposers` share one projection.
    """

    def __init__(self, *proposers: DenseProposer) -> None:
        self._projection, self._entries = proposers[0].projection, [proposer.entry for proposer in proposers]
        self._is_fixed = self._projection.is_fitted
        self._patches: dict[tuple, Tensor] = {}
        self.views = 0  # to which it was last fitted
        self.tokens = torch.zeros(0)  # (R, T) of those patches on the CPU, which stand for the background

    def observe(self, key: tuple, features: Tensor) -> None:
        """Take patches from a view's (h, w, L, D) features, unless there are enough."""
        if len(self._patches) < MAX_VIEWS and key not in self._patches:
            flat = features.flatten(0, 1).flatten(1)
            self._patches[key] = flat[torch.randperm(len(flat), generator=torch.Generator().manual_seed(0))]

    @torch.no_grad()
    def update(self) -> bool:
        """Fit the projection if enough new views have come, and say whether that changed the tokens."""
        views = len(self._patches)
        if views < max(1, GROWTH * self.views):
            return False
        patches = torch.cat([own[: PATCHES // views] for own in self._patches.values()]).float()
        tokens = earlier = self._projection(patches)
        if not self._is_fixed:
            fit_token_pca(self._projection, patches.cpu())
            tokens = self._projection(patches)
        for entry in self._entries if self.views and not self._is_fixed else ():
            # Least squares for the first layer's earlier output. The new components are uncorrelated, with mean 0.
            before = entry(earlier)
            entry.bias.copy_(before.mean(dim=0))
            entry.weight.copy_((before - before.mean(dim=0)).T @ tokens / (tokens.square().sum(dim=0) + 1e-3))
        self.views, self.tokens = views, tokens.cpu()
        return not self._is_fixed
