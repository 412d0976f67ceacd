"""What every step of one training run shares: its seed, its random generator, its checkpoints and its off switch."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from rarebox.training.engine.checkpoints import CheckpointStore, MemoryStore


class Cancelled(Exception):
    """Raised inside a run whose `cancelled` callback has returned true."""


def seed_of(*parts: object) -> int:
    """Return a seed that depends on the parts alone, and is the same in every process."""
    return zlib.crc32(repr(parts).encode())


@dataclass(frozen=True)
class Run:
    """One training run. With the default store it touches no disk."""

    seed: int
    device: torch.device
    store: CheckpointStore = field(default_factory=MemoryStore)
    cancelled: Callable[[], bool] = lambda: False

    @cached_property
    def generator(self) -> torch.Generator:
        """The source of all noise inside a training step. `fit` seeds it anew at each step."""
        return torch.Generator(self.device)

    def check_cancelled(self) -> None:
        """Raise `Cancelled` if the caller wants the run to stop."""
        if self.cancelled():
            raise Cancelled

    def load_or_compute(self, name: str, compute: Callable[[], Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """Return the tensors that were stored under that name before an interruption, or compute and store them."""
        if (tensors := self.store.load(name)) is None:
            self.store.save(name, tensors := dict(compute()))
        return tensors
