"""Every method and the main ablations on the fast preset.

The variants that change only the head share one proposer and its regions, so that their differences are the head's.
"""

import copy
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from tasks import ACCURACY, Ledger, Task, find_tasks, parser
from torch import Tensor, nn

from rarebox.config.methods import stages_of
from rarebox.config.settings import settings_from
from rarebox.data.loading.training_data import load_training_data
from rarebox.evaluation.evaluator import detect_all
from rarebox.model.build import build_head
from rarebox.model.device import choose_device
from rarebox.model.incremental_head import HIDDEN_WIDTH, small_trunk
from rarebox.model.nms import PaddedDetections
from rarebox.model.serialization import as_model
from rarebox.training.engine.run_dir import RunDir
from rarebox.training.frozen.trainer import FrozenTrainer
from rarebox.training.pipeline import count_classes, init_model
from rarebox.training.subsets import novel_classes, subset

VARIANTS = {
    "digeo": {},
    "prior": {"method": "prior"},
    "Prior+": {"method": "prior", "margins": "learned"},
    "no ETF": {"centres": "linear"},
    "online ETF": {"centres": "online"},
    "iterative ETF": {"centres": "iterative"},
    "no margins": {"margins": "none"},
    "shared feature": {"shared_feature": True},
    "learned background": {"learned_background": True},
    "5 background centres": {"background_centres": 5},
    "dot regression": {"method": "prior", "loss": "dot-regression"},
    "unmarked objects left out": {"infer_unmarked": False},
    "no RFS": {"repeat_threshold": 0.0},
    "joint": {"method": "joint"},
    "acsl": {"method": "acsl"},
    "tfa": {"method": "tfa"},
    "tfa, linear": {"method": "tfa", "centres": "linear"},
    "tfa, full set": {"method": "tfa", "tune_on": "full"},
    "tfa, novel set": {"method": "tfa", "tune_on": "novel"},
    "retentive": {"method": "retentive"},
    "digeo from a base detector": {"start": "base"},
}


class SharedRegions(nn.Module):
    """A detector that keeps each test image's regions in `kept`, for other heads on the same proposer."""

    def __init__(self, trainer: FrozenTrainer, kept: dict[int, tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.detector, self.cache, self.kept = trainer.detector, trainer.cache, kept

    def forward(self, pixels: Tensor) -> PaddedDetections:
        key, size_hw = hash(pixels.cpu().numpy().tobytes()), pixels.shape[1:3]
        if key not in self.kept:
            self.kept[key] = self.detector.regions(self.cache.of_pixels(pixels), size_hw)
        return self.detector.judge(*self.kept[key], size_hw)


def run_variants(task: Task, seed: int, shots: int, names: list[str], ledger: Ledger) -> None:
    dataset = load_training_data([task.base, task.shots(shots, seed)], None)
    card, sized, blank = init_model(dataset, settings_from({"seed": seed}), {})
    novel, device, prepared, regions = novel_classes(dataset), choose_device(), {}, {}
    for name in names:
        settings = replace(sized, **VARIANTS[name])
        stages = stages_of(settings)
        with tempfile.TemporaryDirectory() as folder:
            run, first = RunDir(Path(folder), seed), stages[0]
            kind = first.data, first.resample and settings.repeat_threshold != 0
            if kind not in prepared:
                prepared[kind] = FrozenTrainer(copy.deepcopy(blank).to(device), settings, dataset.classes, novel, run)
                prepared[kind].prepare(first, subset(dataset, first.data, novel, seed))
            trainer = copy.copy(prepared[kind])
            detector = trainer.detector = copy.deepcopy(trainer.detector)
            trainer.settings, trainer.run = settings, run
            torch.manual_seed(seed)
            trunk = small_trunk(detector.pooler.whitening.width)
            detector.head = build_head(settings, len(dataset.classes), trunk, HIDDEN_WIDTH).to(device)
            for stage in stages:
                part = subset(dataset, stage.data, novel, seed)
                survey = trainer.pooled[2] if stage is first else trainer.prepare(stage, part)[1]
                trainer.train_head(stage, part, count_classes(part, settings, trainer.background_share), survey)
        own_proposer = any(stage.trains in ("everything", "second head") for stage in stages[1:])
        model = as_model(card, SharedRegions(trainer, {} if own_proposer else regions.setdefault(kind, {})))
        ledger.add(name, task, seed, task.accuracy(detect_all(model, task.test)))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--shots", type=int, default=5)
    arguments.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    options = arguments.parse_args()
    ledger = Ledger(options.out / f"ablations-{options.shots}.jsonl")
    for seed in options.seeds:
        for task in find_tasks(options.tasks):
            if names := [name for name in options.only if ledger.get(name, task, seed) is None]:
                run_variants(task, seed, options.shots, names, ledger)
    ledger.show(ACCURACY, by_task=False)


if __name__ == "__main__":
    main()
