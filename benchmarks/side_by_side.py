"""Rarebox and its peers on a folder of tasks: accuracy, wall time and peak memory, each in a process of its own.

Each peer trains for the wall time that the whole `rarebox train` command took with an empty cache.
"""

import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from peers import DEVICE, PEERS, Example, faster_rcnn, training_data
from tasks import ACCURACY, Ledger, Task, find_tasks, parser
from timing import RAREBOX, timed

import rarebox
from rarebox.config.model_card import read_card
from rarebox.data.dataset import Sample

YARDSTICKS = "Faster R-CNN in fp32: an epoch, and its defaults"


def run_rarebox(task: Task, shots: Path, seed: int, out: Path) -> dict[str, float]:
    model = out / f"{task.name}-timed-seed{seed}"
    shutil.rmtree(model, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        train, cache = [*RAREBOX, "train", task.base, shots, "--seed", seed, "--out"], Path(scratch, "cache")
        cold, warm = timed([*train, model], cache), timed([*train, Path(scratch, "again")], cache)
        predict = timed([*RAREBOX, "predict", model, task.folder / "test.json", "--out", Path(scratch, "found")])
        add = timed([*RAREBOX, "add", model, shots, "--out", Path(scratch, "added")], Path(scratch, "empty"))
    times = {"train s": cold.seconds, "warm s": warm.seconds, "predict s": predict.seconds, "add s": add.seconds}
    return task.score(model) | times | {"peak GB": cold.gigabytes, "size": read_card(model).settings["image_size"]}


def run_peer(peer: str, task: Task, shots: int, seed: int, seconds: float) -> dict[str, float]:
    # On a CPU a frozen ResNet buys more steps than training it is worth.
    options = ["--peers", peer, "--shots", shots, "--seeds", seed, "--seconds", seconds]
    options += ["--quick"] if DEVICE.type == "cpu" else []
    with tempfile.TemporaryDirectory() as out:
        done = timed([sys.executable, Path(__file__).with_name("peers.py"), task.folder, "--out", out, *options])
        figures = Ledger(Path(out, "peers.jsonl")).rows()[-1]
    return {key: figures[key] for key in (*ACCURACY, "steps", "train s")} | {"peak GB": done.gigabytes}


def yardsticks(task: Task, shots: int, seed: int, count: int) -> dict[str, float]:
    """Time Faster R-CNN in fp32 on some images, and scale up: an epoch at our size, and prediction at its defaults."""
    data, size = training_data(task, shots, seed)
    learner = faster_rcnn(len(data.classes), True, min_size=size, max_size=size).train()
    default = faster_rcnn(len(data.classes), True).eval()
    optimiser = torch.optim.SGD([weight for weight in learner.parameters() if weight.requires_grad], 1e-6, 0.9)

    def step(sample: Sample) -> None:
        one = Example.of(sample, size, data.classes)
        optimiser.zero_grad()
        loss = sum(learner([one.pixels / 255], [{"boxes": one.boxes_in_pixels(), "labels": one.labels + 1}]).values())
        loss.backward()
        optimiser.step()
        loss.item()

    @torch.no_grad()
    def predict(sample: Sample) -> None:
        default([Example.of(sample, max(sample.size_wh), task.test.classes).pixels / 255])[0]["boxes"].cpu()

    def seconds(work: Callable[[Sample], None], samples: list[Sample]) -> float:
        work(samples[0])
        started, some = time.monotonic(), random.Random(0).sample(samples, min(count, len(samples)))
        for sample in some:
            work(sample)
        return (time.monotonic() - started) * len(samples) / len(some)

    return {"train s": seconds(step, data.samples), "predict s": seconds(predict, task.test.samples)}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--shots", type=int, default=5)
    arguments.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    arguments.add_argument("--timed-images", type=int, default=12, help="on which to time Faster R-CNN")
    options = arguments.parse_args()
    ledger = Ledger(options.out / "side-by-side.jsonl")
    for seed in options.seeds:
        for task in find_tasks(options.tasks):
            shots = task.shots(options.shots, seed)
            ours = ledger.measure(rarebox.__name__, task, seed, run_rarebox, task, shots, seed, options.out)
            ledger.measure(YARDSTICKS, task, seed, yardsticks, task, options.shots, seed, options.timed_images)
            for peer in options.peers:
                ledger.measure(
                    PEERS[peer].title, task, seed, run_peer, peer, task, options.shots, seed, ours["train s"]
                )
    ledger.show((*ACCURACY, "train s", "warm s", "add s", "predict s", "peak GB"))


if __name__ == "__main__":
    main()
