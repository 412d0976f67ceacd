"""The command line: it parses, calls and prints."""

import atexit
import gc
import io
import os
import sys
import warnings

from cyclopts import App

from rarebox.cli import data, evaluation, inference, label, training
from rarebox.cli.terminal import print_err, reporting
from rarebox.errors import RareboxError


def build_app() -> App:
    summary = "One object detector for classes with thousands of boxes and classes with five."
    app = App(name="rarebox", help=summary, suppress_keyboard_interrupt=False)
    commands = [
        label.label,
        training.demo,
        data.check,
        training.train,
        training.add,
        inference.predict,
        evaluation.eval,
        training.suggest,
        training.edit,
        data.split,
        inference.export,
        evaluation.benchmark,
        training.cache,
    ]
    for place, command in enumerate(commands):
        app.command(command, sort_key=place)  # type: ignore[call-overload]
    return app


def main(arguments: list[str] | None = None) -> None:
    atexit.register(gc.freeze)  # else Python spends a second or more at exit, sweeping torch's modules
    warnings.filterwarnings("ignore", module="PIL", message=".*decompression bomb")  # files/limits.py has our limit
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with reporting():
            build_app()(arguments)
    except RareboxError as error:
        print_err(f"error: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        print_err("Interrupted. The same command again continues `train`, `predict` or `benchmark`.")
        sys.exit(130)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
