"""Helpers over torch.distributed for a job that torchrun started. In a single process they do nothing."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import torch
from torch import Tensor, distributed

from rarebox.errors import RareboxError
from rarebox.progress import log, watcher

T = TypeVar("T")


def rank() -> int:
    """Return this process's number in the job, from 0."""
    return distributed.get_rank() if distributed.is_initialized() else 0


def world_size() -> int:
    """Return the number of processes in the job."""
    return distributed.get_world_size() if distributed.is_initialized() else 1


def shard(items: Sequence[T]) -> Sequence[T]:
    """Return this process's share of the items. No item is in two shares."""
    return items[rank() :: world_size()]


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join the job's process group while the block runs. Only the first process reports progress."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or distributed.is_initialized():
        yield
        return
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise RareboxError(
            f"WORLD_SIZE is set but {missing[0]} is not. Start the job with torchrun, or unset WORLD_SIZE."
        )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # A process whose features are cached waits for those that compute theirs.
    distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=6)
    )
    token, disabled = watcher.set(None if rank() else watcher.get()), log.disabled
    log.disabled = disabled or rank() > 0
    try:
        yield
    finally:
        log.disabled = disabled
        watcher.reset(token)
        distributed.destroy_process_group()


def gather(rows: Tensor) -> Tensor:
    """Return every process's rows, concatenated on the CPU (an all-gather whose lengths may differ)."""
    rows = rows.cpu()
    if world_size() == 1:
        return rows
    counts = torch.zeros(world_size(), dtype=torch.long)
    counts[rank()] = len(rows)
    distributed.all_reduce(counts)
    parts = [
        rows.contiguous() if r == rank() else rows.new_empty(int(n), *rows.shape[1:]) for r, n in enumerate(counts)
    ]
    for owner, part in enumerate(parts):
        if part.numel():
            distributed.broadcast(part.view(-1).view(torch.uint8), owner)
    return torch.cat(parts)


def broadcast(values: Tensor) -> Tensor:
    """Return the first process's values, so that all hold the same ones."""
    return gather(values[None])[0].to(values.device)


@contextmanager
def barrier_on_error() -> Iterator[None]:
    """A barrier at the end of the block, which also stops every process if one raised a `RareboxError` in it."""
    failure: RareboxError | None = None
    try:
        yield
    except RareboxError as error:
        failure = error
    anyone_failed = gather(torch.tensor([failure is not None])).any()
    if failure is not None:
        raise failure
    if anyone_failed:
        raise RareboxError("another process of this job stopped; its message gives the cause.")
