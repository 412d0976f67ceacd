"""The paper preset at a size that a CPU can train, with ResNet-18 and small images: joint, tfa, prior and digeo."""

import time
import zlib
from pathlib import Path

from tasks import ACCURACY, Ledger, Task, find_tasks, parser

from rarebox.config.settings import read_config, settings_from
from rarebox.training.engine.checkpoints import RunDir

SMALL = {
    "preset": "paper",
    "backbone": "resnet18.a1_in1k",
    "image_size": 373,  # a short side of 224
    "short_sides": (736, 800),
    "regions_per_image": 128,
    "batch_size": 2,
    "rate": 0.02,
    "steps": 300,
    "warmup_steps": 30,
    "rate_drops": (0.8, 0.95),
}
METHODS = ("prior", "digeo", "joint", "tfa")


def measure(task: Task, shots: int, values: dict, out: Path) -> dict[str, float]:
    """Train a method's stages and score the detector. A stage whose checkpoint is there is not trained again."""
    start = time.monotonic()
    return task.train_and_score(shots, settings_from(values), RunDir(out)) | {
        "minutes": (time.monotonic() - start) / 60
    }


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    arguments.add_argument("--shots", type=int, default=5)
    arguments.add_argument("--config", type=Path, help="settings that replace the small ones")
    options = arguments.parse_args()
    values = SMALL | read_config(options.config)
    folder = options.out / f"{options.shots}-shots-{zlib.crc32(repr(sorted(values.items())).encode()):08x}"
    ledger = Ledger(folder / "paper_preset.jsonl")
    for seed in options.seeds:
        for task in find_tasks(options.tasks):
            for method in options.methods:
                # Prior is DiGeo's first stage, so the two share a folder, and whichever comes first pays for it.
                out = folder / f"{task.name}-{'digeo' if method == 'prior' else method}-seed{seed}"
                own = values | {"method": method, "seed": seed}
                ledger.measure(method, task, seed, measure, task, options.shots, own, out)
    ledger.show((*ACCURACY, "minutes"))


if __name__ == "__main__":
    main()
