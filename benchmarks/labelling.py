"""What labelling with `rarebox.Project` costs a simulated person, and how quick the page is.

    python benchmarks/labelling.py person TASKS --out DIR     corrections, latencies and test AP50
    python benchmarks/labelling.py page TASK --out DIR        start-up, latencies and memory with 10,000 images

The person is given the images of a task's full.json without their labels. For each image they count the boxes that
they would have to draw or delete, give the true boxes, and wait for `learn`. They take no time to think, so the model
gets none of the extra rounds that it has on the page.
"""

import argparse
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import httpx
from tasks import Ledger, Task, find_tasks

import rarebox
from rarebox.cli.terminal import print_out, show_table
from rarebox.data.dataset import Sample
from rarebox.data.loading.load import load_dataset
from rarebox.detections import Detections
from rarebox.evaluation.metrics import evaluate
from rarebox.labelling.annotation import Box, rounded
from rarebox.labelling.statistics import count_matches

WARM_UP = 20  # images, after which corrections are counted
SCORED_AT = (10, 20, 40, 60)  # images
LATENCIES = ("update CPU s", "update s", "slowest update s")  # the first two are medians
TEST_IMAGES = 72  # a fixed random part of each task's


def linked(samples: list[Sample], folder: Path) -> dict[Path, Sample]:
    """Fill a new folder with links to the images, and return the true labels of each link."""
    shutil.rmtree(folder.parent, ignore_errors=True)
    folder.mkdir(parents=True)
    links = {folder / f"{number:05}{sample.path.suffix}": sample for number, sample in enumerate(samples)}
    for link, sample in links.items():
        link.symlink_to(sample.path)
    return links


def corrections(found: Detections, sample: Sample) -> int:
    """Return the boxes to draw and to delete. A proposal is right if it matches a box of its class at IoU 0.5."""
    proposed = [Box(label, rounded(box)) for box, _, label in found]
    actual = [Box(label, rounded(box)) for label, box, *_ in sample.objects()]
    matches = sum(
        count_matches(*([box for box in boxes if box.label == name] for boxes in (proposed, actual)))
        for name in set(sample.labels)
    )
    return len(proposed) + len(actual) - 2 * matches


def test_ap50(project: rarebox.Project, task: Task) -> float:
    """Score the proposing model on the test images, from which it learns nothing."""
    samples = task.test.samples
    test = replace(task.test, samples=random.Random(0).sample(samples, min(TEST_IMAGES, len(samples))))
    found = [project.assistant.model.detect(sample.path) for sample in test.samples]
    return evaluate(test, found, novel=()).to_dict()["all"]["AP50"]


def simulate(task: Task, order: str, images: int, seed: int, folder: Path) -> dict[str, object]:
    """Label some of a task's images in the suggested or in a random order."""
    samples = load_dataset(task.folder / "full.json", open_images=False).samples
    truth = linked(random.Random(seed).sample(samples, len(samples)), folder / "images")
    project, shuffled = rarebox.Project(folder / "images", folder / "project"), iter(truth)
    figures: dict[str, object] = {}
    costs, boxes, cpu, wall = [], [], [], []
    for number in range(1, images + 1):
        path = project.next_image() if order == "suggested" else next(shuffled)
        sample = truth[path]
        costs.append(corrections(project.propose(path), sample))
        boxes.append(len(sample.labels))
        project.assistant.model.prepare(path)  # as the page has, by the time that an image is labelled
        started = time.process_time(), time.perf_counter()
        project.set_boxes(path, sample.boxes, sample.labels)
        project.learn()
        cpu.append(time.process_time() - started[0])
        wall.append(time.perf_counter() - started[1])
        if number in SCORED_AT:
            figures[f"AP50 at {number}"] = test_ap50(project, task)
    if images > WARM_UP:
        figures["corrections %"] = 100 * sum(costs[WARM_UP:]) / sum(boxes[WARM_UP:])
    latencies = dict(zip(LATENCIES, (statistics.median(cpu), statistics.median(wall), max(wall)), strict=True))
    return figures | latencies | {"costs": costs, "boxes": boxes, "cpu": cpu}


