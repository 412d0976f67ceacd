"""Rarebox and its peers on a folder of tasks: accuracy, wall time and peak memory, each in a process of its own.

Each peer trains for the wall time that the whole `rarebox train` command took with an empty cache.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from tasks import ACCURACY, Ledger, Task, find_tasks, parser
from timing import RAREBOX, timed

import rarebox
from rarebox.config.model_card import read_card

PEERS = {"rcnn": "Faster R-CNN R50-FPN", "detr": "DETR-R50"}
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


def run_peer(job: str, shots: Path, size: int, amount: int, seed: int) -> dict[str, float]:
    done = timed([sys.executable, Path(__file__).with_name("peers.py"), job, shots, size, amount, seed])
    return json.loads(done.output.splitlines()[-1]) | {"peak GB": done.gigabytes}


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
            ledger.measure(
                YARDSTICKS, task, seed, run_peer, "yardsticks", shots, ours["size"], options.timed_images, seed
            )
            for job in options.peers:
                ledger.measure(PEERS[job], task, seed, run_peer, job, shots, ours["size"], round(ours["train s"]), seed)
    ledger.show((*ACCURACY, "train s", "warm s", "add s", "predict s", "peak GB"))


if __name__ == "__main__":
    main()
