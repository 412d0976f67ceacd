"""What unmarked objects cost: the shots alone, every second base box removed, and folders with a few objects marked.

Give it the --out of accuracy.py, whose table has the fully labelled runs to compare with.
"""

import json
from pathlib import Path

from tasks import ACCURACY, Ledger, Task, find_tasks, parser

import rarebox
from rarebox.model.serialization import load_detector
from rarebox.training.frozen.feature_cache import cached_model

VARIANTS = ("shots", "half")


def every_second_box(task: Task, out: Path) -> Path:
    data = json.loads(task.base.read_text())
    images = [image | {"file_name": str(task.folder.resolve() / image["file_name"])} for image in data["images"]]
    out.write_text(json.dumps(data | {"images": images, "annotations": data["annotations"][::2]}))
    return out


def recalls(task: Task, model: Path) -> dict[str, float]:
    scores = rarebox.eval(cached_model(*load_detector(model)), task.folder / "test.json").to_dict()
    return {f"{name} recall": figures["recall"] for name, figures in scores["classes"].items()}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="*", choices=VARIANTS, default=VARIANTS)
    arguments.add_argument("--partial", nargs="+", default=[], metavar="DATA[+DATA]", help="of the first task's images")
    options = arguments.parse_args()
    ledger, tasks = Ledger(options.out / "unmarked.jsonl"), find_tasks(options.tasks)
    for seed in options.seeds:
        for task in tasks:
            for name in options.only:
                data = [task.shots(5, seed)]
                if name == "half":
                    data.insert(0, every_second_box(task, options.out / f"{task.name}-half.json"))
                rarebox.train(data, out=(model := options.out / f"{task.name}-{name}-seed{seed}"), seed=seed)
                ledger.measure(name, task, seed, task.score, model)
        for sources in options.partial:
            name = "+".join(Path(source).name for source in sources.split("+"))
            rarebox.train(sources.split("+"), out=(model := options.out / f"{name}-seed{seed}"), seed=seed)
            print(name, ledger.measure(name, tasks[0], seed, recalls, tasks[0], model))
    ledger.show((*ACCURACY, "bF1", "nF1", "F1", "best F1"))


if __name__ == "__main__":
    main()
