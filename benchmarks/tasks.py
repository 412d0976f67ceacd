"""Few-shot tasks as `rarebox split` writes them, and the figures that the benchmarks report."""

import argparse
import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import msgspec

import rarebox
from rarebox.cli.terminal import show_table
from rarebox.config.model_card import ModelCard
from rarebox.config.settings import Settings
from rarebox.data.dataset import Dataset
from rarebox.data.loading.load import load_dataset
from rarebox.detections import Detections
from rarebox.evaluation.evaluator import detect_all
from rarebox.evaluation.matching import f1_curve
from rarebox.evaluation.metrics import evaluate
from rarebox.evaluation.per_class import pair_by_class
from rarebox.model.detector import Detector
from rarebox.model.device import choose_device
from rarebox.model.serialization import load_detector
from rarebox.training.engine.checkpoints import CheckpointStore
from rarebox.training.engine.run import Run
from rarebox.training.frozen.feature_cache import cached_model
from rarebox.training.pipeline import init_model, run_stages
from rarebox.training.refiner import init_refiner, train_refiner
from rarebox.training.trainer import trainer_for

ACCURACY = ("bAP50", "nAP50", "bAP", "nAP")


@dataclass(frozen=True)
class Task:
    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def base(self) -> Path:
        return self.folder / "base.json"

    def shots(self, count: int, seed: int) -> Path:
        return self.folder / f"shots-{count}-seed{seed}.json"

    @cached_property
    def test(self) -> Dataset:
        return load_dataset(self.folder / "test.json", purpose="eval")

    @cached_property
    def novel(self) -> tuple[str, ...]:
        return load_dataset(min(self.folder.glob("shots-*.json")), open_images=False).classes

    def accuracy(self, found: list[Detections]) -> dict[str, float]:
        scores = evaluate(self.test, found, novel=self.novel).to_dict()
        by_group = {key: scores["base" if key[0] == "b" else "novel"][key[1:]] for key in ACCURACY}
        return by_group | {key: scores["all"][key] for key in ("AP50", "AP")}

    def f1(self, found: list[Detections], thresholds: dict[str, float]) -> dict[str, float]:
        """Return F1 at the model's thresholds and at the best single one, and their ratio in each group."""
        shipped = [one.filter(min_score=thresholds) for one in found]
        paired, figures = [pair_by_class(self.test, some, "coco", capped=False) for some in (found, shipped)], {}
        for key, group in (
            ("b", set(self.test.classes) - set(self.novel)),
            ("n", set(self.novel)),
            ("", set(thresholds)),
        ):
            curve, own = (f1_curve([one for name, one in some.items() if name in group])[1] for some in paired)
            reached, best = 100 * (own[-1] if len(own) else 0), 100 * curve.max(initial=0)
            figures |= {f"{key}F1": 100 * reached / max(best, 1e-9)} if key else {"F1": reached, "best F1": best}
        return figures

    def detect(self, card: ModelCard, detector: Detector) -> list[Detections]:
        """Return what `eval` would find, but keep the test images' features, since many models share them."""
        return detect_all(cached_model(card, detector), self.test)

    def train_and_score(self, dataset: Dataset, settings: Settings, store: CheckpointStore) -> dict[str, float]:
        """Run the product's stages, continuing from the checkpoints in the store, and score without saving a model."""
        (card, detector), run = init_model(dataset, settings), Run(settings.seed, choose_device(), store)
        card = init_refiner(card, detector)
        list(run_stages(trainer_for(detector.to(run.device), card, run), dataset, settings))
        if detector.refiner:
            train_refiner(detector.refiner, card, dataset.samples, run)
        return self.accuracy(self.detect(card, detector))

    def score(self, model: Path) -> dict[str, float]:
        card, detector = load_detector(model)
        found = self.detect(card, detector)
        return self.accuracy(found) | self.f1(found, card.thresholds)

    def score_unrefined(self, model: Path) -> dict[str, float]:
        card, detector = load_detector(model)
        card = replace(card, architecture=msgspec.structs.replace(card.architecture, refiner=None))
        return {f"unrefined {key}": value for key, value in self.accuracy(self.detect(card, detector)).items()}


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("tasks", type=Path, nargs="+", help="tasks, or folders of tasks")
    arguments.add_argument("--out", type=Path, required=True, help="keeps models and figures, so that runs continue")
    arguments.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    return arguments


def model_folder(task: Task, out: Path, seed: int, shots: int = 5, preset: str = "fast", effort: float = 1.0) -> Path:
    """Return where the model of base.json and that many shots is. Scripts share it if they have the same --out."""
    return out / f"{task.name}-{preset}-{effort:g}-{shots}-seed{seed}"


def train_once(task: Task, out: Path, seed: int, shots: int = 5, preset: str = "fast", effort: float = 1.0) -> Path:
    model = model_folder(task, out, seed, shots, preset, effort)
    data = [task.base, task.shots(shots, seed)] if shots else [task.base]
    rarebox.train(data, out=model, preset=preset, effort=effort, seed=seed)
    return model


def find_tasks(paths: list[Path]) -> list[Task]:
    return [
        Task(base.parent) for path in paths for base in sorted([*path.glob("base.json"), *path.glob("*/base.json")])
    ]


class Ledger:
    """The figures measured so far, a JSON line each. Several processes may add to it."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path

    def rows(self) -> list[dict]:
        return [json.loads(line) for line in self.path.read_text().splitlines()] if self.path.exists() else []

    def get(self, name: str, task: Task, seed: int) -> dict | None:
        return next((r for r in self.rows() if (r["name"], r["task"], r["seed"]) == (name, task.name, seed)), None)

    def add(self, name: str, task: Task, seed: int, figures: dict[str, float]) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps({"name": name, "task": task.name, "seed": seed} | figures) + "\n")

    def measure(self, name: str, task: Task, seed: int, function: Callable[..., dict], *arguments: object) -> dict:
        """Return the figures under that name, which the function measures if they are not there yet."""
        if self.get(name, task, seed) is None:
            self.add(name, task, seed, function(*arguments))
        return self.get(name, task, seed)

    def show(self, columns: tuple[str, ...], *, by_task: bool = True) -> None:
        """Print means over seeds with their standard deviation, of each task and of the mean over the tasks."""
        rows, table = self.rows(), []
        for name in dict.fromkeys(row["name"] for row in rows):
            own = [row for row in rows if row["name"] == name]
            tasks = sorted({row["task"] for row in own})
            for group in [*([task] for task in tasks if by_task and len(tasks) > 1), tasks]:
                seeds = set.intersection(*({r["seed"] for r in own if r["task"] == task} for task in group))
                by_seed = [[r for r in own if r["task"] in group and r["seed"] == seed] for seed in seeds]
                title = group[0] if len(group) == 1 else f"mean of {len(group)}"
                table.append([name, title, len(seeds), *(_summary(by_seed, column) for column in columns)])
        show_table(["run", "task", "seeds", *columns], table)


def _summary(by_seed: list[list[dict]], column: str) -> str:
    if not by_seed or any(row.get(column) is None for rows in by_seed for row in rows):
        return "–"
    means = [statistics.mean(row[column] for row in rows) for rows in by_seed]
    return f"{statistics.mean(means):.1f}" + (f" ± {statistics.stdev(means):.1f}" if len(means) > 1 else "")
