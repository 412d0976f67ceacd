"""The library's logger and progress callback. The library itself never prints."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

log = logging.getLogger("rarebox")
log.addHandler(logging.NullHandler())

# Called with a task's title, the units done and the units in all.
watcher: ContextVar[Callable[[str, int, int], None] | None] = ContextVar("watcher", default=None)


class DetectionLimitWarning(UserWarning):
    """An image has filled all the network's slots for boxes, so some of its objects may not be reported."""


def track(items: Iterable[T], title: str, total: int, done: int = 0) -> Iterator[T]:
    """Yield the items, and tell the watcher of each one finished. `done` counts those finished earlier."""
    tell = watcher.get() or (lambda *_: None)
    tell(title, done, total)
    for count, item in enumerate(items, done + 1):
        yield item
        tell(title, count, total)
