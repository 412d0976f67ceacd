"""`rarebox eval`: score a model or a detections file on labelled images."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from rarebox.commands.load import load
from rarebox.config.choices import Metric
from rarebox.config.model_card import CARD_FILE
from rarebox.data.class_names import resolve_names
from rarebox.data.dataset import Dataset
from rarebox.data.loading.discover import existing_path
from rarebox.data.loading.load import load_dataset
from rarebox.data.loading.problems import log_problems
from rarebox.errors import RareboxError
from rarebox.evaluation.coco_results import RESULTS_FILE, read_results
from rarebox.evaluation.evaluator import EvalResult, Predictor, detect_all, evaluate_model
from rarebox.evaluation.metrics import Metrics, as_text, require_metric
from rarebox.evaluation.per_class import MAX_DETECTIONS
from rarebox.files.atomic import StrPath, remove_drafts, require_writable
from rarebox.progress import log


@dataclass(frozen=True)
class _Subject:
    """What is scored: a model, or else the detections file at the path."""

    path: Path | None
    model: Predictor | None

    @classmethod
    def open(cls, given: StrPath | Predictor) -> "_Subject":
        if isinstance(given, Predictor):
            return cls(None, given)
        path = existing_path(given)
        if (path / RESULTS_FILE).is_file() and not (path / CARD_FILE).exists():
            return cls(path / RESULTS_FILE, None)
        return cls(path, load(path) if path.is_dir() or path.suffix.lower() == ".onnx" else None)

    def score(self, dataset: Dataset, novel: Collection[str] | None, metric: Metric) -> EvalResult:
        found = detect_all(self.model, dataset) if self.model else read_results(Path(self.path or ""), dataset)
        card = self.model.card if self.model else None
        return evaluate_model(dataset, found, path=self.path, card=card, novel=novel, metric=metric)


def _novel_classes(given: Collection[str] | None, model: Predictor | None, dataset: Dataset) -> list[str] | None:
    if given is not None:
        known = {*dataset.classes, *dataset.category_ids, *(model.card.classes if model else ())}
        names = list(resolve_names([given] if isinstance(given, str) else given, known).values())
        if unknown := [name for name in names if name not in known]:
            some = ", ".join(dataset.classes[:30]) + (" and more" if dataset.classes[30:] else "")
            raise RareboxError(f"--novel {unknown[0]}: there is no such class. The data has: {some}.")
        return names
    if dataset.frequencies:
        return [name for name, frequency in dataset.frequencies.items() if frequency == "r"]
    return None if model is None else [*model.card.novel, *_untrained(model, dataset)]


def _untrained(model: Predictor, dataset: Dataset) -> list[str]:
    return [name for name in dataset.classes if name not in model.card.counts]


def eval(
    model_or_detections: StrPath | Predictor,
    data: StrPath,
    *,
    metric: Metric = "coco",
    novel: Collection[str] | None = None,
    images: StrPath | None = None,
    report: StrPath | None = None,
    compare: StrPath | Predictor | None = None,
) -> Metrics:
    """Score a model (a folder, an ONNX file or a loaded one) or a detections file on labelled data.

    `novel` overrules which classes count as novel. `report` is an HTML page to write. `compare` is an earlier model or
    detections file, whose scores come back as `before`.
    """
    if report is not None:
        from rarebox.output.report import page  # only here, for the time that matplotlib takes to load

        page.require_replaceable(Path(report))
        require_writable(Path(report))
        remove_drafts(Path(report))
    subject = _Subject.open(model_or_detections)
    earlier = None if compare is None else _Subject.open(compare)
    dataset = load_dataset(
        data,
        images=images,
        purpose="eval",
        open_images=bool(subject.model or (earlier and earlier.model)),
        known_classes=subject.model.card.classes if subject.model else (),
    )
    log_problems(dataset)
    if not dataset.classes:
        raise RareboxError(f"{data}: has no boxes, so there is nothing to score against.")
    require_metric(dataset, metric)
    novel = _novel_classes(novel, subject.model, dataset)
    if subject.model and (untrained := _untrained(subject.model, dataset)):
        log.warning(f"The model does not know these classes of the data, which score 0: {', '.join(untrained)}.")

    result = subject.score(dataset, novel, metric)
    before = earlier.score(dataset, novel, metric) if earlier else None
    for scored, whose in ((result, "the model's"), (before, "the earlier model's")):
        if scored and (shared := scored.scores.shared_images):
            log.warning(
                f"{len(shared)} of the {len(dataset.samples)} images, such as {shared[0]}, "
                f"were in {whose} training data, so its scores flatter it."
            )
    if uncapped := result.scores.uncapped:
        name = next(iter(uncapped))
        capped, whole = (as_text(values["AP50"]) for values in (result.scores.mean([name]), uncapped[name]))
        log.warning(
            f"The {metric.upper()} metric scores only {MAX_DETECTIONS[metric]} detections in an image, which lowers "
            f"the AP of {', '.join(uncapped)}. With every detection, the AP50 of {name} is {whole}, not {capped}."
        )
    if report is not None:
        page.write_report(Path(report), dataset, existing_path(data).name, result, before)
        log.info(f"The report is {report}")
    return replace(result.scores, before=before.scores if before else None)
