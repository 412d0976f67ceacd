"""Token merging, after ToMe (Bolya et al., 2023): patches that look alike, as background does, share one token.

B: images. N: tokens before a merge. K: tokens after it. D: their dimensions.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from rarebox.model.box_ops import batched_gather


def group_tokens(keys: Tensor, count: int) -> Tensor:
    """Return a group from 0 to `count` − 1 for each of (B, N, D) keys.

    The keys that are least like any earlier key each start a group, and every other key joins the most similar one.
    """
    keys, order = F.normalize(keys, dim=-1), torch.arange(keys.shape[1], device=keys.device)
    similarity = keys @ keys.transpose(1, 2)
    redundancy = similarity.masked_fill(order[:, None] <= order, -1).amax(dim=2)
    return batched_gather(similarity, redundancy.topk(count, largest=False).indices).max(dim=1).indices


def merge_tokens(tokens: Tensor, sizes: Tensor, groups: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each group's (B, K, D) mean token and (B, K) size. A token's size is how many patches it stands for."""
    weights = (groups[:, None, :] == torch.arange(count, device=groups.device)[:, None]) * sizes[:, None, :]
    merged_sizes = weights.sum(dim=2)
    return (weights / merged_sizes[..., None].clamp(min=1)) @ tokens, merged_sizes
