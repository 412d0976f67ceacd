"""`add` and `suggest`, from a model of base.json alone. Give it the --out of accuracy.py to reuse its models.

Suggestions are judged by the full labels in a task's `original` folder, where it has one.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from tasks import ACCURACY, Ledger, Task, find_tasks, parser

import rarebox
from rarebox.data.dataset import Sample
from rarebox.data.formats import coco
from rarebox.data.loading.load import load_dataset
from rarebox.evaluation.matching import box_iou
from rarebox.evaluation.metrics import evaluate
from rarebox.model.serialization import load_detector

TOP = 20


def write(path: Path, samples: Sequence[Sample], classes: Sequence[str]) -> Path:
    """Write the boxes of those classes, and only the images that have one."""
    kept = []
    for sample in samples:
        if (rows := np.isin(sample.labels, classes)).any():
            labels, plain = tuple(np.array(sample.labels)[rows].tolist()), np.zeros(rows.sum(), dtype=bool)
            columns = {"boxes": sample.boxes[rows], "labels": labels, "crowd": plain, "difficult": plain, "areas": None}
            kept.append(replace(sample, name=sample.path.as_posix(), id=None, **columns))
    path.parent.mkdir(parents=True, exist_ok=True)
    coco.write(path, kept, {name: number for number, name in enumerate(classes, 1)})
    return path


def one_by_one(model: Path, samples: Sequence[Sample], classes: Sequence[str], folder: Path, seed: int) -> Path:
    for number, name in enumerate(classes):
        source = write(folder / f"class-{number}.json", samples, [name])
        model = rarebox.add(model, source, out=folder / f"after-{number}", seed=seed).model
    return model


def hand_back(task: Task, model: Path, shots: Path, folder: Path, seed: int) -> dict[str, float]:
    """Suggest in the training images, keep the right ones of the top 20 as they are, and add those."""
    truth = {s.path.resolve(): s for s in load_dataset(task.folder / "original", purpose="all").samples}
    right: dict[Path, list] = {}
    top = rarebox.suggest(model, task.base, shots, out=folder / "suggested")[:TOP]
    for one in top:
        sample = truth[Path(one.image).resolve()]
        if box_iou(np.array([one.box]), sample.boxes[np.array(sample.labels) == one.label]).max(initial=0) >= 0.5:
            right.setdefault(sample.path.resolve(), []).append(one)
    figures = {"precision": 100 * sum(map(len, right.values())) / TOP}
    if right:
        samples = [
            replace(truth[path], boxes=np.array([s.box for s in own]), labels=tuple(s.label for s in own))
            for path, own in right.items()
        ]
        classes = sorted({label for sample in samples for label in sample.labels})
        model = rarebox.add(
            model, write(folder / "confirmed.json", samples, classes), out=folder / "more", seed=seed
        ).model
    return task.score(model) | figures


def from_three(task: Task, shots: Path, folder: Path, seed: int) -> dict[str, float]:
    """Train on the first three base classes, add all others one by one, and follow the first three's AP50."""
    data = load_dataset([task.base, shots])
    first = [name for name in data.classes if name not in task.novel][:3]
    rarebox.train(write(folder / "three.json", data.samples, first), out=folder / "three", seed=seed)
    # Each later class comes as `add` is meant for: with a few images.
    few = {name: [s for s in data.samples if name in s.labels][:5] for name in data.classes if name not in first}
    model = folder / "three"
    for name, samples in few.items():
        model = one_by_one(model, samples, [name], folder / f"with-{data.classes.index(name)}", seed)
    before, after = (
        evaluate(task.test, task.detect(*load_detector(path)), novel=few) for path in (folder / "three", model)
    )
    return {"bAP50": after["base"]["AP50"], "nAP50": after["novel"]["AP50"], "before": before["base"]["AP50"]}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--shots", type=int, default=5)
    arguments.add_argument("--from-three", nargs="*", default=[], metavar="TASK", help="tasks to grow from 3 classes")
    arguments.add_argument("--no-suggest", action="store_true")
    options = arguments.parse_args()
    ledger = Ledger(options.out / "adding.jsonl")
    for seed in options.seeds:
        for task in find_tasks(options.tasks):
            base, shots = options.out / f"{task.name}-fast-0-seed{seed}", task.shots(options.shots, seed)
            folder = options.out / f"{task.name}-adding-seed{seed}"
            rarebox.train(task.base, out=base, seed=seed)
            ledger.measure("base.json alone", task, seed, task.score, base)
            at_once = rarebox.add(base, shots, out=folder / "at-once", seed=seed).model
            ledger.measure("added at once", task, seed, task.score, at_once)
            in_turn = one_by_one(base, load_dataset(shots).samples, task.novel, folder, seed)
            ledger.measure("added one by one", task, seed, task.score, in_turn)
            if (task.folder / "original").is_dir() and not options.no_suggest:
                ledger.measure("right suggestions added", task, seed, hand_back, task, at_once, shots, folder, seed)
            if task.name in options.from_three:
                ledger.measure("grown from three classes", task, seed, from_three, task, shots, folder, seed)
    ledger.show((*ACCURACY, "nF1", "precision", "before"))


if __name__ == "__main__":
    main()
