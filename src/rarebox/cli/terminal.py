"""Messages and progress on standard error, results on standard output. Users' text is never read as markup."""

import logging
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from rarebox.progress import DetectionLimitWarning, log, watcher

SECONDS_BETWEEN_LINES = 15


def printable(text: str) -> str:
    """Return text with its control characters spelled out, so that a name cannot drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def print_err(message: str) -> None:
    """Write one line to standard error."""
    print(printable(message), file=sys.stderr, flush=True)


def print_out(message: str) -> None:
    """Write one line of a command's result to standard output."""
    print(printable(message), flush=True)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, stderr: bool = False) -> None:
    """Write a table whose first column is text and whose others are figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for column, title in enumerate(header):
        table.add_column(Text(printable(title)), justify="right" if column else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console(stderr=stderr)
    if not console.is_terminal:
        console.width = 200
    console.print(table)


class _Lines:
    """Progress as plain lines, for logs."""

    def __init__(self) -> None:
        self.title, self.first, self.started, self.said = "", 0, 0.0, 0.0

    def __call__(self, title: str, done: int, total: int) -> None:
        now = time.monotonic()
        if title != self.title or done <= self.first:
            self.title, self.first, self.started = title, done, now
            self.said = now - SECONDS_BETWEEN_LINES + 2
        elif done == total and now - self.started > 2:
            print_err(f"{title}: {done}/{total} in {timedelta(seconds=round(now - self.started))}")
        elif now - self.said > SECONDS_BETWEEN_LINES:
            left = (now - self.started) / (done - self.first) * max(total - done, 0)
            print_err(f"{title}: {done}/{total}, {timedelta(seconds=round(left))} left")
            self.said = now


class _Bars:
    """Progress as one bar a task, for terminals."""

    def __init__(self) -> None:
        self.display = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=Console(stderr=True),
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self.tasks: dict[str, TaskID] = {}

    def __call__(self, title: str, done: int, total: int) -> None:
        if title not in self.tasks:
            self.tasks[title] = self.display.add_task(printable(title), total=total, completed=done)
            self.display.start()
        self.display.update(self.tasks[title], completed=done)
        if done >= total:
            self.close()

    def close(self) -> None:
        if self.tasks:
            self.display.stop()
        while self.tasks:
            self.display.remove_task(self.tasks.popitem()[1])


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_err(f"warning: {record.getMessage()}" if record.levelno >= logging.WARNING else record.getMessage())


@contextmanager
def reporting() -> Iterator[None]:
    """Show the library's messages and progress on standard error while the block runs."""
    bars, handler, level = _Bars(), _Messages(), log.level
    token = watcher.set(bars if sys.stderr.isatty() else _Lines())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings(action="ignore", category=DetectionLimitWarning):  # it is logged too
            yield
    finally:
        bars.close()
        log.removeHandler(handler)
        log.setLevel(level)
        watcher.reset(token)