@contextmanager
def page_server(images: Path, project: Path) -> Iterator[tuple[Callable, int]]:
    """Run the command, and yield a function that makes the page's requests, and the process's id."""
    command = [sys.executable, "-m", "rarebox", "label", images, "--out", project, "--no-browser", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            with httpx.Client(base_url=process.stdout.readline().strip() + "api/", timeout=60, trust_env=False) as page:
                yield lambda route, **body: page.post(route, json=body).raise_for_status().json(), process.pid
        finally:
            process.terminate()


def usage(pid: int) -> tuple[float, float]:
    """Return a process's CPU seconds so far, and its peak memory in GB. It needs Linux."""
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    peak = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    return sum(map(int, ticks)) / 100, int(peak) * 1024 / 1e9


def measure_page(task: Task, count: int, seconds: float, folder: Path) -> None:
    """Time the command as the page sees it, on `count` links to a task's images."""
    samples = load_dataset(task.folder / "full.json", open_images=False).samples
    truth = {link.name: sample for link, sample in linked((samples * count)[:count], folder / "images").items()}
    rows, mark = [], (time.perf_counter(), 0.0)
    with page_server(folder / "images", folder / "project") as (call, pid):

        def lap(title: str | None) -> None:
            nonlocal mark
            now = time.perf_counter(), usage(pid)[0]
            if title:
                rows.append([title, *(f"{after - before:.2f}" for before, after in zip(mark, now, strict=True))])
            mark = now

        def wait(condition: Callable[[dict], object]) -> None:
            while not condition(call("state", image=image)):
                time.sleep(0.2)

        names, image = {row["id"]: row["name"] for row in call("images")}, call("next")
        call("state", image=image)
        lap("from the command to the first image")
        wait(lambda state: state["model"]["searched"] >= 8)  # while the person looks and draws
        lap("then the model and eight images' features")
        for number, (label, xyxy, *_) in enumerate([*truth[names[image]].objects()][:5], 1):
            call("edit", title="", edits=[{"image": image, "add": [{"label": label, "xyxy": xyxy}]}])
            saved = time.perf_counter() - mark[0]
            wait(lambda state: state["image"]["isCurrent"] and state["image"]["proposals"] is not None)
            lap(f"box {number} (saved in {saved:.2f} s) to its proposals")
            time.sleep(2)
            lap(None)
        time.sleep(seconds)
        searched, peak = call("state")["model"]["searched"], usage(pid)[1]
    show_table([f"{count:,} images", "wall s", "CPU s"], rows)
    print_out(f"Peak memory: {peak:.2f} GB, with {searched:,} images searched.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["person", "page"])
    parser.add_argument("tasks", type=Path, nargs="+", help="tasks, or folders of tasks")
    parser.add_argument("--out", type=Path, required=True, help="keeps the figures, so that runs continue")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--orders", nargs="+", choices=["suggested", "random"], default=["suggested", "random"])
    parser.add_argument("--images", type=int, help="to label (60), or in the folder (10,000)")
    parser.add_argument("--seconds", type=float, default=600, help="for which the page is left searching")
    arguments = parser.parse_args()
    tasks, out = find_tasks(arguments.tasks), arguments.out.resolve()
    if arguments.what == "page":
        measure_page(tasks[0], arguments.images or 10_000, arguments.seconds, out / "page")
        return
    ledger = Ledger(out / "labelling.jsonl")
    for order in arguments.orders:
        for task in tasks:
            for seed in arguments.seeds:
                folder = out / f"{task.name}-{order}-{seed}"
                ledger.measure(order, task, seed, simulate, task, order, arguments.images or 60, seed, folder)
    ledger.show(("corrections %", *(f"AP50 at {number}" for number in SCORED_AT), *LATENCIES))


if __name__ == "__main__":
    main()
