"""Chooses the splits of a source that suit a purpose, reads them and locates their images."""

from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path
from typing import Literal

from rarebox.data.dataset import Problem
from rarebox.data.formats.raw import FORMATS, ImageRecord, RawAnnotations
from rarebox.data.loading.discover import Source, unread_label_files
from rarebox.data.loading.problems import describe, raise_if_fatal
from rarebox.data.loading.read import read_source
from rarebox.data.loading.resolve_images import ImageResolver
from rarebox.data.splits import HELD_OUT, UNLISTED, UNSPLIT, split_of_folder
from rarebox.errors import RareboxError
from rarebox.progress import log

Purpose = Literal["train", "val", "eval", "all"]


@dataclass(frozen=True)
class SelectedSplit:
    """The splits taken from a source, and their annotations."""

    splits: frozenset[str]
    raws: list[RawAnnotations]
    problems: list[Problem]


def select_for(source: Source, purpose: Purpose, images: Path | None, open_images: bool) -> SelectedSplit:
    """Read the splits that suit a purpose, and say which they are."""
    present = source.splits
    training = present - HELD_OUT - {UNLISTED} - ({"trainval"} if "train" in present else set())
    choices = {"train": [training], "eval": [present & {"test"}, present & {"valid"}, training], "all": [present]}
    best, passed_over = None, []
    # Training chooses its thresholds by validation data, so that is never the test split.
    choices["val"] = [present & {"valid"} or present & {UNSPLIT}]
    if purpose == "val" and not choices["val"][0]:
        raise RareboxError(f"{source.path}: has no validation split. Give --val the folder or file to validate on.")
    for splits in filter(None, choices[purpose]):
        if best and not splits & HELD_OUT:
            break
        selection = select(source, splits, images, open_images)
        passed_over += [problem for problem in selection.problems if problem.kind == "unknown-file"]
        if any(len(raw.boxes) for raw in selection.raws):  # a public test split often has none
            best = selection
            break
        best = best or (selection if selection.raws else None)
    if best is None or all(raw.is_background() for raw in best.raws):
        _require_no_other_labels(source, passed_over, has_empty_labels=best is not None)
    if best is None:
        raise _no_labels(source, present & HELD_OUT if purpose == "train" else frozenset())
    if present - {UNSPLIT}:
        left = f", and leaving out {_in_words(present - best.splits)}" if present - best.splits else ""
        log.info(f"{source.path}: taking {_in_words(best.splits)}{left}.")
    if purpose == "train" and (unlisted := [c.path for c in source.candidates if UNLISTED in c.splits]):
        message = f"has labels that are in no list of a split, and are left out (such files: {len(unlisted):,})."
        best.problems.append(Problem("unlisted", unlisted[0], message))
    best.problems.extend(source.problems)
    return best


def select(source: Source, splits: frozenset[str], images: Path | None, open_images: bool) -> SelectedSplit:
    """Read these splits of a source, and locate their images."""

    def is_chosen(record: ImageRecord) -> bool:
        own = source.images.get(record.path) or {split_of_folder(record.references[0].rpartition("/")[0])}
        return not splits.isdisjoint(own)

    found, problems = read_source(source, splits)
    resolver, raws = ImageResolver(source, images), []
    spanning = {candidate.path for candidate in source.candidates if candidate.spans_splits}
    for raw in found:
        if not raw.has_labels or (not raw.records and raw.format in ("csv", "label-studio")):
            problems.append(Problem("unknown-file", str(raw.file), "has no `annotations`, and is passed over."))
            continue
        resolver.locate(raw, search=open_images or not all(record.size_wh for record in raw.records))
        if raw.file.as_posix() in spanning:
            raw.keep_records([is_chosen(record) for record in raw.records])
            if not raw.records:
                continue
        raws.append(raw)
    _require_images(source, raws, images, open_images)
    return SelectedSplit(splits, raws, problems + _unlabelled(source, raws, splits, resolver))


def _in_words(splits: frozenset[str]) -> str:
    words = {UNSPLIT: "what is in no split", UNLISTED: "what is in no list"}
    return " and ".join(words.get(split, f"the {split} split") for split in sorted(splits, reverse=True))


def _require_no_other_labels(source: Source, passed_over: list[Problem], *, has_empty_labels: bool) -> None:
    """Refuse a source with no boxes if its boxes may be in a file that was not read, lest they become background."""
    if source.is_one_file or (not has_empty_labels and source.splits <= HELD_OUT and source.splits):
        return
    causes = [describe(problem) for problem in passed_over]
    unread = [file for file in unread_label_files(source) if not (has_empty_labels and file.endswith(".zip"))]
    causes += [f"{file}: is in no known annotation format." for file in unread]
    if causes:
        advice = " If it holds no labels, move it away." * has_empty_labels
        raise RareboxError(f"{causes[0]} No other file there has a box. Give {FORMATS}.{advice}")


def _no_labels(source: Source, held_out: frozenset[str]) -> RareboxError:
    if missing := [problem for problem in source.problems if problem.kind == "missing-split"]:
        return RareboxError(f"{describe(missing[0])} Correct that path.")
    if held_out:
        return RareboxError(
            f"{source.path}: has labels only in {_in_words(held_out)}, which training never sees. "
            "To train on them, give that folder or file itself."
        )
    if source.is_one_file:
        advice = "To mark the images of a COCO file as background, give it `annotations` of `[]`."
        return RareboxError(f"{source.path}: has no `annotations` or rows of boxes. {advice}")
    return RareboxError(
        f"{source.path}: holds no annotations ({FORMATS}). "
        "To mark images as background, put an empty .txt file of the same name beside each."
    )


def _require_images(source: Source, raws: list[RawAnnotations], images: Path | None, open_images: bool) -> None:
    records = [record for raw in raws for record in raw.records]
    if records and not any(record.found or (record.size_wh and not open_images) for record in records):
        raise_if_fatal([problem for raw in raws for problem in raw.problems])
        advice = f"They are not in {images} either." if images else "Give their folder with --images."
        raise RareboxError(
            f"{source.path}: none of its {len(records):,} images is found, such as {records[0].references[0][-200:]} "
            f"of {records[0].file.name}. {advice}"
        )


def _unlabelled(
    source: Source, raws: list[RawAnnotations], taken: frozenset[str], resolver: ImageResolver
) -> list[Problem]:
    """Report the images that have no labels. Those that a YOLO configuration lists join its labels, as background."""
    images = [image for image, splits in source.images.items() if splits & taken]
    claimed = {record.path for raw in raws for record in raw.records} if images else set()
    yolo, problems = next((raw for raw in raws if raw.format == "yolo"), None), []
    for image in filterfalse(claimed.__contains__, images):
        if yolo and image in source.listed_images:
            name = resolver.name_of(image)
            yolo.records.append(ImageRecord(Path(image), (name,), name=name, path=image, found=True))
            problems.append(Problem("background-image", image, "has no label file, so it is taken to have no objects."))
        else:
            message = "has no labels, and is left out: it is no evidence of background."
            problems.append(Problem("unlabelled-image", image, message))
    return problems
