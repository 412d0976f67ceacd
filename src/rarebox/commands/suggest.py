"""`rarebox suggest`."""

import heapq
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np

from rarebox.commands.load import as_loaded
from rarebox.config.out_dir import OutDir, fingerprint_files, fingerprint_run
from rarebox.data.class_names import resolve_names
from rarebox.data.dataset import Dataset, Sample
from rarebox.data.formats.write import write_labels
from rarebox.data.loading.discover import discover
from rarebox.data.loading.load import read_dataset, read_held_out
from rarebox.data.loading.media_list import ListedImage, list_all
from rarebox.data.splits import HELD_OUT
from rarebox.data.walk import is_image
from rarebox.detections import Detections
from rarebox.errors import RareboxError
from rarebox.evaluation.coco_results import RESULTS_FILE, write_results
from rarebox.evaluation.matching import box_iou
from rarebox.files.atomic import StrPath, flattened
from rarebox.inference.predictor import Model
from rarebox.output.contact_sheet import MAX_CELLS, Cell, contact_sheet
from rarebox.progress import log, track

COVERED_IOU = 0.4
MIN_SCORE = 0.05
SHEET_FILE = "sheet.jpg"


@dataclass(frozen=True)
class Suggestion:
    """A likely object that no label covers."""

    image: str  # its path
    label: str
    box: list[float]
    score: float


def _load(model: StrPath | Model) -> Model:
    if isinstance(model, Model) or not Path(model).is_dir():
        return as_loaded(model)
    from rarebox.model.serialization import load_detector
    from rarebox.training.frozen.feature_cache import cached_model

    return cached_model(*load_detector(Path(model)))


def _wanted(model: Model, classes: str | Collection[str] | None) -> list[str]:
    if not classes:
        if not model.card.novel:
            raise RareboxError("The model has no novel class. Name the classes to look for with --classes.")
        return model.card.novel
    names = list(resolve_names([classes] if isinstance(classes, str) else classes, model.classes).values())
    if unknown := [name for name in names if name not in model.classes]:
        raise RareboxError(f"The model has no class {unknown[0]!r}. It has: {', '.join(model.classes)}.")
    return names


def _labels(sources: list[StrPath], images: StrPath | None) -> tuple[list[Sample], set[Path]]:
    """Return the labelled images of those sources that have labels, and the images in their held-out splits."""
    found = [discover(path) for path in sources if not is_image(Path(path).name)]
    held_out = {Path(image) for source in found for image, parts in source.images.items() if parts & HELD_OUT}
    if not (labelled := [source for source in found if source.candidates]):
        return [], {path.resolve() for path in held_out}
    for part in read_held_out(labelled, images=images, open_images=False, known_classes=()).values():
        held_out.update(sample.path for sample in part.samples)
    samples = read_dataset(labelled, images=images, purpose="all", open_images=False).samples
    return samples, {path.resolve() for path in held_out}


def _unmarked(found: Detections, wanted: Collection[str], labelled: Sample | None) -> Detections:
    """Return the wanted boxes that neither a label nor a better box of any class covers."""
    found = found.best()
    covered = np.tril(box_iou(found.boxes, found.boxes), -1).max(axis=1, initial=0) > COVERED_IOU
    if labelled is not None:
        covered |= box_iou(found.boxes, labelled.boxes, labelled.crowd).max(axis=1, initial=0) > COVERED_IOU
    return found[~covered].filter(wanted)


def _samples(ranked: list[Suggestion], entries: dict[str, tuple[ListedImage, tuple[int, int]]]) -> Iterator[Sample]:
    for image in dict.fromkeys(suggestion.image for suggestion in ranked):
        own, (entry, size_wh) = [s for s in ranked if s.image == image], entries[image]
        plain, boxes = np.zeros(len(own), dtype=bool), np.array([s.box for s in own])
        yield Sample(entry.path, entry.name, size_wh, boxes, tuple(s.label for s in own), plain, plain, frozenset())


def suggest(
    model: StrPath | Model,
    *sources: StrPath | Sequence[StrPath],
    out: StrPath,
    classes: str | Collection[str] | None = None,
    top: int = 20,
    images: StrPath | None = None,
) -> list[Suggestion]:
    """Return, best first, up to `top` likely boxes of each novel class that no label covers yet.

    The folder `out` gets a contact sheet, and LabelMe and CVAT files to correct. The model learns nothing from them
    unless they are handed to `add` or `train`.
    """
    if top < 1:
        raise RareboxError(f"--top is {top}, but must be 1 or more.")
    paths = flattened(sources)
    listed, loaded = list_all(paths, images=images), _load(model)
    wanted, (labels, held_out) = _wanted(loaded, classes), _labels(paths, images)
    if held_out:
        log.info(f"Leaving out {len(held_out):,} validation and test images, which training must not see.")
        listed = replace(listed, entries=[entry for entry in listed.entries if entry.path.resolve() not in held_out])
    description = fingerprint_run(
        {"model": loaded.card.digest, "classes": wanted, "top": top}, labels=Dataset(labels, ())
    )
    description["images"] = fingerprint_files(entry.path for entry in listed.entries)
    output = OutDir(Path(out), "suggest", description)
    if output.is_finished():
        return [Suggestion(**fields) for fields in output.result["suggestions"]]

    by_path, entries, serial = {sample.path.resolve(): sample for sample in labels}, {}, count()
    best: dict[str, list[tuple[float, int, Suggestion]]] = {name: [] for name in wanted}
    outcomes = loaded.stream_with_errors((entry.path for entry in listed.entries), min_score=MIN_SCORE)
    for outcome, entry in zip(track(outcomes, "Searching", len(listed.entries)), listed.entries, strict=True):
        if isinstance(outcome, RareboxError):
            log.warning(str(outcome))
            continue
        entries[str(entry.path)] = entry, outcome[1].size
        for box, score, label in _unmarked(outcome[0], wanted, by_path.get(entry.path.resolve())):
            keep = heapq.heappush if len(best[label]) < top else heapq.heappushpop
            keep(best[label], (score, next(serial), Suggestion(str(entry.path), label, list(box), score)))
    if not entries:
        raise RareboxError(f"{paths[0]}: has no readable image outside its validation and test splits.")
    ranked = [
        suggestion for _, _, suggestion in sorted((item for heap in best.values() for item in heap), reverse=True)
    ]

    with output.staging() as folder:
        with write_results(folder / RESULTS_FILE) as results:
            numbers = {image: number for number, image in enumerate(entries, 1)}
            for one in ranked:
                entry = entries[one.image][0]
                found = Detections(np.array(one.box), np.array(one.score), (one.label,), tuple(loaded.classes))
                image_id = numbers[one.image] if entry.id is None else entry.id
                results.add(found, file_name=entry.name, image_id=image_id, category_ids=listed.category_ids)
        if ranked:
            shown = sorted(ranked[:MAX_CELLS], key=lambda one: one.label)
            cells = [Cell(Path(s.image), s.box, f"{s.label} {s.score:.2f}\n{Path(s.image).name}") for s in shown]
            contact_sheet(cells).save(folder / SHEET_FILE, quality=90)
            write_labels(_samples(ranked, entries), wanted, "labelme", folder)
            # Zipped, as CVAT takes it. Loose, it would bring back the boxes deleted from the LabelMe files.
            with tempfile.TemporaryDirectory() as loose:
                write_labels(_samples(ranked, entries), wanted, "cvat", Path(loose))
                shutil.make_archive(str(folder / "cvat"), "zip", loose)
        output.result = {"suggestions": [asdict(one) for one in ranked]}
    return ranked
