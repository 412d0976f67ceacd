"""Accuracy over seeds and numbers of shots, and how good the shipped thresholds are. 0 shots is base.json alone."""

from tasks import ACCURACY, Ledger, find_tasks, parser

import rarebox


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--shots", type=int, nargs="+", default=[5])
    arguments.add_argument("--preset", default="fast")
    arguments.add_argument("--effort", type=float, default=1.0)
    options = arguments.parse_args()
    ledger = Ledger(options.out / "accuracy.jsonl")
    for seed in options.seeds:
        for task in find_tasks(options.tasks):
            for shots in options.shots:
                variant = options.preset if options.effort == 1 else f"{options.preset}-{options.effort}"
                name = f"{variant}, {shots} shots"
                if ledger.get(name, task, seed) is None:
                    model = options.out / f"{task.name}-{variant}-{shots}-seed{seed}"
                    data = [task.base, task.shots(shots, seed)] if shots else [task.base]
                    rarebox.train(data, out=model, preset=options.preset, effort=options.effort, seed=seed)
                    ledger.add(name, task, seed, task.score(model))
    ledger.show((*ACCURACY, "bF1", "nF1", "F1", "best F1"))


if __name__ == "__main__":
    main()
