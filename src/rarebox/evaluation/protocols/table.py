"""A benchmark's runs as mean and spread over seeds, beside the published figures."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from statistics import mean, stdev
from typing import Any

from rarebox.evaluation.metrics import APValues
from rarebox.evaluation.protocols import voc
from rarebox.evaluation.protocols.published import PROTOCOLS, published

# Each protocol's columns, and where `Metrics.to_dict` has them.
COLUMNS = {
    "voc": {"nAP50": ("novel", "AP50"), "bAP50": ("base", "AP50"), "AP50": ("all", "AP50")},
    "coco": {"nAP": ("novel", "AP"), "bAP": ("base", "AP"), "AP": ("all", "AP")},
    "lvis": {"AP": ("all", "AP"), **{key: ("frequencies", key) for key in ("APr", "APc", "APf")}},
}


@dataclass(frozen=True)
class RunResult:
    """The metrics of one method in one setting."""

    split: int | None
    shots: int | None
    seed: int
    method: str
    scores: dict[str, Any]  # as `Metrics.to_dict` gives them


@dataclass(frozen=True)
class ResultRow:
    """One method in one setting. A row with no seeds was not run, and has published figures only."""

    split: int | None
    shots: int | None
    method: str
    seeds: list[int]
    mean: APValues
    spread: APValues  # the sample standard deviation over seeds, which takes two
    published: dict[str, float]
    published_protocol: str | None  # the shots and runs that those figures come from


def _over(values: Sequence[float | None], min_n: int, statistic: Any) -> float | None:
    return None if len(values) < min_n or None in values else statistic(values)


def summarise(protocol: str, runs: Sequence[RunResult]) -> list[ResultRow]:
    """Return each setting's rows. Where all fifteen of VOC were run, their mean follows, with no split and shots."""
    columns = COLUMNS[protocol]
    settings: dict[tuple[int | None, int | None], list[RunResult]] = defaultdict(list)
    for run in runs:
        settings[run.split, run.shots].append(run)
    standard = list(product(voc.NOVEL, voc.SHOTS))
    if all(setting in settings for setting in standard):
        settings[None, None] = [run for setting in standard for run in settings[setting]]

    rows = []
    for (split, shots), own in settings.items():
        others = published(protocol, split, shots)
        for method in dict.fromkeys([*(run.method for run in own), *others]):
            by_seed = defaultdict(list)
            for run in own:
                if run.method == method:
                    by_seed[run.seed].append(run.scores)
            values = {
                column: [_over([scores[group][key] for scores in of_seed], 1, mean) for of_seed in by_seed.values()]
                for column, (group, key) in columns.items()
            }
            means = {column: _over(of_column, 1, mean) for column, of_column in values.items()}
            spreads = {column: _over(of_column, 2, stdev) for column, of_column in values.items()}
            theirs = (others[method], PROTOCOLS[method]) if method in others else ({}, None)
            rows.append(ResultRow(split, shots, method, list(by_seed), means, spreads, *theirs))
    return rows
