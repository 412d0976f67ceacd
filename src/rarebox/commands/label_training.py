"""The child process behind the labelling page's Train button: the ordinary `train` or `add`, and then `predict`."""

import json
import os
import sys
import threading
import time
from pathlib import Path

from rarebox.commands.add import add
from rarebox.commands.predict import predict
from rarebox.commands.train import train
from rarebox.errors import RareboxError
from rarebox.progress import watcher

SECONDS_BETWEEN_REPORTS = 0.25


def _report(**fields: object) -> None:
    """Write a `labelling.training_job.Report`."""
    print(json.dumps(fields), flush=True)


class _Progress:
    def __init__(self) -> None:
        self.last = 0.0

    def __call__(self, title: str, done: int, total: int) -> None:
        if done in (0, total) or time.monotonic() - self.last > SECONDS_BETWEEN_REPORTS:
            self.last = time.monotonic()
            _report(title=title, done=done, total=total)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main(images: str, base_model: str, project: str, out: str, counts: str) -> int:
    """Train on a project's labels, and count the objects in all its images. `base_model` may be empty."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    watcher.set(_Progress())
    try:
        if base_model:
            add(base_model, project, out=out)
        else:
            train(project, out=out)
        predict(Path(out), images, out=counts, draw=False)
    except RareboxError as error:
        _report(error=str(error).encode(errors="replace").decode())
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
