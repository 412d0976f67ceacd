"""`rarebox benchmark`: train and score on the standard few-shot protocols."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

from rarebox.commands.load import load
from rarebox.commands.train import train
from rarebox.config.choices import Benchmark, LvisVersion
from rarebox.config.methods import stages_of
from rarebox.config.out_dir import holds_run
from rarebox.config.settings import read_config, settings_from
from rarebox.data.dataset import Sample
from rarebox.data.formats import coco as coco_format
from rarebox.data.loading.discover import existing_path
from rarebox.errors import RareboxError
from rarebox.evaluation.evaluator import detect_all, evaluate_model
from rarebox.evaluation.protocols import coco, lvis, voc
from rarebox.evaluation.protocols.common import BenchmarkSetting, Plan
from rarebox.evaluation.protocols.table import COLUMNS, ResultRow, RunResult, summarise
from rarebox.files.atomic import StrPath, atomic_file
from rarebox.files.parsing import read_json
from rarebox.progress import log

T = TypeVar("T", int, str)

MARKER_FILE = "benchmark.json"


def _several(values: T | Iterable[T]) -> list[T]:
    return list(dict.fromkeys(values if isinstance(values, Iterable) and not isinstance(values, str) else [values]))


def _write_json(path: Path, content: object) -> None:
    with atomic_file(path) as draft:
        draft.write_text(json.dumps(content, indent=1))


def _require_own(out: Path, marker: dict[str, dict[str, Any]]) -> None:
    """Refuse a folder unless it is unused or holds this benchmark. The recipe may change until a run has begun."""
    stored = read_json(out / MARKER_FILE) if (out / MARKER_FILE).is_file() else None
    for key in ("data", "recipe") if any(out.glob("runs/*/*/*")) else ("data",):
        holds_run(out, stored.get(key) if isinstance(stored, dict) else None, marker[key], "a benchmark")


def _write_source(path: Path, samples: Sequence[Sample]) -> None:
    classes = sorted({label for sample in samples for label in sample.labels})
    located = (replace(sample, name=sample.path.as_posix()) for sample in samples)
    with atomic_file(path) as draft:
        coco_format.write(draft, located, {name: number for number, name in enumerate(classes, 1)})


def _run(plan: Plan, task: BenchmarkSetting, method: str, out: Path, recipe: dict[str, Any]) -> RunResult:
    folder = out / "runs" / f"{task.name}-{method}"
    if not (folder / "scores.json").exists():
        sources = [out / "data" / name for name in task.sources]
        for path in sources:
            if not path.exists():
                _write_source(path, task.sources[path.name]())
        config = {**(task.settings if recipe["preset"] == "paper" else {}), **recipe["config"]}
        arguments: dict[str, Any] = recipe | {"config": config, "method": method, "seed": task.seed}
        train(*sources, out=folder / "model", **arguments)
        found = detect_all(load(folder / "model"), plan.test)
        result = evaluate_model(plan.test, found, path=None, card=None, novel=task.novel, metric=plan.metric)
        _write_json(folder / "scores.json", result.scores.to_dict())
    return RunResult(task.split, task.shots, task.seed, method, read_json(folder / "scores.json"))


def benchmark(
    protocol: Benchmark,
    root: StrPath,
    *,
    out: StrPath,
    split: int | Iterable[int] = (),
    shots: int | Iterable[int] = (),
    seeds: int | Iterable[int] = 0,
    method: str | Iterable[str] = "digeo",
    preset: str = "fast",
    backbone: str | None = None,
    image_size: int | None = None,
    effort: float = 1.0,
    config: StrPath | Mapping[str, Any] | None = None,
    lvis_version: LvisVersion | None = None,
) -> list[ResultRow]:
    """Run every split, shot count, seed and method asked for, and return mean and spread over the seeds.

    By default that is VOC's first split and all the protocol's shot counts. Runs that `out` holds are not repeated.
    """
    if protocol not in COLUMNS:
        raise RareboxError(f"No benchmark is named {protocol!r}. Choose from: {', '.join(COLUMNS)}.")
    splits, shot_counts, seed_list, methods = _several(split), _several(shots), _several(seeds), _several(method)
    if not seed_list or min(seed_list) < 0 or min(shot_counts, default=1) < 1:
        raise RareboxError("--seeds takes numbers from 0, and --shots numbers from 1.")
    if not methods:
        raise RareboxError("--method takes the names of methods, such as digeo or tfa.")
    overrides = read_config(config)
    for name in methods:
        stages_of(settings_from(overrides | {"preset": preset, "method": name}, "benchmark"))
    root, out = existing_path(root), Path(out)
    version = (lvis_version or lvis.version_in(root)) if protocol == "lvis" else None
    recipe = {"preset": preset, "backbone": backbone, "image_size": image_size, "effort": effort, "config": overrides}
    data = {"protocol": protocol, "root": str(root), "version": version}
    marker = json.loads(json.dumps({"data": data, "recipe": recipe}, default=str))
    _require_own(out, marker)

    asked = root, splits, shot_counts, seed_list
    plan = lvis.plan(*asked, version) if version else {"voc": voc.plan, "coco": coco.plan}[protocol](*asked)
    _write_json(out / MARKER_FILE, marker)
    runs = []
    for number, (task, name) in enumerate(product(plan.tasks, methods), 1):
        log.info(f"Run {number} of {len(plan.tasks) * len(methods)}: {task.name}, {name}")
        runs.append(_run(plan, task, name, out, recipe))
    return summarise(protocol, runs)
