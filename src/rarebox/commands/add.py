"""`rarebox add`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rarebox.commands.findings import report_findings, why_not_found
from rarebox.config.model_card import digests_of, read_card
from rarebox.config.out_dir import fingerprint_run, model_out, require_apart
from rarebox.config.settings import settings_from
from rarebox.data.loading.training_data import load_training_data, load_validation_data
from rarebox.errors import RareboxError
from rarebox.files.atomic import StrPath, flattened


@dataclass(frozen=True)
class Learned:
    """What `add` learned of one class."""

    boxes: int  # given now
    earlier_boxes: int  # 0 for a new class
    nearest: str | None  # the earlier class that it is most likely to be confused with
    total_boxes: int  # a box that the model had already counts once
    failure: str | None  # if the model finds none of these boxes, the likely cause


@dataclass(frozen=True)
class Added:
    """What `add` learned. `rarebox.load(added.model)` opens the result."""

    model: Path
    classes: dict[str, Learned]
    corrections: int  # images without boxes
    rejections: int  # suggested boxes that a person deleted

    def __fspath__(self) -> str:
        return str(self.model)


def add(
    model: StrPath,
    *data: StrPath | Sequence[StrPath],
    out: StrPath,
    val: StrPath | None = None,
    images: StrPath | None = None,
    effort: float = 1.0,
    seed: int = 0,
    overwrite: bool = False,
) -> Added:
    """Save as `out` a model that also knows the classes in the data. `model` and its training images are not touched.

    The data may also give more boxes to a known class. An image without boxes corrects the false alarms on it.
    `val` is held-out data, to be scored and to choose the thresholds by.
    """
    settings_from({"effort": effort, "seed": seed}, "add")
    model, out = Path(model), Path(out)
    card = read_card(model)
    require_apart(model, out, overwrite)
    dataset = load_training_data(data, images, card.classes)
    corrections = sum(not sample.labels and bool(sample.labelled) for sample in dataset.samples)
    rejections = sum(len(sample.rejected) for sample in dataset.samples)
    # An image whose boxes were all dropped as faulty is no correction: its objects are still there.
    if not dataset.classes and (not corrections + rejections or any(problem.lost for problem in dataset.problems)):
        raise RareboxError(
            f"{', '.join(map(str, flattened(data)))}: no usable box or image, so there is nothing to add."
        )
    classes, seen = [*card.classes, *dataset.classes], [*card.image_digests, *digests_of(dataset)]
    held_out = None if val is None else load_validation_data(val, images, classes, seen)
    fingerprint = fingerprint_run({"model": card.digest, "effort": effort, "seed": seed}, data=dataset, val=held_out)
    with model_out(out, fingerprint, overwrite=overwrite) as folder:
        if folder is not None:
            from rarebox.training.incremental.learner import add_to_model  # bad input is refused before torch is loaded

            add_to_model(model, dataset, held_out, folder, fingerprint)
    new = read_card(out)
    report_findings(new, dataset.classes, effort)
    learned = {
        name: Learned(
            count, card.counts.get(name, 0), new.nearest.get(name), new.counts[name], why_not_found(new, name, effort)
        )
        for name, count in dataset.box_counts().items()
    }
    return Added(out, learned, corrections, rejections)
