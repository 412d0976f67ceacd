"""`rarebox eval` and `rarebox benchmark`."""

import json as json_format
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

import rarebox
from rarebox.cli.options import Flag, Overwrite, Several
from rarebox.cli.terminal import print_out, show_table
from rarebox.config.choices import Benchmark, LvisVersion, Metric
from rarebox.config.presets import PresetName

if TYPE_CHECKING:
    from rarebox.evaluation.metrics import Metrics
    from rarebox.evaluation.protocols.table import ResultRow


def _show_operating_points(scores: "Metrics", summary: dict[str, Any]) -> None:
    from rarebox.evaluation.metrics import as_text

    if scores.operating is None:
        return
    decimals = {
        "threshold": 2,
        "precision": 1,
        "recall": 1,
        "F1": 1,
        "count_error": 2,
        "best_threshold": 2,
        "best_F1": 1,
    }
    groups = [group for group in ("base", "novel", "all") if summary["f1_by_score"][group]]

    def row(name: str, values: dict[str, float | None]) -> list[str]:
        return [name, *(as_text(values[key], places) for key, places in decimals.items())]

    print_out("")
    print_out("At the model's thresholds:" if scores.operating.thresholds else "With every box of the file:")
    by_class = [row(name, summary["classes"][name]) for name in scores.precision]
    header = ["class", *(key.replace("_", " ") for key in decimals)]
    show_table(header, [*by_class, [], *(row(group, summary[group]) for group in groups)])
    print_out("")
    tenths = {key: values[1::2] for key, values in summary["f1_by_score"].items() if values}
    show_table(["F1 at", *map(str, tenths["score"])], [[group, *map(as_text, tenths[group])] for group in groups])


def show_scores(scores: "Metrics") -> None:
    """Print a table of metrics by class and by group."""
    from rarebox.evaluation.metrics import THRESHOLDS_OF, as_text

    def cells_of(classes: list[str]) -> list[object]:
        now = scores.mean(classes)
        cells = [sum(scores.box_counts[name] for name in classes), *map(as_text, now.values())]
        if scores.before:
            old, new = scores.before.mean(classes)["AP50"], now["AP50"]
            cells += [as_text(old), as_text(None) if old is None or new is None else f"{new - old:+.1f}"]
        return cells

    groups, summary = scores.groups, scores.to_dict()
    rows = [[name + " (novel)" * (name in (scores.novel or ())), *cells_of([name])] for name in groups["all"]]
    means = [[group, *cells_of(groups[group])] for group in ("base", "novel", "all") if groups[group]]
    compared = ["AP50 before", "change"] if scores.before else []
    show_table(["class", "boxes", *THRESHOLDS_OF, *compared], [*rows, [], *means])
    for section, title in (("sizes", "By object size"), ("frequencies", "By class frequency")):
        if section in summary:
            print_out(f"{title}: " + ", ".join(f"{key} {as_text(value)}" for key, value in summary[section].items()))
    if scores.uncapped:
        lowered = ", ".join(f"{name} {as_text(values['AP50'])}" for name, values in scores.uncapped.items())
        print_out(f"The metric's limit of detections in an image lowers AP. AP50 without it: {lowered}")
    _show_operating_points(scores, summary)
    if len(scores.precision) < len(scores.box_counts):
        print_out(f"{as_text(None)} means not measured: the data has no such box, and the means leave it out.")
    if scores.novel is None:
        print_out("Name the novel classes with --novel for base and novel means.")
    if scores.shared_images:
        print_out(f"Images that were also in the training data, and flatter these scores: {len(scores.shared_images)}")


