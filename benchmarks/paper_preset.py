"""The paper preset at a size that a CPU can train, with ResNet-18 and small images: joint, tfa, prior and digeo."""

import time
import zlib
from pathlib import Path

from tasks import ACCURACY, Ledger, Task, find_tasks, parser

from rarebox.config.methods import stages_of
from rarebox.config.settings import read_config, settings_from
from rarebox.data.loading.training_data import load_training_data
from rarebox.model.device import choose_device
from rarebox.training.engine.run_dir import RunDir
from rarebox.training.pipeline import count_classes, init_model
from rarebox.training.subsets import subset
from rarebox.training.trainer import trainer_for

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
    settings, dataset = settings_from(values), load_training_data([task.base, task.shots(shots, values["seed"])], None)
    card, settings, detector = init_model(dataset, settings, {})
    run = RunDir(out, settings.seed)
    trainer = trainer_for(detector.to(choose_device()), settings, dataset.classes, card.novel, run)
    start = time.monotonic()
    for stage in stages_of(settings):
        run.checkpoint(stage.name).parent.mkdir(parents=True, exist_ok=True)
        part = subset(dataset, stage.data, card.novel, settings.seed)
        trainer.train(stage, part, count_classes(part, settings, trainer.background_share))
    return {"minutes": (time.monotonic() - start) / 60} | task.accuracy(task.detect(card, detector))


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
