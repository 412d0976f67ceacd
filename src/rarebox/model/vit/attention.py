"""Attention for processors that have bfloat16 but no matrix units (AMX), such as AMD's.

There torch's fused kernel runs at the speed of float32, and two plain products a head take 40% of its time.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

MOST_QUERIES = 2048  # at a time, so that memory grows with the tokens and not with their square


def plain_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Return `scaled_dot_product_attention` of (B, heads, tokens, D) inputs."""
    heads = zip(*(part.flatten(0, 1) for part in (queries * queries.shape[-1] ** -0.5, keys, values)), strict=True)
    rows = [(some @ key.T).softmax(dim=-1) @ value for query, key, value in heads for some in query.split(MOST_QUERIES)]
    return torch.cat(rows).view(queries.shape)


class _Plain(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is F.scaled_dot_product_attention and len(args) == 3 and not any((kwargs or {}).values()):
            return plain_attention(*args)
        return func(*args, **kwargs or {})


def fastest_attention(device: torch.device) -> AbstractContextManager:
    """Return a context, for use inside `mixed_precision`, in which a network attends by the faster of the two ways."""
    plain = device.type == "cpu" and torch.is_autocast_enabled("cpu") and not torch.cpu._is_amx_tile_supported()
    return _Plain() if plain else nullcontext()
