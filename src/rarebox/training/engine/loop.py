"""The one training loop. A stage continues from its checkpoint, and a finished one only loads its weights."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from rarebox.errors import RareboxError
from rarebox.model.cuda_graphs import Graphed, uses_graphs
from rarebox.progress import log, track
from rarebox.training.engine import distributed
from rarebox.training.engine.run import Run, seed_of

SECONDS_BETWEEN_CHECKPOINTS = 30.0
STEPS_BETWEEN_LOGS = 20


@dataclass(frozen=True)
class Schedule:
    """A learning-rate schedule: linear warm-up, then step decay, or linear decay to 0 without milestones."""

    steps: int
    lr: float
    warmup_steps: int
    milestones: tuple[float, ...] | None = None  # fractions of the steps at which the rate falls tenfold
    max_grad_norm: float | None = None

    def lr_at(self, step: int) -> float:
        """Return the learning rate of a step, counted from 0."""
        warming = min(1.0, (step + 1) / max(1, self.warmup_steps))
        if self.milestones is None:
            return self.lr * min(warming, (1 - step / self.steps) / 0.7)
        return self.lr * warming * 0.1 ** sum(step >= round(share * self.steps) for share in self.milestones)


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


def _accumulate(network: nn.Module, micro_batches: Sequence[Any]) -> dict[str, Tensor]:
    """Add up the gradients of a batch's micro-batches, and return its mean losses."""
    means: dict[str, Tensor] = {}
    for number, micro_batch in enumerate(micro_batches, 1):
        unsynced = isinstance(network, DistributedDataParallel) and number < len(micro_batches)
        with network.no_sync() if unsynced else nullcontext():  # type: ignore[operator]
            losses = network(micro_batch)
            (torch.stack([*losses.values()]).sum() / len(micro_batches)).backward()
        means = {name: means.get(name, 0) + loss.detach() / len(micro_batches) for name, loss in losses.items()}
    return means


def _is_all_tensors(micro_batch: Any) -> bool:
    return isinstance(micro_batch, tuple) and all(isinstance(field, Tensor | None) for field in micro_batch)


def _step_function(
    network: nn.Module, optimisers: Sequence[Optimizer], max_grad_norm: float | None, run: Run
) -> Callable[[Sequence[Any], float], dict[str, Tensor]]:
    """Return a function that trains on one batch at a learning rate, and returns the mean losses.

    In a single process on a GPU, it can replay a CUDA graph if the micro-batches are tuples of tensors alone.
    """
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    groups = [group for optimiser in optimisers for group in optimiser.param_groups]

    def step(micro_batches: Sequence[Any], lr: float | Tensor) -> dict[str, Tensor]:
        network.zero_grad()
        losses = _accumulate(network, micro_batches)
        if max_grad_norm:
            nn.utils.clip_grad_norm_(weights, max_grad_norm)
        # A fused optimiser can always be captured, but wants to be told when, and only then.
        is_captured = isinstance(lr, Tensor) and torch.cuda.is_current_stream_capturing()
        for group in groups:
            group.update(lr=lr, capturable=is_captured)
        for optimiser in optimisers:
            optimiser.step()
        return losses

    if not uses_graphs(run.device) or distributed.world_size() > 1:
        return step
    graphed = Graphed(step, run.generator)

    def replayed_step(micro_batches: Sequence[Any], lr: float) -> dict[str, Tensor]:
        if all(map(_is_all_tensors, micro_batches)):
            return graphed(micro_batches, torch.full((), lr, device=run.device))
        return step(micro_batches, lr)

    return replayed_step


def fit(
    stage: str,
    criterion: nn.Module,
    batches: Callable[[int], Iterator[Sequence[Any]]],
    optimisers: Sequence[Optimizer],
    schedule: Schedule,
    run: Run,
) -> None:
    """Train the parameters of `criterion` that require gradients. It maps a micro-batch to named losses.

    `batches(step)` yields this process's micro_batches of each batch from that step on, the same ones every time.
    """
    weights: dict[str, Tensor] = {name: p for name, p in criterion.named_parameters() if p.requires_grad}
    first = 0
    with distributed.barrier_on_error():
        if (checkpoint := run.store.load(stage)) is not None:
            first = _restore(checkpoint, weights, optimisers)
            log.info("%s: continuing after step %d of %d", stage, first, schedule.steps)
        run.store.truncate_log(stage, first)
    network = criterion.train()
    if distributed.world_size() > 1:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # its successor is not in torch 2.11
            network = DistributedDataParallel(criterion, broadcast_buffers=False)
    train_on = _step_function(network, optimisers, schedule.max_grad_norm, run)
    recent: list[dict[str, Tensor]] = []
    logged = saved = time.monotonic()
    stream = batches(first) if first < schedule.steps else iter(())
    for step in track(range(first, schedule.steps), f"Training: {stage}", schedule.steps, first):
        run.check_cancelled()
        run.generator.manual_seed(seed_of(run.seed, stage, step, distributed.rank()))
        recent.append(train_on(next(stream), schedule.lr_at(step)))

        # The host waits for the device only here, between steps. Each process would see its own time.
        done, now = step + 1, time.monotonic()
        slow = now - logged > SECONDS_BETWEEN_CHECKPOINTS / 2
        if done % STEPS_BETWEEN_LOGS and done < schedule.steps and not slow:
            continue
        means = {name: float(torch.stack([losses[name] for losses in recent]).mean()) for name in recent[0]}
        recent, logged = [], now
        due = done == schedule.steps or now - saved > SECONDS_BETWEEN_CHECKPOINTS
        if not all(t.isfinite().all() for t in [torch.tensor([*means.values()]), *(weights.values() if due else ())]):
            raise RareboxError(
                f"{run.store}: the loss stopped being finite by step {done} of stage {stage}. The last good state "
                "is kept. Train into another --out with a lower `rate` in --config."
            )
        run.store.log_metrics(stage, done, "losses", means)
        if due:
            run.store.save(stage, _state(weights, optimisers if done < schedule.steps else (), done))
        saved = now if due else saved
    criterion.zero_grad()
    criterion.eval()
