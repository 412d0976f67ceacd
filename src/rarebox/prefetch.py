"""Prefetching on threads, so that decoding overlaps the network, and batching."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


def prefetched(function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """Map in order on a few threads, never more than a few items ahead, so that memory stays bounded."""
    workers = min(8, max(1, (os.cpu_count() or 1) // 2))
    pending: deque[Future[U]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield lists of `size` items, and a shorter last one."""
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch
