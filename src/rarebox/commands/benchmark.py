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
from rarebox.config.out_dir import holds_run, model_files
from rarebox.config.settings import read_config, settings_from
from rarebox.data.dataset import Sample
from rarebox.data.formats import coco as coco_format
from rarebox.data.loading.discover import existing_path
from rarebox.errors import RareboxError
from rarebox.evaluation.evaluator import detect_all, evaluate_model
from rarebox.evaluation.protocols import coco, lvis, voc
from rarebox.evaluation.protocols.common import BenchmarkSetting, Plan
from rarebox.evaluation.protocols.table import COLUMNS, ResultRow, RunResult, summarise
from rarebox.files.atomic import StrPath, atomic_file, require_writable
from rarebox.files.parsing import read_json
from rarebox.files.staging import STAGING, discard_staging, finish_publishing, publish
from rarebox.progress import log

T = TypeVar("T", int, str)

MARKER_FILE = "benchmark.json"


def _several(values: T | Iterable[T]) -> list[T]:
    return list(dict.fromkeys(values if isinstance(values, Iterable) and not isinstance(values, str) else [values]))


def _write_json(path: Path, content: object) -> None:
    with atomic_file(path) as draft:
        draft.write_text(json.dumps(content, indent=1))


def _holds_benchmark(folder: Path, marker: dict[str, dict[str, Any]], overwrite: bool) -> bool:
    """Apply the rule for --out. The recipe may change until a run has begun."""
    stored = read_json(folder / MARKER_FILE) if (folder / MARKER_FILE).is_file() else None
    return all(
        holds_run(
            folder,
            stored.get(key) if isinstance(stored, dict) else None,
            marker[key],
            "a benchmark",
            overwrite=overwrite,
        )
        for key in (("data", "recipe") if any(folder.glob("runs/*/*/*")) else ("data",))
    )


def _benchmark_files(folder: Path) -> list[Path]:
    """Return the training data, scores and models that `benchmark` wrote in a folder."""
    patterns = "data/*base.json", "data/train.json", "data/*shot-seed*.json", "runs/*seed*/scores.json"
    models = (path for model in folder.glob("runs/*seed*/model") for path in model_files(model))
    return [*(path for pattern in patterns for path in folder.glob(pattern)), *models]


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
        published = dict(task.settings) if recipe["preset"] == "paper" else {}
        if method != "tfa" or "steps" in recipe["config"]:  # a schedule of the user's own replaces all of FsDet's
            published.pop("tuning_steps", None)
        arguments: dict[str, Any] = recipe | {
            "config": published | recipe["config"],
            "method": method,
            "seed": task.seed,
        }
        train(*sources, out=folder / "model", **arguments)
        found = detect_all(model := load(folder / "model"), plan.test)
        result = evaluate_model(plan.test, found, path=None, card=model.card, novel=task.novel, metric=plan.metric)
        _write_json(folder / "scores.json", result.scores.to_dict())
    return RunResult(task.split, task.shots, task.seed, method, read_json(folder / "scores.json"))


def benchmark(
    protocol: Benchmark,
    root: StrPath,
    *,
    out: StrPath,
    split: int | Iterable[int] = (),
    shots: int | Iterable[int] = (),
    seeds: int | Iterable[int] | None = None,
    method: str | Iterable[str] | None = None,
    preset: str | None = None,
    backbone: str | None = None,
    image_size: int | None = None,
    effort: float | None = None,
    config: StrPath | Mapping[str, Any] | None = None,
    lvis_version: LvisVersion | None = None,
    overwrite: bool = False,
) -> list[ResultRow]:
    """Run every split, shot count, seed and method asked for, and return mean and spread over the seeds.

    By default that is VOC's first split and all the protocol's shot counts. Runs that `out` holds are not repeated.
    As in `train`, an argument that is given wins over `config`.
    """
    if protocol not in COLUMNS:
        raise RareboxError(f"No benchmark is named {protocol!r}. Choose from: {', '.join(COLUMNS)}.")
    given = {"preset": preset, "backbone": backbone and str(backbone), "image_size": image_size, "effort": effort}
    overrides = read_config(config) | {key: value for key, value in given.items() if value is not None}
    chosen, splits, shot_counts = settings_from(overrides, "benchmark"), _several(split), _several(shots)
    seed_list = _several(chosen.seed if seeds is None else seeds)
    methods: list[str] = _several(chosen.method if method is None else method)
    if not seed_list or min(seed_list) < 0 or min(shot_counts, default=1) < 1:
        raise RareboxError("--seeds takes numbers from 0, and --shots numbers from 1.")
    if not methods:
        raise RareboxError("--method takes the names of methods, such as digeo or tfa.")
    for name in methods:
        stages_of(settings_from(overrides | {"method": name}, "benchmark"))
    root, out = existing_path(root), Path(out)
    version = (lvis_version or lvis.version_in(root)) if protocol == "lvis" else None
    recipe = {key: overrides.get(key) for key in given} | {"preset": chosen.preset, "effort": chosen.effort}
    recipe["config"] = {key: value for key, value in overrides.items() if key not in (*given, "method", "seed")}
    data = {"protocol": protocol, "root": str(root), "version": version}
    marker = json.loads(json.dumps({"data": data, "recipe": recipe}, default=str))
    finish_publishing(out)
    # Another benchmark stays whole until all the runs of this one are done.
    folder = out if _holds_benchmark(out, marker, overwrite) or not (out / MARKER_FILE).is_file() else out / STAGING
    if folder != out and not _holds_benchmark(folder, marker, overwrite):
        discard_staging(out)
    require_writable(out)

    asked = root, splits, shot_counts, seed_list
    plan = lvis.plan(*asked, version) if version else {"voc": voc.plan, "coco": coco.plan}[protocol](*asked)
    _write_json(folder / MARKER_FILE, marker)
    runs = []
    for number, (task, name) in enumerate(product(plan.tasks, methods), 1):
        log.info(f"Run {number} of {len(plan.tasks) * len(methods)}: {task.name}, {name}")
        runs.append(_run(plan, task, name, folder, recipe))
    if folder != out:
        publish(out, _benchmark_files(out))
    return summarise(protocol, runs)
