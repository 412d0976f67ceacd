"""Every method and the main ablations on the fast preset, without the refiner unless a variant names it.

Variants that change only the head continue from one checkpoint of the proposer, so their differences are the head's.
"""

import argparse
import random
from dataclasses import replace

from tasks import ACCURACY, Ledger, Task, find_tasks, parser

from rarebox.config.methods import stages_of
from rarebox.config.settings import settings_from
from rarebox.data.dataset import Dataset
from rarebox.data.loading.training_data import load_training_data
from rarebox.training.engine.checkpoints import MemoryStore

VARIANTS = {
    "digeo": {},
    "with the refiner": {"refiner": "auto"},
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
    "no mosaics": {"mosaics": False},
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


def training_data(task: Task, seed: int, shots: int, base_images: int | None) -> Dataset:
    """Return the shots, with all the base images or a random sample of that many."""
    dataset = load_training_data([task.base, task.shots(shots, seed)], None)
    base = [sample for sample in dataset.samples if set(task.novel).isdisjoint(sample.labels)]
    left_out = set(random.Random(seed).sample(base, max(0, len(base) - (base_images or len(base)))))
    return replace(dataset, samples=[sample for sample in dataset.samples if sample not in left_out])


def run_variants(task: Task, seed: int, names: list[str], ledger: Ledger, options: argparse.Namespace) -> None:
    dataset = training_data(task, seed, options.shots, options.base_images)
    shared: dict[tuple, dict] = {}
    for name in names:
        settings = settings_from({"refiner": "none", "seed": seed, "effort": options.effort} | VARIANTS[name])
        first = stages_of(settings)[0]
        kind = first.name, settings.repeat_threshold, settings.infer_unmarked, settings.mosaics
        store = MemoryStore(shared.get(kind))
        ledger.add(name, task, seed, task.train_and_score(dataset, settings, store))
        # The head's own checkpoint has the stage's bare name.
        shared[kind] = {key: tensors for key, tensors in store.saved.items() if key.startswith(f"{first.name} ")}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--shots", type=int, default=5)
    arguments.add_argument("--effort", type=float, default=1.0)
    arguments.add_argument("--base-images", type=int, help="train on a sample of that many, to save time")
    arguments.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    options = arguments.parse_args()
    ledger = Ledger(options.out / f"ablations-{options.shots}-{options.effort:g}-{options.base_images or 'all'}.jsonl")
    for seed in options.seeds:
        for task in find_tasks(options.tasks):
            if names := [name for name in options.only if ledger.get(name, task, seed) is None]:
                run_variants(task, seed, names, ledger, options)
    ledger.show(ACCURACY, by_task=False)


if __name__ == "__main__":
    main()
