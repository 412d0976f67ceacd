"""The one training loop. A stage that has a checkpoint continues from it, and a finished one just takes its weights."""

import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from rarebox.errors import RareboxError
from rarebox.model.tensor_file import read_tensors, write_tensors
from rarebox.progress import log, track
from rarebox.training.engine import distributed
from rarebox.training.engine.run_dir import RunDir

SECONDS_BETWEEN_CHECKPOINTS = 30.0
STEPS_BETWEEN_RECORDS = 20


@dataclass(frozen=True)
class Schedule:
    steps: int
    rate: float
    warmup_steps: int
    drops: tuple[float, ...] | None = None  # shares of the steps at which the rate falls tenfold; else it glides to 0
    clip: float | None = None  # the largest gradient norm

    def lr_at(self, step: int) -> float:
        warming = min(1.0, (step + 1) / max(1, self.warmup_steps))
        if self.drops is None:
            return self.rate * min(warming, (1 - step / self.steps) / 0.7)
        return self.rate * warming * 0.1 ** sum(step >= round(share * self.steps) for share in self.drops)


def seed_of(*parts: object) -> int:
    """Return a seed that depends on the parts alone, in every process."""
    return zlib.crc32(repr(parts).encode())


def _state(weights: dict[str, Tensor], optimisers: Sequence[Optimizer], step: int) -> dict[str, Tensor]:
    state = {"step": torch.tensor(step)} | {f"weights/{name}": weight for name, weight in weights.items()}
    for number, optimiser in enumerate(optimisers):
        for index, moments in optimiser.state_dict()["state"].items():
            state |= {f"{number}/{index}/{name}": value for name, value in moments.items()}
    return state


def _restore(state: dict[str, Tensor], weights: dict[str, Tensor], optimisers: Sequence[Optimizer]) -> int:
    with torch.no_grad():
        for name, weight in weights.items():
            weight.copy_(state[f"weights/{name}"])
    for number, optimiser in enumerate(optimisers):
        moments: dict[int, dict[str, Tensor]] = {}
        for key, value in state.items():
            if key.startswith(f"{number}/"):
                _, index, name = key.split("/")
                moments.setdefault(int(index), {})[name] = value.clone()
        optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})
    return int(state["step"])


def _accumulate(network: nn.Module, parts: Sequence[Any]) -> dict[str, Tensor]:
    """Add up the gradients of a batch's parts, and return its mean losses."""
    means: dict[str, Tensor] = {}
    for number, part in enumerate(parts, 1):
        unsynced = isinstance(network, DistributedDataParallel) and number < len(parts)
        with network.no_sync() if unsynced else nullcontext():  # type: ignore[operator]
            losses = network(part)
            (torch.stack([*losses.values()]).sum() / len(parts)).backward()
        means = {name: means.get(name, 0) + loss.detach() / len(parts) for name, loss in losses.items()}
    return means


def fit(
    stage: str,
    objective: nn.Module,
    batches: Callable[[int], Iterator[Sequence[Any]]],
    optimisers: Sequence[Optimizer],
    schedule: Schedule,
    run: RunDir,
) -> None:
    """Train the parameters of `objective` that require gradients. It maps a part of a batch to named losses.

    `batches(step)` yields this process's parts of each batch from that step on, the same ones every time.
    """
    weights: dict[str, Tensor] = {name: p for name, p in objective.named_parameters() if p.requires_grad}
    checkpoint, first = run.checkpoint(stage), 0
    with distributed.barrier_on_error():
        if checkpoint.exists():
            first = _restore(read_tensors(checkpoint), weights, optimisers)
            log.info("%s: continuing after step %d of %d", stage, first, schedule.steps)
        run.truncate_log(stage, first)
    network = objective.train()
    if distributed.world_size() > 1:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # its successor is not in torch 2.11
            network = DistributedDataParallel(objective, broadcast_buffers=False)
    recent: list[dict[str, Tensor]] = []
    recorded = saved = time.monotonic()
    stream = batches(first) if first < schedule.steps else iter(())
    for step in track(range(first, schedule.steps), f"Training: {stage}", schedule.steps, first):
        torch.manual_seed(seed_of(run.seed, stage, step, distributed.rank()))
        objective.zero_grad()
        recent.append(_accumulate(network, next(stream)))
        if schedule.clip:
            nn.utils.clip_grad_norm_(weights.values(), schedule.clip)
        for optimiser in optimisers:
            for group in optimiser.param_groups:
                group["lr"] = schedule.lr_at(step)
            optimiser.step()

        # The host waits for the device only here, between steps. Each process would see its own time.
        done, now = step + 1, time.monotonic()
        slow = now - recorded > SECONDS_BETWEEN_CHECKPOINTS / 2
        if done % STEPS_BETWEEN_RECORDS and done < schedule.steps and not slow:
            continue
        means = {name: float(torch.stack([losses[name] for losses in recent]).mean()) for name in recent[0]}
        recent, recorded = [], now
        due = done == schedule.steps or now - saved > SECONDS_BETWEEN_CHECKPOINTS
        if not all(t.isfinite().all() for t in [torch.tensor([*means.values()]), *(weights.values() if due else ())]):
            raise RareboxError(
                f"{run.folder}: the loss stopped being finite by step {done} of stage {stage}. The last good state "
                "is kept. Train into another --out with a lower `rate` in --config."
            )
        run.log_metrics(stage, done, "losses", means)
        if due and distributed.rank() == 0:
            write_tensors(checkpoint, _state(weights, optimisers if done < schedule.steps else (), done), durable=True)
        saved = now if due else saved
    objective.zero_grad()
    objective.eval()
    torch.manual_seed(seed_of(run.seed, stage))  # what follows must not depend on whether the steps ran just now
