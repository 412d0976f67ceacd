"""Large images: a task as 4×4 mosaics, which Rarebox must tile by itself, beside the same task as single images."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from tasks import ACCURACY, Ledger, Task, find_tasks, parser, train_once

from rarebox.config.model_card import read_card
from rarebox.data.formats import coco
from rarebox.data.images import open_image
from rarebox.data.loading.load import load_dataset
from rarebox.prefetch import batched

ACROSS = 4


def write_mosaics(source: Path, target: Path) -> None:
    data, mosaics = load_dataset(source), []
    width, height = np.max([sample.size_wh for sample in data.samples], axis=0).tolist()
    target.parent.mkdir(parents=True, exist_ok=True)
    for number, samples in enumerate(batched(data.samples, ACROSS**2)):
        image, boxes = Image.new("RGB", (ACROSS * width, ACROSS * height), "grey"), []
        for place, sample in enumerate(samples):
            corner = place % ACROSS * width, place // ACROSS * height
            image.paste(open_image(sample.path), corner)
            boxes.append(sample.boxes + np.tile(corner, 2))
        image.save(path := target.with_name(f"{target.stem}-{number}.jpg"), quality=95)
        labels = tuple(label for sample in samples for label in sample.labels)
        plain = np.zeros(len(labels), dtype=bool)
        columns = {"boxes": np.concatenate(boxes), "labels": labels, "crowd": plain, "difficult": plain, "areas": None}
        mosaics.append(replace(samples[0], path=path, name=path.name, size_wh=image.size, id=None, **columns))
    coco.write(target, mosaics, {name: number for number, name in enumerate(data.classes, 1)})


def train_and_score(task: Task, seed: int, out: Path) -> dict[str, float]:
    model = train_once(task, out, seed)
    return task.score(model) | {"tile": read_card(model).settings["tile"]}


def main() -> None:
    options = parser(__doc__).parse_args()
    ledger = Ledger(options.out / "mosaics.jsonl")
    for seed in options.seeds:
        for task in find_tasks(options.tasks):
            large = Task(options.out / f"{task.name}-mosaics")
            for source in (task.base, task.shots(5, seed), task.folder / "test.json"):
                write_mosaics(source, large.folder / source.name)
            ledger.measure("single images", task, seed, train_and_score, task, seed, options.out)
            ledger.measure("mosaics", task, seed, train_and_score, large, seed, options.out)
    ledger.show((*ACCURACY, "AP50", "tile"))


if __name__ == "__main__":
    main()
