"""The command line: it parses, calls and prints."""

import sys

from cyclopts import App

from rarebox.cli import data, evaluation
from rarebox.cli.terminal import reporting, say
from rarebox.errors import RareboxError


def build_app() -> App:
    app = App(name="rarebox", help="One object detector for classes with thousands of boxes and classes with five.")
    app.command(data.check)
    app.command(data.split)
    app.command(evaluation.eval)
    app.command(evaluation.benchmark)
    return app


def main(arguments: list[str] | None = None) -> None:
    try:
        with reporting():
            build_app()(arguments)
    except RareboxError as error:
        say(f"error: {error}")
        sys.exit(1)
