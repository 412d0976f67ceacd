"""`rarebox suggest`: likely objects that no label covers, for a person to confirm or reject."""

import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rarebox.commands.load import as_loaded
from rarebox.config.model_card import DIGEST_LENGTH
from rarebox.config.out_dir import OutDir, fingerprint_files, fingerprint_run
from rarebox.data.class_names import resolve_names
from rarebox.data.dataset import Dataset, Sample
from rarebox.data.formats.write import write_labels
from rarebox.data.images import file_digest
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

if TYPE_CHECKING:
    from rarebox.training.roi.label_store import LabelStore

COVERED_IOU = 0.4
MIN_SCORE = 0.05
LOWEST_USEFUL = 0.4  # of a class's threshold: below that nearly every box is wrong, and teaches little
SHEET_FILE = "sheet.jpg"


@dataclass(frozen=True)
class Suggestion:
    """A likely object that no label covers."""

    image: str  # its path
    label: str
    box: list[float]
    score: float


def _load(model: StrPath | Model) -> tuple[Model, "LabelStore | None"]:
    """Return the model, and the labels that it has learned from if it is a folder that still has them."""
    folder = model.path if isinstance(model, Model) else Path(model)
    if folder is None or not folder.is_dir():
        return as_loaded(model), None
    from rarebox.model.serialization import TENSOR_FILES, load_detector, read_checked
    from rarebox.training.frozen.feature_cache import cached_model
    from rarebox.training.roi.replay import ReplayBuffer

    loaded = model if isinstance(model, Model) else cached_model(*load_detector(folder), store=False)
    has_labels = (folder / TENSOR_FILES["replay"]).exists()
    return loaded, ReplayBuffer.from_tensors(read_checked(folder, "replay")).labels if has_labels else None


def _wanted(model: Model, classes: str | Collection[str] | None) -> list[str]:
    if not classes:
        if not (usual := list(dict.fromkeys([*model.card.novel, *model.card.added]))):
            raise RareboxError("The model has no novel class. Name the classes to look for with --classes.")
        return usual
    names = list(resolve_names([classes] if isinstance(classes, str) else classes, model.classes).values())
    if unknown := [name for name in names if name not in model.classes]:
        raise RareboxError(f"The model has no class {unknown[0]!r}. It has: {', '.join(model.classes)}.")
    return names


def _labels(sources: list[StrPath], images: StrPath | None, classes: list[str]) -> tuple[list[Sample], set[Path]]:
    """Return the labelled images of those sources that have labels, and the images in their held-out splits."""
    found = [discover(path) for path in sources if not is_image(Path(path).name)]
    held_out = {Path(image) for source in found for image, splits in source.images.items() if splits & HELD_OUT}
    if not (labelled := [source for source in found if source.candidates]):
        return [], {path.resolve() for path in held_out}
    for split in read_held_out(labelled, images=images, open_images=False, known_classes=()).values():
        held_out.update(sample.path for sample in split.samples)
    samples = read_dataset(labelled, images=images, purpose="all", open_images=False, known_classes=classes).samples
    return samples, {path.resolve() for path in held_out}


def _unmarked(found: Detections, known: Sample) -> Detections:
    """Return the boxes that no label and no better box of any class covers, and that nobody has rejected."""
    found = found.best()
    covered = np.tril(box_iou(found.boxes, found.boxes), -1).max(axis=1, initial=0) > COVERED_IOU
    covered |= box_iou(found.boxes, known.boxes, known.crowd).max(axis=1, initial=0) > COVERED_IOU
    for name, box in known.rejected:
        covered |= (np.array(found.labels, dtype=object) == name) & (
            box_iou(found.boxes, np.array([box]))[:, 0] > COVERED_IOU
        )
    return found[~covered]


def most_instructive(candidates: list[Suggestion], count: int, threshold: float) -> list[Suggestion]:
    """Return `count` of one class's candidates, with scores spread evenly from the best to well below the threshold.

    The best ones alone are what the model knows already. Where there is a choice, each is from another image.
    """
    ranked = sorted(candidates, key=lambda one: -one.score)
    pool = ranked[: max(count, sum(one.score >= LOWEST_USEFUL * threshold for one in ranked))]
    if len(pool) <= count:
        return pool
    scores, images = np.array([one.score for one in pool]), np.array([one.image for one in pool], dtype=object)
    penalty, chosen = np.zeros(len(pool)), []
    for wanted in np.linspace(scores[0], scores[-1], count):
        chosen.append(index := int((np.abs(scores - wanted) + penalty).argmin()))
        penalty[images == images[index]] += 0.1
        penalty[index] = np.inf
    return [pool[index] for index in chosen]