def eval(
    model_or_detections: Path,
    data: Path,
    /,
    *,
    metric: Metric = "coco",
    novel: Annotated[list[str] | None, Several] = None,
    images: Path | None = None,
    json: Flag = False,
    report: Path | None = None,
    compare: Path | None = None,
) -> None:
    """Score a model or a detections file on labelled images.

    Args:
        model_or_detections: A model folder, an ONNX file or a detections file.
        data: An annotation file or a folder. Of a folder with splits, test is taken, or else validation.
        metric: The rules of scoring.
        novel: The classes to average as novel. By default, those that the model was trained on with few boxes.
        images: The folder of the images, if they are elsewhere.
        json: Print the scores as JSON.
        report: Also write an HTML page with intervals, curves and the worst mistakes.
        compare: An earlier model or detections file, for the scores before and after.
    """
    scores = rarebox.eval(
        model_or_detections, data, metric=metric, novel=novel, images=images, report=report, compare=compare
    )
    if json:
        print(json_format.dumps(scores.to_dict(), indent=1))
    else:
        show_scores(scores)


def _show_rows(rows: list["ResultRow"]) -> None:
    from rarebox.evaluation.metrics import as_text

    columns = list(rows[0].mean)
    published = [column for column in columns if any(column in row.published for row in rows)]
    settings = [name for name in ("split", "shots") if getattr(rows[0], name)]
    table: list[list[object]] = []
    for row in rows:
        spreads = {column: "" if value is None else f" ± {value:.1f}" for column, value in row.spread.items()}
        table.append(
            [
                row.method,
                *(getattr(row, name) or "mean" for name in settings),
                len(row.seeds) or "not run",
                *(as_text(row.mean[column]) + spreads[column] for column in columns),
                *(as_text(row.published.get(column)) for column in published),
            ]
        )
    show_table(["method", *settings, "seeds", *columns, *(f"published {column}" for column in published)], table)
    print_out("± is the standard deviation over seeds.")
    if published:
        print_out("Published figures were measured by others, with their own detectors, and not with this package.")
        for method, protocol in {row.method: row.published_protocol for row in rows if row.published}.items():
            print_out(f"  {method}: {protocol}")


def benchmark(
    protocol: Benchmark,
    root: Path,
    /,
    *,
    out: Path,
    split: Annotated[tuple[int, ...], Several, Parameter(show_default=False)] = (),
    shots: Annotated[tuple[int, ...], Several, Parameter(show_default=False)] = (),
    seeds: Annotated[tuple[int, ...] | None, Several] = None,
    method: Annotated[tuple[str, ...] | None, Several] = None,
    preset: PresetName | None = None,
    backbone: str | None = None,
    image_size: int | None = None,
    effort: float | None = None,
    config: Path | None = None,
    lvis_version: LvisVersion | None = None,
    overwrite: Overwrite = False,
    json: Flag = False,
) -> None:
    """Train and score on a standard few-shot benchmark.

    Args:
        protocol: The benchmark.
        root: The folder that holds VOC2007, VOC2012 and vocsplit; coco and cocosplit; or coco and lvis.
        out: The folder for the runs. The same command again continues where it stopped.
        split: VOC's splits of the classes. By default, the first.
        shots: Boxes for each novel class. By default, every count of the protocol.
        seeds: Each picks the standard shot files of that number, and seeds training. By default, 0.
        method: The methods to compare. By default, digeo.
        preset: The detector. By default, fast. With paper, the protocol's published schedule applies.
        backbone: A timm model in place of the preset's.
        image_size: The long side of the images, in pixels.
        effort: Multiplies the length of the training. By default, 1.
        config: A TOML file of settings, which win over the published ones. An option here wins over the file.
        lvis_version: By default, the newest that is there.
        json: Print the table as JSON.
    """
    rows = rarebox.benchmark(
        protocol,
        root,
        out=out,
        split=split,
        shots=shots,
        seeds=seeds,
        method=method,
        preset=preset,
        backbone=backbone,
        image_size=image_size,
        effort=effort,
        config=config,
        lvis_version=lvis_version,
        overwrite=overwrite,
    )
    if json:
        print(json_format.dumps(list(map(asdict, rows)), indent=1))
    else:
        _show_rows(rows)
