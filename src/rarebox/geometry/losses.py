"""Classification losses, each a mean over RoIs. R: RoIs. N: classes plus background, which comes last.

`targets` are (R, N) probabilities that sum to 1 in a row: one-hot wherever the labels say what an RoI is.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

ACSL_CONFUSION = 0.7


def margin_loss(logits: Tensor, targets: Tensor, margins: Tensor) -> Tensor:
    """Return the cross-entropy of softmax(v − m) (Eq. 3)."""
    return F.cross_entropy(logits - margins, targets)


def distillation_targets(targets: Tensor, teacher_logits: Tensor, teacher_margins: Tensor) -> Tensor:
    """Return the (R, N) mean of the labels and the teacher's probabilities. With them, `margin_loss` is Eq. 4."""
    return (targets + (teacher_logits - teacher_margins).softmax(dim=1)) / 2


def exclusion_loss(logits: Tensor, excluded: Tensor) -> Tensor:
    """Return the complementary-label loss: −log of the probability outside each RoI's (R, N) excluded classes.

    It takes no margins, since a rare class's margin would hide its false positives from the loss.
    """
    return (logits.logsumexp(dim=1) - logits.masked_fill(excluded, -1e4).logsumexp(dim=1)).mean()


def dot_regression_loss(cosines: Tensor, targets: Tensor) -> Tensor:
    """Return half the squared gap between 1 and each feature's cosine with its own centre."""
    return (targets * (cosines - 1).square()).sum(dim=1).mean() / 2


def acsl_loss(
    logits: Tensor, targets: Tensor, background_rates: Tensor, generator: torch.Generator | None = None
) -> Tensor:
    """Return the adaptive class suppression loss, a sigmoid loss that spares rare classes.

    `background_rates` are the (N,) fractions of background RoIs that count against each class.
    """
    drawn = torch.rand(len(logits), 1, device=logits.device, generator=generator) < background_rates
    confused = logits.detach().sigmoid() >= ACSL_CONFUSION
    counted = torch.where(targets[:, -1:] > 0.5, drawn, confused) | (targets > 0)
    return (F.binary_cross_entropy_with_logits(logits, targets, reduction="none") * counted).sum(dim=1).mean()


def consistency_loss(logits: Tensor, base_logits: Tensor) -> Tensor:
    """Return Retentive R-CNN's KL divergence from a tuned head to the base head, over the base classes' columns."""
    return F.kl_div(base_logits.log_softmax(1), logits.log_softmax(1), log_target=True, reduction="batchmean")
