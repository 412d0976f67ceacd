"""Where a run keeps its checkpoints and its log: in memory, or in the model's folder until the model is there."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock, Timeout
from torch import Tensor

from rarebox.config.model_card import LOG_FILE, UNFINISHED
from rarebox.config.out_dir import is_finished
from rarebox.errors import RareboxError
from rarebox.files.atomic import atomic_file
from rarebox.model.tensor_file import read_tensors, write_tensors
from rarebox.training.engine import distributed


class CheckpointStore(Protocol):
    """Named tensors that outlast an interruption, and a log of metrics."""

    def load(self, name: str) -> dict[str, Tensor] | None:
        """Return what was saved under that name, if anything was."""

    def save(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        """Keep the tensors as they are now."""

    def log_metrics(self, stage: str, step: int, kind: str, values: Mapping[str, Any]) -> None:
        """Log a stage's "losses" or its "val" scores."""

    def truncate_log(self, stage: str, step: int) -> None:
        """Forget what the log says of a stage after that step, which is about to be done again."""


class MemoryStore:
    """A `CheckpointStore` that keeps its tensors in a dictionary, and no log."""

    def __init__(self, saved: Mapping[str, Mapping[str, Tensor]] | None = None) -> None:
        self.saved = dict(saved or {})

    def load(self, name: str) -> dict[str, Tensor] | None:
        return dict(self.saved[name]) if name in self.saved else None

    def save(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        self.saved[name] = {key: tensor.detach().clone() for key, tensor in tensors.items()}

    def log_metrics(self, stage: str, step: int, kind: str, values: Mapping[str, Any]) -> None:
        pass

    def truncate_log(self, stage: str, step: int) -> None:
        pass


class RunDir:
    """A `CheckpointStore` in a model's folder. Only the first process writes."""

    def __init__(self, folder: Path, board: Any = None) -> None:
        self.folder, self.board = folder, board

    def __str__(self) -> str:
        return str(self.folder)

    def load(self, name: str) -> dict[str, Tensor] | None:
        path = self.folder / UNFINISHED / f"{name}.safetensors"
        return read_tensors(path) if path.exists() else None

    def save(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        if distributed.rank() == 0:
            write_tensors(self.folder / UNFINISHED / f"{name}.safetensors", tensors, durable=True)

    def log_metrics(self, stage: str, step: int, kind: str, values: Mapping[str, Any]) -> None:
        if distributed.rank():
            return
        path = self.folder / LOG_FILE
        try:
            with path.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"stage": stage, "step": step, kind: values}) + "\n")
        except OSError as error:
            raise RareboxError(f"{path}: cannot be written: {error.strerror}.") from error
        if self.board is not None:
            if kind == "val":
                values = {f"{g} {k}": v for g in ("all", "base", "novel") for k, v in (values[g] or {}).items()}
            for name, value in values.items():
                if value is not None:
                    self.board.add_scalar(f"{stage}/{name}", value, step)

    def truncate_log(self, stage: str, step: int) -> None:
        path = self.folder / LOG_FILE
        if distributed.rank() or not path.exists():
            return
        whole_lines = path.read_text(encoding="utf-8").split("\n")[:-1]
        kept = [f"{line}\n" for line in whole_lines if (e := json.loads(line))["stage"] != stage or e["step"] <= step]
        with atomic_file(path) as draft:
            draft.write_text("".join(kept), encoding="utf-8")


def _claim(folder: Path, fingerprint: Mapping[str, Any], stack: ExitStack) -> None:
    try:
        (folder / UNFINISHED).mkdir(parents=True, exist_ok=True)
        stack.enter_context(FileLock(folder / UNFINISHED / "lock", timeout=0))
    except Timeout as error:
        raise RareboxError(f"{folder}: another process is training into it. Wait, or choose another --out.") from error
    except OSError as error:
        raise RareboxError(f"{folder}: cannot be written: {error.strerror}.") from error
    if is_finished(folder, fingerprint):
        shutil.rmtree(folder / UNFINISHED, ignore_errors=True)
        raise RareboxError(f"{folder}: another process has just finished this run.")
    with atomic_file(folder / UNFINISHED / "run.json") as draft:
        draft.write_text(json.dumps(fingerprint, indent=1), encoding="utf-8")
    for draft in folder.glob(".*.partial.*"):  # left by a kill
        draft.unlink()


def _board(folder: Path) -> Any:
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(folder / "tensorboard")


@contextmanager
def open_run_dir(folder: Path, fingerprint: Mapping[str, Any], *, tensorboard: bool = False) -> Iterator[RunDir]:
    """Lock a model's folder for this run. If the block ends well, the checkpoints are deleted."""
    with ExitStack() as stack:
        board = None
        with distributed.barrier_on_error():
            if distributed.rank() == 0:
                _claim(folder, fingerprint, stack)
                board = stack.enter_context(_board(folder)) if tensorboard else None
        with distributed.barrier_on_error():
            if not (folder / UNFINISHED).is_dir():
                raise RareboxError(f"{folder}: must be on a disk that all the job's machines share.")
        yield RunDir(folder, board)
    if distributed.rank() == 0:
        shutil.rmtree(folder / UNFINISHED, ignore_errors=True)
