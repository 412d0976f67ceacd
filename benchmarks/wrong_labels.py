"""Swap the class of 5% of the training boxes, and count the swapped ones among as many top findings of `check --model`.

The model is accuracy.py's, of the clean labels, unless --retrain trains it on the swapped ones.
"""

import json
import random
from pathlib import Path

import numpy as np
from tasks import Ledger, Task, find_tasks, parser, train_once

import rarebox

SWAPPED = 0.05


def measure(task: Task, out: Path, seed: int, retrain: bool, effort: float) -> dict[str, float]:
    data, generator = json.loads(task.base.read_text()), random.Random(seed)
    paths = {image["id"]: str(task.folder.resolve() / image["file_name"]) for image in data["images"]}
    classes = sorted({box["category_id"] for box in data["annotations"]})
    swapped = generator.sample(data["annotations"], round(SWAPPED * len(data["annotations"])))
    for box in swapped:
        box["category_id"] = generator.choice([other for other in classes if other != box["category_id"]])
    data["images"] = [image | {"file_name": paths[image["id"]]} for image in data["images"]]
    (source := out / f"{task.name}-swapped-seed{seed}.json").write_text(json.dumps(data))
    if retrain:
        model = rarebox.train(source, task.shots(5, seed), out=source.with_suffix(""), effort=effort, seed=seed).path
    else:
        model = train_once(task, out, seed, effort=effort)
    top = [one for one in rarebox.check(source, model=model).findings[: len(swapped)] if one.kind == "wrong-class"]
    found = sum(
        any(
            paths[box["image_id"]] == one.image and np.allclose(box["bbox"][:2], one.box[:2], atol=2) for box in swapped
        )
        for one in top
    )
    return {"swapped": len(swapped), "precision": 100 * found / len(swapped)}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--retrain", action="store_true")
    arguments.add_argument("--effort", type=float, default=1.0)
    options = arguments.parse_args()
    ledger, name = (
        Ledger(options.out / "wrong_labels.jsonl"),
        "trained on the swaps" if options.retrain else "clean model",
    )
    for seed in options.seeds:
        for task in find_tasks(options.tasks):
            ledger.measure(name, task, seed, measure, task, options.out, seed, options.retrain, options.effort)
    ledger.show(("swapped", "precision"))


if __name__ == "__main__":
    main()
