"""`rarebox predict`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from rarebox.commands.load import as_loaded
from rarebox.data.records import Sample
from rarebox.data.sources import ListedImage, list_all
from rarebox.data.writers import write_labels
from rarebox.detections import Detections
from rarebox.errors import RareboxError
from rarebox.evaluation.results import RESULTS_FILE, ResultsWriter, write_results
from rarebox.files import StrPath, atomic_folder, flattened
from rarebox.inference import Model
from rarebox.outfolder import describe_files, earlier_result, write_receipt
from rarebox.output.naming import FreeNames
from rarebox.progress import log, track

DRAWN_FOLDER = "drawn"


@dataclass
class Prediction:
    """What `predict` wrote."""

    images: int = 0
    boxes: dict[str, int] = field(default_factory=dict)  # by class
    failures: list[str] = field(default_factory=list)  # why each unreadable file was left out


def as_sample(entry: ListedImage, found: Detections, size_wh: tuple[int, int]) -> Sample:
    plain = np.zeros(len(found), dtype=bool)
    return Sample(entry.path, entry.name, size_wh, found.boxes, found.labels, plain, plain, frozenset(found.classes))


class _Recorder:
    """Writes each result as it comes, so that memory stays constant."""

    def __init__(self, results: ResultsWriter, drawn: Path | None, category_ids: dict[str, int | str]) -> None:
        self.results, self.category_ids = results, category_ids
        self.names = drawn and FreeNames(drawn)
        self.summary = Prediction(boxes=Counter())

    def fail(self, error: RareboxError) -> None:
        log.warning(str(error))
        self.summary.failures.append(str(error))

    def add(self, entry: ListedImage, found: Detections) -> None:
        self.results.add(found, file_name=entry.name, image_id=entry.id, category_ids=self.category_ids)
        self.summary.images += 1
        self.summary.boxes.update(found.labels)  # type: ignore[arg-type]


def _detect(
    model: Model, entries: list[ListedImage], recorder: _Recorder, min_score: float | None, tile: int | None
) -> Iterator[Sample]:
    outcomes = model.attempt((entry.path for entry in entries), min_score=min_score, tile=tile)
    for outcome, entry in zip(track(outcomes, "Detecting", len(entries)), entries, strict=True):
        if isinstance(outcome, RareboxError):
            recorder.fail(outcome)
            continue
        found, image = outcome
        recorder.add(entry, found)
        if recorder.names:
            found.draw(image).save(recorder.names.path_for(entry.name, ".jpg"), quality=90)
        yield as_sample(entry, found, image.size)


def predict(
    model: StrPath | Model,
    *sources: StrPath | Sequence[StrPath],
    out: StrPath,
    min_score: float | None = None,
    draw: bool = True,
    format: Literal["coco", "yolo", "voc", "labelme", "cvat"] | None = None,
    tile: int | None = None,
    images: StrPath | None = None,
) -> Prediction:
    """Detect in images, folders and any DATA, and write `detections.json` and drawn pictures into the folder `out`.

    Boxes under the model's own thresholds are left out, unless `min_score` replaces those. With `format`, labels and
    copies of the images are written too. A file that cannot be read is listed in the result, and the rest go on.
    """
    listed, loaded = list_all(flattened(sources), images=images), as_loaded(model)
    description = {"model": loaded.card.digest, "images": describe_files(entry.path for entry in listed.entries)}
    description |= {"min_score": min_score, "draw": draw, "format": format, "tile": tile}  # type: ignore[dict-item]
    if (earlier := earlier_result(Path(out), description)) is not None:
        log.info(f"{out}: this run is finished already.")
        return Prediction(**earlier)
    with atomic_folder(Path(out)) as folder, write_results(folder / RESULTS_FILE) as results:
        recorder = _Recorder(results, folder / DRAWN_FOLDER if draw else None, listed.category_ids)
        samples = _detect(loaded, listed.entries, recorder, min_score, tile)
        if format:
            write_labels(samples, loaded.classes, format, folder)
        for _ in samples:
            pass
        summary = recorder.summary
        if not summary.images:
            raise RareboxError(f"No image could be read. {summary.failures[0]}")
        summary.boxes = dict(summary.boxes)
        write_receipt(folder, description, asdict(summary))
    return summary