def _to_correct(ranked: list[Suggestion], known: dict[str, Sample], wanted: list[str]) -> Iterator[Sample]:
    """Yield each image with its suggestions, and with the boxes that it already has of those classes."""
    for image in dict.fromkeys(suggestion.image for suggestion in ranked):
        proposed = tuple((s.label, (s.box[0], s.box[1], s.box[2], s.box[3])) for s in ranked if s.image == image)
        had = known[image].select(np.isin(np.array(known[image].labels, dtype=object), wanted) & ~known[image].ignored)
        boxes, plain = (
            np.array([*(box for _, box in proposed), *had.boxes]),
            np.zeros(len(proposed) + len(had.labels), bool),
        )
        labels = (*(name for name, _ in proposed), *had.labels)
        yield Sample(
            had.path,
            had.name,
            had.size_wh,
            boxes,
            labels,
            plain,
            plain,
            frozenset(),
            not_exhaustive=frozenset(wanted),
            proposed=proposed,
        )


def _search(
    model: Model, entries: list[ListedImage], wanted: list[str], labels: list[Sample], learned: "LabelStore | None"
) -> tuple[list[Suggestion], dict[str, Sample]]:
    """Return every unmarked candidate, and all that is known of each image that could be read."""
    by_path, seen = {sample.path.resolve(): sample for sample in labels}, set(model.card.image_digests)
    candidates, known, none = [], {}, np.zeros(0, dtype=bool)
    results = model.stream_with_errors((entry.path for entry in entries), min_score=MIN_SCORE)
    for result, entry in zip(track(results, "Searching", len(entries)), entries, strict=True):
        if isinstance(result, RareboxError):
            log.warning(str(result))
            continue
        found, image = result
        sample = by_path.get(entry.path.resolve()) or Sample(
            entry.path, "", image.size, np.zeros((0, 4)), (), none, none, frozenset()
        )
        sample = replace(sample, name=entry.name, digest=(digest := file_digest(entry.path)))
        if learned is not None and digest[:DIGEST_LENGTH] in seen:
            sample = learned.merged_with(replace(sample, complete=frozenset()), model.classes)
        known[str(entry.path)] = sample
        candidates += [
            Suggestion(str(entry.path), n, list(box), s) for box, s, n in _unmarked(found, sample).filter(wanted)
        ]
    return candidates, known


def suggest(
    model: StrPath | Model,
    *sources: StrPath | Sequence[StrPath],
    out: StrPath,
    classes: str | Collection[str] | None = None,
    top: int = 20,
    images: StrPath | None = None,
    overwrite: bool = False,
) -> list[Suggestion]:
    """Return, best first, up to `top` boxes of each rare class that no label covers, chosen for what they teach.

    The folder `out` gets a contact sheet, and LabelMe and CVAT files to correct. The model learns nothing from them
    unless they are handed to `add` or `train`.
    """
    if top < 1:
        raise RareboxError(f"--top is {top}, but must be 1 or more.")
    paths = flattened(sources)
    listed, (loaded, learned) = list_all(paths, images=images), _load(model)
    wanted, (labels, held_out) = _wanted(loaded, classes), _labels(paths, images, loaded.classes)
    if held_out:
        log.info(f"Leaving out {len(held_out):,} validation and test images, which training must not see.")
    entries = [entry for entry in listed.entries if entry.path.resolve() not in held_out]
    run = fingerprint_run({"model": loaded.card.digest, "classes": wanted, "top": top}, labels=Dataset(labels, ()))
    output = OutDir(
        Path(out), "suggest", run | {"images": fingerprint_files(e.path for e in entries)}, overwrite=overwrite
    )
    if output.is_finished():
        return [Suggestion(**fields) for fields in output.result["suggestions"]]

    with output.staging() as folder:
        candidates, known = _search(loaded, entries, wanted, labels, learned)
        if not known:
            raise RareboxError(f"{paths[0]}: has no readable image outside its validation and test splits.")
        by_class = (
            most_instructive([s for s in candidates if s.label == n], top, loaded.card.thresholds[n]) for n in wanted
        )
        ranked = sorted((one for chosen in by_class for one in chosen), key=lambda one: -one.score)
        ids = {str(entry.path): number if entry.id is None else entry.id for number, entry in enumerate(entries, 1)}
        with write_results(folder / RESULTS_FILE) as results:
            for one in ranked:
                found = Detections(np.array(one.box), np.array(one.score), (one.label,), tuple(loaded.classes))
                results.add(
                    found, file_name=known[one.image].name, image_id=ids[one.image], category_ids=listed.category_ids
                )
        if ranked:
            shown = sorted(ranked[:MAX_CELLS], key=lambda one: one.label)
            cells = [Cell(Path(s.image), s.box, f"{s.label} {s.score:.2f}\n{Path(s.image).name}") for s in shown]
            contact_sheet(cells).save(folder / SHEET_FILE, quality=90)
            write_labels(_to_correct(ranked, known, wanted), wanted, "labelme", folder)
            # Zipped, as CVAT takes it. Loose, it would bring back the boxes deleted from the LabelMe files.
            with tempfile.TemporaryDirectory() as loose:
                write_labels(_to_correct(ranked, known, wanted), wanted, "cvat", Path(loose))
                shutil.make_archive(str(folder / "cvat"), "zip", loose)
        output.result = {"suggestions": [asdict(one) for one in ranked]}
    return ranked
