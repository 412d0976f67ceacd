"""The defaults on other kinds of data: a task in grey at 200 pixels, and drawn flaws without an outline."""

import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter
from tasks import ACCURACY, Ledger, Task, find_tasks, parser

import rarebox
from rarebox.data.dataset import Sample
from rarebox.data.formats import coco
from rarebox.data.images import open_image
from rarebox.data.loading.load import load_dataset

SIDE = 200
FLAWS = ("cracks", "pits", "stain", "scratch", "grain")  # the last two are novel


def write(path: Path, samples: Sequence[Sample]) -> Path:
    classes = sorted({label for sample in samples for label in sample.labels})
    named = [replace(sample, name=sample.path.resolve().as_posix(), id=None, areas=None) for sample in samples]
    coco.write(path, named, {name: number for number, name in enumerate(classes, 1)})
    return path


def train_and_score(task: Task, seed: int) -> dict[str, float]:
    model = task.folder / f"model-seed{seed}"
    rarebox.train(task.base, task.shots(5, seed), out=model, seed=seed)
    return task.score(model)


def small_and_grey(task: Task, seed: int, folder: Path) -> dict[str, float]:
    folder.mkdir(parents=True, exist_ok=True)
    for source in (task.base, task.shots(5, seed), task.folder / "test.json"):
        samples = []
        for sample in load_dataset(source).samples:
            image = open_image(sample.path).convert("L")
            image.thumbnail((SIDE, SIDE))
            image.save(path := folder / f"{sample.digest}.png")
            boxes = sample.boxes * np.tile(np.divide(image.size, sample.size_wh), 2)
            samples.append(replace(sample, path=path, size_wh=image.size, boxes=boxes))
        write(folder / source.name, samples)
    return train_and_score(Task(folder), seed)


def draw_flaw(kind: str, width: int, height: int, generator: random.Random) -> np.ndarray:
    """Return how the flaw changes the brightness inside its box."""
    image = Image.new("L", (width, height), 128)
    pen, slope = ImageDraw.Draw(image), generator.choice([0, width])
    if kind == "scratch":
        pen.line([slope, 0, width - slope, height], 185, 2)
    if kind == "stain":
        pen.ellipse([0, 0, width, height], 95)
    for _ in range(width * height // 60):
        x, y = generator.uniform(0, width), generator.uniform(0, height)
        if kind == "pits":
            pen.ellipse([x - 1, y - 1, x + 1, y + 1], 70)
        elif kind == "cracks":
            pen.line([x, y, x + generator.uniform(-7, 7), y + generator.uniform(-7, 7)], 90)
        elif kind == "grain":
            pen.line([x - 4, y, x + 4, y], generator.choice([95, 160]))
    return np.asarray(image.filter(ImageFilter.GaussianBlur(3 if kind == "stain" else 0.6))) - 128.0


def textures(seed: int, folder: Path) -> dict[str, float]:
    (folder / "images").mkdir(parents=True, exist_ok=True)
    generator, noise, samples = random.Random(0), np.random.default_rng(0), []
    for number in range(300):
        layers = [Image.fromarray(noise.normal(0, 7, (n, n)).astype("f")).resize((SIDE, SIDE)) for n in (4, 25, SIDE)]
        pixels, kind, boxes = sum(map(np.asarray, layers)) + generator.uniform(80, 170), FLAWS[number % 5], []
        for left in generator.sample([0, SIDE // 2], generator.randint(1, 2)):
            width, height = generator.randint(25, 90), generator.randint(30, 170)
            x, y = left + generator.randint(0, SIDE // 2 - width), generator.randint(0, SIDE - height)
            strength = generator.uniform(0.4, 1)
            pixels[y : y + height, x : x + width] += strength * draw_flaw(kind, width, height, generator)
            boxes.append([x, y, x + width, y + height])
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path := folder / "images" / f"{number}.png")
        plain, labels = np.zeros(len(boxes), dtype=bool), (kind,) * len(boxes)
        samples.append(Sample(path, "", (SIDE, SIDE), np.array(boxes, float), labels, plain, plain, frozenset()))
    rarebox.split(write(folder / "all.json", samples), novel=FLAWS[3:], shots=5, seed=seed, out=folder / "task")
    return train_and_score(Task(folder / "task"), seed)


def main() -> None:
    arguments = parser(__doc__)
    kinds = ["grey", "textures"]
    arguments.add_argument("--only", nargs="+", choices=kinds, default=kinds)
    options = arguments.parse_args()
    ledger, out = Ledger(options.out / "domains.jsonl"), options.out
    for seed in options.seeds:
        for task in find_tasks(options.tasks):
            if "grey" in options.only:
                ledger.measure("grey, 200 pixels", task, seed, small_and_grey, task, seed, out / f"{task.name}-grey")
        if "textures" in options.only:
            ledger.measure("drawn flaws", Task(out / "textures"), seed, textures, seed, out / "textures")
    ledger.show(ACCURACY)


if __name__ == "__main__":
    main()
