"""Which device does the work, in what precision, and apart from the caller's torch settings."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from rarebox.errors import RareboxError

_may_mix = ContextVar("may_mix", default=True)
_global_generator = threading.RLock()


def choose_device(name: str | None = None) -> torch.device:
    """Return the device of that name, or the one that RAREBOX_DEVICE names, or else the best one here."""
    if named := name or os.environ.get("RAREBOX_DEVICE"):
        try:
            return torch.empty(0, device=named).device
        except (RuntimeError, AssertionError) as error:
            where = "device" if name else "RAREBOX_DEVICE"
            raise RareboxError(f"{where}={named}: {str(error).splitlines()[0]}") from error
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def has_bf16(device: torch.device) -> bool:
    """Say whether the device computes in bfloat16 itself. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def has_slow_fused_attention() -> bool:
    """Say whether this CPU has bfloat16 but no AMX, as AMD's do. There fused attention is no faster than in float32."""
    return has_bf16(torch.device("cpu")) and not torch.cpu.get_capabilities().get("amx_tile")


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn `mixed_precision` off inside the block, to compute what an exported graph does."""
    token = _may_mix.set(False)
    try:
        yield
    finally:
        _may_mix.reset(token)


def mixed_precision(device: torch.device, *, allow_float16: bool = False) -> torch.autocast:
    """Return a context that computes in bfloat16 where the device has it. An exported graph stays float32.

    With `allow_float16`, which suits only networks that do not learn, an older GPU such as a T4 uses that instead.
    """
    allowed = not torch.compiler.is_exporting() and _may_mix.get()
    if allowed and allow_float16 and device.type == "cuda" and not has_bf16(device):
        return torch.autocast(device.type, torch.float16)
    return torch.autocast(device.type, torch.bfloat16, enabled=allowed and has_bf16(device))


@contextmanager
def seeded_init(seed: int) -> Iterator[None]:
    """Seed the global generator, from which torch's layers draw their first weights, and restore it afterwards."""
    with _global_generator, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def default_torch_state() -> Iterator[None]:
    """Turn gradients on and make float32 the default inside the block, whatever the calling program has set."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        if dtype != torch.float32:
            torch.set_default_dtype(dtype)
