"""Accuracy over seeds and numbers of shots, and how good the shipped thresholds are. 0 shots is base.json alone."""

import argparse
import statistics

from tasks import ACCURACY, Ledger, Task, find_tasks, parser, train_once

import rarebox
from rarebox.config.model_card import read_card


def measure(task: Task, seed: int, shots: int, options: argparse.Namespace) -> dict[str, float | None]:
    if options.only:
        model = options.out / f"{task.name}-{options.preset}-{options.effort:g}-only-{shots}-seed{seed}"
        data = task.folder / f"only-{shots}-seed{seed}.json"
        rarebox.train(data, out=model, preset=options.preset, effort=options.effort, seed=seed)
    else:
        model = train_once(task, options.out, seed, shots, options.preset, options.effort)
    estimates = [check.estimated_ap50 for check in read_card(model).checks.values() if check.estimated_ap50]
    figures = task.score(model) | (task.score_unrefined(model) if options.unrefined else {})
    return figures | {"estimate": statistics.mean(estimates) if estimates else None}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--shots", type=int, nargs="+", default=[5])
    arguments.add_argument("--only", action="store_true", help="train on that many boxes of every class, and no more")
    arguments.add_argument("--preset", default="fast")
    arguments.add_argument("--effort", type=float, default=1.0)
    arguments.add_argument("--unrefined", action="store_true", help="also score each model without its refiner")
    options = arguments.parse_args()
    ledger = Ledger(options.out / "accuracy.jsonl")
    for seed in options.seeds:
        for task in find_tasks(options.tasks):
            for shots in options.shots:
                name = f"{options.preset}, effort {options.effort:g}, {'only ' * options.only}{shots} shots"
                ledger.measure(name, task, seed, measure, task, seed, shots, options)
    ledger.show((*ACCURACY, "AP50", "AP", "unrefined bAP", "unrefined nAP", "F1", "best F1", "estimate"))


if __name__ == "__main__":
    main()
