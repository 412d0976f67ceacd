"""CUDA graphs: a function's kernels are captured once for each shape of its inputs, and then replayed in one launch.

Our networks are so small that launching their kernels from Python takes several times as long as running them.
RAREBOX_CUDA_GRAPHS=1 turns the graphs on.
"""

import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from rarebox.collector import collector_paused

T = TypeVar("T")

CALLS_BEFORE_CAPTURE = 3  # a capture costs about as much as that many plain calls
MAX_GRAPHS = 32  # of one function. Further shapes run without a graph.

_lock = threading.RLock()
_excesses: ContextVar[list[Tensor] | None] = ContextVar("excesses", default=None)


def uses_graphs(device: torch.device) -> bool:
    """Say whether functions are replayed on that device. Callers then pad their inputs to a few shapes."""
    return device.type == "cuda" and os.environ.get("RAREBOX_CUDA_GRAPHS") == "1"


def read_count(count: Tensor, usual: int) -> int:
    """Return the value of a tensor that says how many rows the next operation needs. More rows must do no harm.

    A graph cannot wait for that value, so it is captured with `usual` rows. A call that needs more runs without it.
    """
    if (excesses := _excesses.get()) is None:
        return cast(int, count.item())
    excesses.append(count > usual)
    return usual


class _MemoryPool:
    """The scratch memory that all graphs on a device share, so they must run one at a time.

    Separate pools would be unsafe: graphs also share cuBLAS's workspace, which goes when the pool that holds it does.
    """

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.is_free = torch.cuda.Event()
        self.graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Keep the other threads and streams out of the pool until the block's kernels have run."""
        with _lock, torch.cuda.device(self.stream.device):
            self.is_free.wait()
            yield
            self.is_free.record()

    @contextmanager
    def capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        """Record the block's kernels in the graph, without running them."""
        other = next(iter(self.graphs), None)
        self.stream.wait_stream(torch.cuda.current_stream())
        # A caller's autocast would lend the graph cached weights that it frees later.
        no_cache = torch.autocast("cuda", enabled=False, cache_enabled=False)
        # A capture fails if the collector frees an older graph in the middle of it.
        with collector_paused(), no_cache, torch.cuda.stream(self.stream):
            graph.capture_begin(other.pool() if other else None, capture_error_mode="thread_local")
            try:
                yield
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self.stream)
        self.graphs.add(graph)


_pool_of = cache(_MemoryPool)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class _Graph(Generic[T]):
    """One capture of a function, with the tensors that it reads and writes."""

    def __init__(self, function: Callable[..., T], arguments: tuple, generator: torch.Generator | None) -> None:
        arguments = tree_map_only(Tensor, Tensor.clone, arguments)
        self.inputs, self.graph = _tensors(arguments), torch.cuda.CUDAGraph()
        self.excesses: list[Tensor] = []
        self.pool, token = _pool_of(self.inputs[0].device), _excesses.set(self.excesses)
        try:
            with self.pool.reserved():
                if generator is not None and torch.__version__ < "2.14":  # later versions register it themselves
                    self.graph.register_generator_state(generator)
                with self.pool.capturing(self.graph):
                    self.outputs = function(*arguments)
        finally:
            _excesses.reset(token)

    def replay(self, tensors: list[Tensor]) -> T | None:
        """Return a copy of the outputs for those inputs, or None if they need more rows than `read_count` gave."""
        with self.pool.reserved():
            for own, given in zip(self.inputs, tensors, strict=True):
                own.copy_(given)
            self.graph.replay()
            return None if any(self.excesses) else tree_map_only(Tensor, Tensor.clone, self.outputs)


class Graphed(Generic[T]):
    """A function that replays a CUDA graph for arguments whose shapes it has met before. Threads may share it.

    The function takes and returns tensors and plain values, which may be nested in tuples, lists and dictionaries. It
    must not copy between host and device, except by `read_count`, and draws noise from `generator` alone. Other tensors
    that it uses, such as weights, may change only in place. Without a CUDA tensor to take, it is simply called.
    """

    def __init__(self, function: Callable[..., T], generator: torch.Generator | None = None) -> None:
        self.function, self.generator = function, generator
        self.calls: Counter[tuple] = Counter()
        self.graphs: dict[tuple, _Graph[T]] = {}

    def __call__(self, *arguments: Any) -> T:
        leaves = tree_leaves(arguments)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if not tensors or not all(uses_graphs(tensor.device) for tensor in tensors):
            return self.function(*arguments)
        key = tuple((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        if key in self.graphs and (outputs := self.graphs[key].replay(tensors)) is not None:
            return outputs
        # A plain call comes right before a capture, so that this thread's kernels and any lazy state are set up.
        outputs = self.function(*arguments)
        with _lock:
            self.calls[key] += 1
            if self.calls[key] == CALLS_BEFORE_CAPTURE and len(self.graphs) < MAX_GRAPHS:
                self.graphs[key] = _Graph(self.function, arguments, self.generator)
        return outputs
