"""The folder of a run, which is the model's folder: it holds checkpoints until the model is written into it."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from rarebox.config.model_card import LOG_FILE, UNFINISHED
from rarebox.config.out_dir import is_finished
from rarebox.errors import RareboxError
from rarebox.files.atomic import atomic_file
from rarebox.model.tensor_file import read_tensors, write_tensors
from rarebox.training.engine import distributed


class RunDir:
    """Where a run keeps its checkpoints and its log. Only the first process writes."""

    def __init__(self, folder: Path, seed: int, board: Any = None) -> None:
        self.folder, self.seed, self.board = folder, seed, board

    def checkpoint(self, stage: str) -> Path:
        return self.folder / UNFINISHED / f"{stage}.safetensors"

    def load_or_compute(self, name: str, compute: Callable[[], Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """Return what all processes compute together, or what they did before the run was interrupted."""
        with suppress(RareboxError):
            return read_tensors(self.checkpoint(name))
        tensors = dict(compute())
        if distributed.rank() == 0:
            write_tensors(self.checkpoint(name), tensors)
        return tensors

    def log_metrics(self, stage: str, step: int, kind: str, values: Mapping[str, Any]) -> None:
        """Log a stage's "losses" or its "val" scores."""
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
        """Forget what the log says of a stage after that step, which is about to be done again."""
        path = self.folder / LOG_FILE
        if distributed.rank() or not path.exists():
            return
        whole_lines = path.read_text(encoding="utf-8").split("\n")[:-1]
        kept = [f"{line}\n" for line in whole_lines if (e := json.loads(line))["stage"] != stage or e["step"] <= step]
        with atomic_file(path) as draft:
            draft.write_text("".join(kept), encoding="utf-8")


def _claim(folder: Path, description: Mapping[str, Any], stack: ExitStack) -> None:
    try:
        (folder / UNFINISHED).mkdir(parents=True, exist_ok=True)
        stack.enter_context(FileLock(folder / UNFINISHED / "lock", timeout=0))
    except Timeout as error:
        raise RareboxError(f"{folder}: another process is training into it. Wait, or choose another --out.") from error
    except OSError as error:
        raise RareboxError(f"{folder}: cannot be written: {error.strerror}.") from error
    if is_finished(folder, description):
        shutil.rmtree(folder / UNFINISHED, ignore_errors=True)
        raise RareboxError(f"{folder}: another process has just finished this run.")
    with atomic_file(folder / UNFINISHED / "run.json") as draft:
        draft.write_text(json.dumps(description, indent=1), encoding="utf-8")
    for draft in folder.glob(".*.partial.*"):  # left by a kill
        draft.unlink()


def _board(folder: Path) -> Any:
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(folder / "tensorboard")


@contextmanager
def open_run(folder: Path, description: Mapping[str, Any], seed: int, *, tensorboard: bool = False) -> Iterator[RunDir]:
    """Hold the folder for this run. If the block ends well, the checkpoints go."""
    with ExitStack() as stack:
        board = None
        with distributed.barrier_on_error():
            if distributed.rank() == 0:
                _claim(folder, description, stack)
                board = stack.enter_context(_board(folder)) if tensorboard else None
        with distributed.barrier_on_error():
            if not (folder / UNFINISHED).is_dir():
                raise RareboxError(f"{folder}: must be on a disk that all the job's machines share.")
        yield RunDir(folder, seed, board)
    if distributed.rank() == 0:
        shutil.rmtree(folder / UNFINISHED, ignore_errors=True)
