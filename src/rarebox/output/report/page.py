"""Rendering the HTML report."""

from functools import partial
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from rarebox.data.dataset import Dataset
from rarebox.errors import RareboxError
from rarebox.evaluation.bootstrap import Intervals
from rarebox.evaluation.error_analysis import ErrorAnalysis
from rarebox.evaluation.evaluator import EvalResult
from rarebox.evaluation.metrics import as_text
from rarebox.evaluation.per_class import MAX_DETECTIONS
from rarebox.files.atomic import atomic_file
from rarebox.output.report import pictures, tables

SIGNATURE = '<!doctype html>\n<html lang="en" data-rarebox-report>\n'


def require_replaceable(target: Path) -> None:
    """Refuse a path that holds anything but an earlier report."""
    if target.is_file():
        with target.open(encoding="utf-8", errors="replace") as file:
            if file.read(len(SIGNATURE)) in (SIGNATURE, ""):
                return
    if target.exists():
        raise RareboxError(f"{target}: is not an earlier report, and is left as it is. Choose another path.")


def write_report(
    target: Path, dataset: Dataset, data_name: str, result: EvalResult, before: EvalResult | None = None
) -> None:
    """Write the report of an evaluation, compared with `before` if that is given."""
    scores, metric, images = result.scores, result.scores.metric, len(dataset.samples)
    assert scores.operating
    min_score = scores.operating.summary(scores.precision)["best_threshold"] or 0.0  # for a file, which has none
    errors = ErrorAnalysis(result.paired, scores.operating.thresholds or dict.fromkeys(result.paired.names, min_score))
    (miss_count, misses), (fp_count, false_positives) = errors.worst_misses(), errors.worst_false_positives()
    folder = result.path if result.card and result.path and result.path.is_dir() else None
    estimates_before = None
    if before:
        intervals = Intervals(before.paired.by_class(), images, metric)
        estimates_before = partial(tables.estimates, before.scores, intervals)

    templates = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["figure"] = as_text
    page = templates.get_template("page.html").render(
        result=result,
        before=before,
        scores=scores,
        summary=scores.to_dict(),
        data_name=data_name,
        images=images,
        estimates=partial(tables.estimates, scores, Intervals(result.paired.by_class(), images, metric)),
        estimates_before=estimates_before,
        curve_points=tables.curve_points,
        f1_points=tables.f1_points,
        max_detections=MAX_DETECTIONS.get(metric),
        plotted=tables.plotted_classes(scores),
        min_score=min_score,
        confusion=tables.confusion(errors.label_pairs(), list(scores.precision)),
        misses=(miss_count, pictures.gallery(misses)),
        false_positives=(fp_count, pictures.gallery(false_positives)),
        training=pictures.training_plots(folder) if folder else [],
        geometry=pictures.geometry_plots(folder) if folder else [],
    )
    require_replaceable(target)
    with atomic_file(target) as draft:
        draft.write_text(SIGNATURE + page, encoding="utf-8", errors="backslashreplace")
