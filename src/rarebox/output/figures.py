"""A model's training curves and the paper's geometry plots, as matplotlib figures. N: classes plus background."""

import json
from collections import defaultdict
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from rarebox.config.model_card import GEOMETRY_FILE, LOG_FILE
from rarebox.drawing import legible
from rarebox.errors import RareboxError
from rarebox.files.atomic import StrPath

BLUE, ORANGE = "#2563a8", "#c8590a"
WIDTH_INCHES = 5.2
MAX_NAME_LENGTH = 22
MAX_CLASSES_WITH_VALUES = 8

Curves = dict[str, dict[int, float]]  # by name, then by step


@dataclass(frozen=True)
class Geometry:
    """What training measured of a model's classifier."""

    names: list[str]  # (N,) ending with the background
    centre_cosines: NDArray[np.float64]  # (N, N)
    feature_cosines: NDArray[np.float64]  # (N, N) a class's mean feature by row, a centre by column
    proposals_per_instance: NDArray[np.float64]  # (N - 1,)
    prior_margins: NDArray[np.float64]  # (N,)
    learned_margins: NDArray[np.float64]  # (N,)


@dataclass(frozen=True)
class StageLog:
    """The logged curves of one training stage."""

    name: str
    losses: Curves
    validation: Curves  # AP50 by group of classes


def read_geometry(model: StrPath) -> Geometry:
    """Read the `geometry.json` of a model folder."""
    path = Path(model, GEOMETRY_FILE)
    try:
        stored = json.loads(path.read_bytes())
        size = len(stored["names"])
        shapes = (size, size), (size, size), (size - 1,), (size,), (size,)
        arrays = (
            np.array(stored[field.name], dtype=float).reshape(shape)
            for field, shape in zip(fields(Geometry)[1:], shapes, strict=True)
        )
        return Geometry(list(map(str, stored["names"])), *arrays)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise RareboxError(f"{path}: cannot be read as a model's geometry: {error}.") from error


def read_log(model: StrPath) -> list[StageLog]:
    """Return the stages in order. Of a step that a resumed run repeated, the later record counts."""
    path = Path(model, LOG_FILE)
    stages: dict[str, StageLog] = {}
    try:
        for record in map(json.loads, filter(bytes.strip, path.read_bytes().splitlines())):
            name, step = str(record["stage"]), int(record["step"])
            stage = stages.setdefault(name, StageLog(name, defaultdict(dict), defaultdict(dict)))
            for loss, value in record.get("losses", {}).items():
                stage.losses[loss][step] = float(value)
            for group in ("base", "novel") if "val" in record else ():
                if (figure := record["val"][group]["AP50"]) is not None:
                    stage.validation[group][step] = float(figure)
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise RareboxError(f"{path}: cannot be read as a training log: {error}.") from error
    return list(stages.values())


def _axes(title: str, height: float) -> tuple[Figure, Axes]:
    # Not through pyplot, which would pick a display backend and keep every figure alive.
    figure = Figure(figsize=(WIDTH_INCHES, height), layout="constrained")
    figure.suptitle(title, fontsize=11, parse_math=False)
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9)
    return figure, axes


def _name_ticks(axis: Axis, names: list[str]) -> None:
    shown = [legible(name if len(name) <= MAX_NAME_LENGTH else name[: MAX_NAME_LENGTH - 1] + "…") for name in names]
    axis.set_ticks(range(len(names)), [text for text, _ in shown], parse_math=False)
    for label, (_, font) in zip(axis.get_ticklabels(), shown, strict=True):
        label.set_fontproperties(FontProperties(fname=font, size=min(9, 220 / len(names))))


def _cosine_matrix(title: str, names: list[str], cosines: NDArray[np.float64]) -> Figure:
    figure, axes = _axes(title, 4.7)
    picture = axes.imshow(cosines, cmap="RdBu_r", vmin=-1, vmax=1)
    figure.colorbar(picture, shrink=0.7).ax.tick_params(labelsize=8)
    _name_ticks(axes.xaxis, names)
    _name_ticks(axes.yaxis, names)
    axes.tick_params(axis="x", labelrotation=90)
    if len(names) <= MAX_CLASSES_WITH_VALUES:
        for row, column in np.argwhere(np.isfinite(cosines)):
            cosine = cosines[row, column]
            ink = "white" if abs(cosine) > 0.6 else "black"
            axes.text(column, row, f"{cosine:.2f}", ha="center", va="center", fontsize=7.5, color=ink)
    return figure


def _rows_of_classes(title: str, names: list[str]) -> tuple[Figure, Axes]:
    figure, axes = _axes(title, 1.4 + max(0.15 * len(names), min(0.3 * len(names), 3.3)))
    _name_ticks(axes.yaxis, names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(axis="x", alpha=0.3)
    axes.set_axisbelow(True)
    return figure, axes


def centre_cosines(geometry: Geometry) -> Figure:
    """Plot the cosine of each pair of class centres. In a simplex ETF all pairs are equal."""
    return _cosine_matrix("Cosines between class centres", geometry.names, geometry.centre_cosines)


def feature_cosines(geometry: Geometry) -> Figure:
    """Plot each class's mean feature against every centre. A well-learned class is nearest its own."""
    return _cosine_matrix("Mean features (rows) against centres", geometry.names, geometry.feature_cosines)


def proposals_per_instance(geometry: Geometry) -> Figure:
    """Plot how many foreground proposals one labelled box of each class gives to training."""
    figure, axes = _rows_of_classes("Proposals per instance", geometry.names[:-1])
    axes.barh(range(len(geometry.names) - 1), geometry.proposals_per_instance, color=BLUE, height=0.6)
    return figure


def margins(geometry: Geometry) -> Figure:
    """Plot each class's prior margin beside the one that distillation learned."""
    figure, axes = _rows_of_classes("Prior and learned margins", geometry.names)
    rows = np.arange(len(geometry.names))
    axes.barh(rows - 0.18, geometry.prior_margins, color=BLUE, height=0.36, label="prior")
    axes.barh(rows + 0.18, geometry.learned_margins, color=ORANGE, height=0.36, label="learned")
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    return figure


def _over_steps(title: str, curves: Curves, marker: str) -> tuple[Figure, Axes]:
    figure, axes = _axes(title, 3)
    for name, values in curves.items():
        steps = sorted(values)
        axes.plot(steps, [values[step] for step in steps], marker=marker if len(steps) > 1 else "o", label=name)
    axes.set_xlabel("step", fontsize=9)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.grid(alpha=0.3)
    for text in axes.legend(frameon=False, fontsize=9).get_texts():
        text.set_parse_math(False)
    return figure, axes


def loss_curves(stage: StageLog) -> Figure:
    """Plot a stage's losses against the step."""
    figure, axes = _over_steps(f"Losses: {stage.name}", stage.losses, marker="")
    axes.axhline(0, color="grey", linewidth=0.8)  # which brings 0 into view, so that a flat loss looks flat
    return figure


def validation_curves(stage: StageLog) -> Figure:
    """Plot a stage's base and novel validation AP50 against the step."""
    figure, axes = _over_steps(f"Validation AP50: {stage.name}", stage.validation, marker="o")
    axes.set_ylim(0, 102)
    return figure
