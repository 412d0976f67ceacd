"""Muon, the optimiser of the proposer's weight matrices."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from rarebox.model.device import mixed_precision


def orthogonalise(matrix: Tensor) -> Tensor:
    """Return the matrix with its singular values brought near 1, by five Newton-Schulz steps."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = x / (x.norm() + 1e-7)
    with mixed_precision(x.device):
        for _ in range(5):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.T if tall else x).float()


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum, with steps as large as AdamW's at the same rate.

    torch.optim.Muon takes no convolutions, and works in bfloat16 even on processors that only emulate it.
    """

    def __init__(self, weights: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update every weight from its gradient. The rate may be a tensor, as a CUDA graph needs."""
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                update = orthogonalise(weight.grad.lerp(momentum.lerp_(weight.grad, 0.1), 0.9).flatten(1))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.reshape(weight.shape) * (0.2 * max(update.shape) ** 0.5 * group["lr"]))
