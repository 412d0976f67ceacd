"""Class margins. N: classes plus background, which comes last."""

from torch import Tensor


def prior_margins(counts: Tensor) -> Tensor:
    """Return (N,) margins from box counts and background's pseudo-count: the rarer, the larger (Eq. 2)."""
    return -(counts / counts.sum()).log()


def adapted_margins(prior: Tensor, theta: Tensor) -> Tensor:
    """Return the (N,) margins that the student learns through theta. At theta = 0 they are the prior's."""
    return -(-2 * theta.sigmoid() * prior).log_softmax(dim=0)
