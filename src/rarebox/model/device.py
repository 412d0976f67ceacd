"""Which device does the work, and in what precision."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from rarebox.errors import RareboxError

_may_mix = ContextVar("may_mix", default=True)


def choose_device() -> torch.device:
    """Return the device that RAREBOX_DEVICE names, or else the best one here."""
    if named := os.environ.get("RAREBOX_DEVICE"):
        try:
            return torch.empty(0, device=named).device
        except (RuntimeError, AssertionError) as error:
            raise RareboxError(f"RAREBOX_DEVICE={named}: {str(error).splitlines()[0]}") from error
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def has_bf16(device: torch.device) -> bool:
    """Say whether the device computes in bfloat16 itself. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn `mixed_precision` off inside the block, to compute what an exported graph does."""
    token = _may_mix.set(False)
    try:
        yield
    finally:
        _may_mix.reset(token)


def mixed_precision(device: torch.device) -> torch.autocast:
    """Return a context that computes in bfloat16 where the device has it. An exported graph stays float32."""
    enabled = not torch.compiler.is_exporting() and _may_mix.get() and has_bf16(device)
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)
