"""The time of `train` with an empty cache, and of `detect` on one frame and on many, on a GPU.

`train` is timed inside this process, so starting Python and importing torch are not counted. Run it with and
without RAREBOX_CUDA_GRAPHS=1.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from tasks import Ledger, Task, find_tasks, parser

import rarebox
from rarebox.data.images import open_image

FRAME_WH, FRAMES = (640, 480), 100


def seconds(work: Callable[..., object], *arguments: object, **options: object) -> float:
    started = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - started


def measure(task: Task, preset: str, seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["RAREBOX_CACHE"], folder = str(Path(scratch, "cache")), Path(scratch, "model")
        training = seconds(rarebox.train, task.base, task.shots(5, seed), out=folder, preset=preset, seed=seed)
        model = rarebox.load(folder)
    paths = [sample.path for sample in task.test.samples[:FRAMES]]
    frames = [np.array(open_image(path).resize(FRAME_WH)) for path in paths]
    alone = [1000 * seconds(model.detect, frame) for frame in frames]
    model.detect(frames)  # a warm-up
    return {
        "train s": training,
        "frame ms": statistics.median(alone),
        "frame ms, 90%": statistics.quantiles(alone, n=10)[-1],
        "batched frame ms": 1000 * seconds(model.detect, frames) / len(frames),
        "batched file ms": 1000 * seconds(model.detect, paths) / len(paths),
    }


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--preset", default="fast")
    options = arguments.parse_args()
    ledger = Ledger(options.out / "gpu-speed.jsonl")
    name = options.preset + (", CUDA graphs" if os.environ.get("RAREBOX_CUDA_GRAPHS") == "1" else "")
    for seed in options.seeds:
        for task in find_tasks(options.tasks):
            ledger.measure(name, task, seed, measure, task, options.preset, seed)
    ledger.show(("train s", "frame ms", "frame ms, 90%", "batched frame ms", "batched file ms"))


if __name__ == "__main__":
    main()
