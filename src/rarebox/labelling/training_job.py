"""Trains the full model in a child process, so that it can be cancelled and the page stays quick."""

import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Literal

import msgspec
from msgspec.structs import replace

from rarebox.config.model_card import CARD_FILE
from rarebox.errors import RareboxError
from rarebox.labelling.project_file import EXPORTS_FOLDER, MODELS_FOLDER, numbered_folder

State = Literal["none", "running", "finished", "cancelled", "failed"]


class Report(msgspec.Struct, frozen=True):
    """One line of the child's standard output."""

    title: str = ""
    done: int = 0
    total: int = 0
    error: str | None = None


class TrainingStatus(msgspec.Struct, frozen=True):
    """Where the latest training stands."""

    state: State = "none"
    progress: Report = Report()
    started: float = 0.0  # Unix time
    model: str | None = None  # its folder, once that is whole


class TrainingJob:
    """Runs `command PROJECT MODEL_OUT COUNTS_OUT`, one run at a time.

    The child writes a `Report` a line, and ends when its standard input closes, as it does if this process is killed.
    """

    def __init__(self, command: Sequence[str], project: Path) -> None:
        self._command, self._project = command, project
        self._process: subprocess.Popen[bytes] | None = None
        self._reader: threading.Thread | None = None
        self._lock = threading.Lock()
        self._cancelled = False
        self.status = TrainingStatus()

    def start(self) -> None:
        """Start training into a new folder under PROJECT/models."""
        with self._lock:
            if self.status.state == "running":
                raise RareboxError("A model is being trained already.")
            out = numbered_folder(self._project / MODELS_FOLDER, "model")
            command = [*self._command, *map(str, (self._project, out, self.counts_folder(out)))]
            errors = tempfile.TemporaryFile()  # noqa: SIM115, the reader closes it
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors)
            self._cancelled, self.status = False, TrainingStatus("running", Report("Starting"), time.time())
            self._reader = threading.Thread(target=self._follow, args=(self._process, out, errors), daemon=True)
            self._reader.start()

    def counts_folder(self, model: Path) -> Path:
        """Return the folder of what a model found in all the images."""
        return self._project / EXPORTS_FOLDER / f"{model.name}-counts"

    def cancel(self) -> None:
        """End the run, and wait until its unfinished files are gone. A finished model stays."""
        with self._lock:
            if self._process and self.status.state == "running":
                self._cancelled = True
                self._process.kill()
                self.wait()

    def wait(self) -> None:
        """Block until the latest run has ended."""
        if self._reader:
            self._reader.join()

    def _follow(self, process: subprocess.Popen[bytes], out: Path, errors: IO[bytes]) -> None:
        def finished_model() -> str | None:
            return str(out) if (out / CARD_FILE).is_file() else None

        with process, errors:
            for line in process.stdout or ():
                if line.startswith(b"{") and line.endswith(b"\n"):  # libraries print too
                    report = msgspec.json.decode(line, type=Report)
                    self.status = replace(self.status, progress=report, model=finished_model())
            code, progress = process.wait(), self.status.progress
            if code and not self._cancelled and progress.error is None:
                errors.seek(0)
                last = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                progress = Report(error=f"Training ended with status {code}. {last}")
        if code and finished_model() is None:
            shutil.rmtree(out, ignore_errors=True)
        state: State = "finished" if not code else "cancelled" if self._cancelled else "failed"
        self.status = replace(self.status, state=state, progress=progress, model=finished_model())
