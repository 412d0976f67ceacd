"""Drawn scenes with known boxes, for the demo and the tests."""

import colorsys
import math
import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from rarebox.data.dataset import Sample
from rarebox.data.formats import coco

# A shape's corners, and how far in every second one lies.
SHAPES = {"disc": (40, 1.0), "square": (4, 1.0), "triangle": (3, 1.0), "star": (10, 0.45), "gear": (24, 0.72)}
SUPERSAMPLING = 2


def _colour(rng: random.Random, saturation: tuple[float, float], value: tuple[float, float]) -> tuple[int, ...]:
    rgb = colorsys.hsv_to_rgb(rng.random(), rng.uniform(*saturation), rng.uniform(*value))
    return tuple(round(255 * channel) for channel in rgb)


def draw_scene(shapes: Sequence[str], side: int, rng: random.Random) -> tuple[Image.Image, np.ndarray]:
    """Return a picture of up to four shapes, in any colour, size and turn on a cluttered ground, and their boxes."""
    big = side * SUPERSAMPLING
    ground = np.array([[_colour(rng, (0, 0.3), (0.7, 1)) for _ in range(4)] for _ in range(4)], dtype=np.uint8)
    image = Image.fromarray(ground).resize((big, big), Image.Resampling.BICUBIC)
    pen, boxes = ImageDraw.Draw(image), []
    for _ in range(5):
        pen.line([rng.uniform(0, big) for _ in range(4)], _colour(rng, (0, 0.4), (0.5, 0.9)), 3)
    for shape, quarter in zip(shapes, rng.sample(range(4), len(shapes)), strict=True):
        (corners, inner), radius, turn = SHAPES[shape], rng.uniform(0.12, 0.21) * big, rng.uniform(0, 7)
        x, y = (index * big / 2 + rng.uniform(radius, big / 2 - radius) for index in divmod(quarter, 2))
        angles, radii = turn + math.tau * np.arange(corners) / corners, radius * inner ** (np.arange(corners) % 2)
        points = np.column_stack([x + radii * np.cos(angles), y + radii * np.sin(angles)])
        pen.polygon(points.flatten().tolist(), _colour(rng, (0.6, 1), (0.5, 1)), outline=(40, 40, 40), width=3)
        boxes.append([*points.min(axis=0), *points.max(axis=0)])
    return image.reduce(SUPERSAMPLING), np.array(boxes).reshape(-1, 4) / SUPERSAMPLING


def write_scenes(path: Path, scenes: Sequence[Sequence[str]], marked: Sequence[str], side: int) -> Path:
    """Write a COCO file with a folder of scenes beside it, in which only the `marked` shapes have boxes."""
    rng, samples = random.Random(path.stem), []
    (path.parent / path.stem).mkdir(parents=True, exist_ok=True)
    for number, shapes in enumerate(scenes):
        image, boxes = draw_scene(shapes, side, rng)
        name, kept = f"{path.stem}/{path.stem}-{number:03}.png", [i for i, s in enumerate(shapes) if s in marked]
        image.save(file := path.parent / name, compress_level=1)
        labels, plain = tuple(shapes[i] for i in kept), np.zeros(len(kept), dtype=bool)
        samples.append(Sample(file, name, image.size, boxes[kept], labels, plain, plain, frozenset(marked)))
    coco.write(path, samples, {name: number for number, name in enumerate(marked, 1)})
    return path


def write_task(folder: Path, common: Sequence[str], rare: str, *, scenes: int, tests: int, side: int) -> list[Path]:
    """Write and return base.json, with the common shapes, shots.json, with five of the rare one, and test.json."""
    rng = random.Random(0)
    shapes = [*common, rare]
    return [
        write_scenes(folder / "base.json", [rng.choices(common, k=3) for _ in range(scenes)], common, side),
        write_scenes(folder / "shots.json", [[rare, rng.choice(common)] for _ in range(5)], [rare], side),
        write_scenes(folder / "test.json", [rng.choices(shapes, k=3) for _ in range(tests)], shapes, side),
    ]
