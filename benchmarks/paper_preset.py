"""The paper preset on few-shot tasks: ResNet-50 at a short side of 600, or with --small at a size that a CPU can train.

Each method is scored half way through its first stage and after every stage. The last of these is its result.
"""

import copy
import time
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tasks import ACCURACY, Ledger, Task, find_tasks, parser

from rarebox.config.methods import stages_of
from rarebox.config.settings import Settings, read_config, settings_from
from rarebox.data.loading.training_data import load_training_data
from rarebox.model.device import choose_device
from rarebox.training.engine.checkpoints import RunDir
from rarebox.training.engine.run import Run
from rarebox.training.pipeline import init_model, run_stages
from rarebox.training.trainer import trainer_for

REAL = {
    "preset": "paper",
    "backbone": "resnet50.a1_in1k",
    "image_size": 1000,
    "batch_size": 8,
    "steps": 1200,
    "warmup_steps": 100,
    "rate_drops": (0.8, 0.95),
}
SMALL = REAL | {
    "backbone": "resnet18.a1_in1k",
    "image_size": 373,  # a short side of 224
    "short_sides": (736, 800),
    "regions_per_image": 128,
    "batch_size": 2,
    "steps": 300,
    "warmup_steps": 30,
}
METHODS = ("digeo", "tfa", "joint")


class WatchedRunDir(RunDir):
    """Tells a callback of each stage and step that is logged."""

    def __init__(self, folder: Path, on_log: Callable[[str, int], None]) -> None:
        super().__init__(folder)
        self.on_log = on_log

    def log_metrics(self, stage: str, step: int, kind: str, values: Mapping[str, Any]) -> None:
        super().log_metrics(stage, step, kind, values)
        self.on_log(stage, step)


def measure(task: Task, shots: int, settings: Settings, ledger: Ledger) -> None:
    """Train a method's stages, continuing from their checkpoints, and add the scores that the ledger lacks."""
    dataset = load_training_data([task.base, task.shots(shots, settings.seed)], None)
    (card, detector), started = init_model(dataset, settings), time.monotonic()

    def score() -> dict[str, float]:
        minutes = (time.monotonic() - started) / 60
        return task.accuracy(task.detect(card, copy.deepcopy(detector).eval())) | {"minutes": minutes}

    def score_half_way(stage: str, step: int) -> None:
        if stage == stages_of(settings)[0].name and 2 * step >= settings.effort * settings.base_steps():
            ledger.measure(f"{settings.method}: half of {stage}", task, settings.seed, score)

    folder = ledger.path.with_name(f"{task.name}-{settings.method}-seed{settings.seed}")
    folder.mkdir(exist_ok=True)
    run = Run(settings.seed, choose_device(), WatchedRunDir(folder, score_half_way))
    for stage, _ in run_stages(trainer_for(detector.to(run.device), card, run), dataset, settings):
        ledger.measure(f"{settings.method}: {stage.name}", task, settings.seed, score)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    arguments.add_argument("--shots", type=int, default=5)
    arguments.add_argument("--small", action="store_true", help="ResNet-18 at a short side of 224")
    arguments.add_argument("--config", type=Path, help="settings that replace these")
    options = arguments.parse_args()
    values = (SMALL if options.small else REAL) | read_config(options.config)
    folder = options.out / f"{options.shots}-shots-{zlib.crc32(repr(sorted(values.items())).encode()):08x}"
    ledger = Ledger(folder / "paper_preset.jsonl")
    for seed in options.seeds:
        for task in find_tasks(options.tasks):
            for method in options.methods:
                measure(task, options.shots, settings_from(values | {"method": method, "seed": seed}), ledger)
    ledger.show((*ACCURACY, "minutes"))


if __name__ == "__main__":
    main()
