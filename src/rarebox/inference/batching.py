"""Batches of equal shape, formed across images and tiles, with the results in the images' order."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")

LOOK_AHEAD_BATCHES = 4
MAX_WAITING_PIXELS = 200_000_000  # of decoded images: about 800 MB


@dataclass(eq=False)
class Job(Generic[T]):
    """One image's views, and in the end the network's result for each."""

    item: T
    views: Iterable[np.ndarray] = ()
    pixels: int = 0  # what holding the item costs
    results: list[np.ndarray] = field(default_factory=list)
    unfinished: int = 0


def run_in_buckets(
    jobs: Iterable[Job[T]], run: Callable[[np.ndarray], Iterable[np.ndarray]], batch_size: int
) -> Iterator[Job[T]]:
    """Yield the jobs in order, finished. Views wait in a bucket for their shape until it has a batch.

    When too many jobs wait, the buckets that hold up the oldest are run as they are.
    """
    buckets: dict[tuple[int, ...], list[tuple[Job[T], int, np.ndarray]]] = defaultdict(list)
    waiting: deque[Job[T]] = deque()

    def flush(shape: tuple[int, ...]) -> None:
        bucket = buckets.pop(shape)
        for (job, index, _), result in zip(bucket, run(np.stack([view for *_, view in bucket])), strict=True):
            job.results[index] = result
            job.unfinished -= 1

    def finish_oldest() -> Job[T]:
        for shape in [shape for shape, bucket in buckets.items() if bucket[0][0] is waiting[0]]:
            flush(shape)
        return waiting.popleft()

    def is_crowded() -> bool:
        return len(waiting) > LOOK_AHEAD_BATCHES * batch_size or sum(j.pixels for j in waiting) > MAX_WAITING_PIXELS

    for job in jobs:
        waiting.append(job)
        for index, view in enumerate(job.views):
            job.results.append(np.empty(0))
            job.unfinished += 1
            buckets[view.shape].append((job, index, view))
            if len(buckets[view.shape]) == batch_size:
                flush(view.shape)
        while waiting and (not waiting[0].unfinished or is_crowded()):
            yield finish_oldest()
    while waiting:
        yield finish_oldest()
