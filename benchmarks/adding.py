"""`add` and `suggest`, from a model of base.json alone. Give it the --out of accuracy.py to reuse its models.

Suggestions are judged by a task's full.json, as a person would: the wrong ones are deleted from the LabelMe files.
"""

import json
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from tasks import ACCURACY, Ledger, Task, find_tasks, parser, train_once

import rarebox
from rarebox.data.dataset import Sample
from rarebox.data.formats import coco
from rarebox.data.images import file_digest
from rarebox.data.loading.load import load_dataset
from rarebox.evaluation.matching import box_iou
from rarebox.evaluation.metrics import evaluate
from rarebox.model.serialization import load_detector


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
    """Suggest 20 boxes a class in the training images, delete the wrong ones, and add the folder."""
    truth = {sample.digest: sample for sample in load_dataset(task.folder / "full.json").samples}
    shutil.rmtree(folder / "suggested", ignore_errors=True)
    suggestions, rejected = rarebox.suggest(model, task.base, shots, out=folder / "suggested"), 0
    for file in (folder / "suggested/images").glob("*.json"):
        labels = json.loads(file.read_text())
        sample = truth[file_digest(file.with_name(labels["imagePath"]))]
        right = [
            shape
            for shape in labels["shapes"]
            if box_iou(
                np.reshape(shape["points"], (1, 4)), sample.boxes[np.array(sample.labels) == shape["label"]]
            ).max(initial=0)
            >= 0.5
        ]
        rejected += len(labels["shapes"]) - len(right)
        file.write_text(json.dumps(labels | {"shapes": right}))
    if suggestions:
        model = rarebox.add(model, folder / "suggested", out=folder / "more", seed=seed, overwrite=True).model
    return task.score(model) | {"precision": 100 * (1 - rejected / max(1, len(suggestions)))}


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
    arguments.add_argument("--base-effort", type=float, default=1.0, help="of the model that is added to")
    arguments.add_argument("--no-suggest", action="store_true")
    arguments.add_argument("--one-by-one", action="store_true", help="also add the classes one at a time")
    options = arguments.parse_args()
    ledger = Ledger(options.out / "adding.jsonl")
    for seed in options.seeds:
        for task in find_tasks(options.tasks):
            base, shots = (
                train_once(task, options.out, seed, 0, effort=options.base_effort),
                task.shots(options.shots, seed),
            )
            folder = options.out / f"{task.name}-adding-seed{seed}"
            ledger.measure("base.json alone", task, seed, task.score, base)
            at_once = rarebox.add(base, shots, out=folder / "at-once", seed=seed).model
            ledger.measure("added at once", task, seed, task.score, at_once)
            if options.one_by_one:
                in_turn = one_by_one(base, load_dataset(shots).samples, task.novel, folder, seed)
                ledger.measure("added one by one", task, seed, task.score, in_turn)
            if (task.folder / "full.json").is_file() and not options.no_suggest:
                ledger.measure("suggestions handed back", task, seed, hand_back, task, at_once, shots, folder, seed)
            if task.name in options.from_three:
                ledger.measure("grown from three classes", task, seed, from_three, task, shots, folder, seed)
    ledger.show((*ACCURACY, "F1", "best F1", "precision", "before"))


if __name__ == "__main__":
    main()
