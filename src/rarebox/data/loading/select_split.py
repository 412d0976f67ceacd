"""Choosing the parts of a source that suit a purpose, and reading them with their images found."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rarebox.data.dataset import Problem
from rarebox.data.formats.raw import ImageRecord, RawAnnotations
from rarebox.data.loading.discover import FORMATS, Source
from rarebox.data.loading.problems import raise_if_fatal
from rarebox.data.loading.read import read_source
from rarebox.data.loading.resolve_images import ImageResolver
from rarebox.data.splits import HELD_OUT, UNLISTED, UNSPLIT, part_of_folder
from rarebox.errors import RareboxError
from rarebox.progress import log

Purpose = Literal["train", "val", "eval", "all"]


@dataclass(frozen=True)
class SelectedSplit:
    parts: frozenset[str]
    readings: list[RawAnnotations]
    problems: list[Problem]


def select_for(source: Source, purpose: Purpose, images: Path | None, open_images: bool) -> SelectedSplit:
    """Read the parts that suit a purpose, and say which they are."""
    present = source.parts
    training = present - HELD_OUT - {UNLISTED} - ({"trainval"} if "train" in present else set())
    choices = {"train": [training], "eval": [present & {"test"}, present & {"valid"}, training], "all": [present]}
    best = None
    # Training chooses its thresholds by validation data, so that is never the test part.
    choices["val"] = [present & {"valid"} or present & {UNSPLIT}]
    if purpose == "val" and not choices["val"][0]:
        raise RareboxError(f"{source.path}: has no validation part. Give --val the folder or file to validate on.")
    for parts in filter(None, choices[purpose]):
        if best and not parts & HELD_OUT:
            break
        selection = select(source, parts, images, open_images)
        if any(len(reading.boxes) for reading in selection.readings):  # a public test part often has none
            best = selection
            break
        best = best or (selection if selection.readings else None)
    if best is None:
        raise _no_labels(source, present & HELD_OUT if purpose == "train" else frozenset())
    if present - {UNSPLIT}:
        left = f", and leaving out {_in_words(present - best.parts)}" if present - best.parts else ""
        log.info(f"{source.path}: taking {_in_words(best.parts)}{left}.")
    if purpose == "train" and (unlisted := [c.path for c in source.candidates if UNLISTED in c.parts]):
        message = f"has labels that are in no list of a part, and are left out (such files: {len(unlisted):,})."
        best.problems.append(Problem("unlisted", unlisted[0], message))
    best.problems.extend(source.problems)
    return best


def select(source: Source, parts: frozenset[str], images: Path | None, open_images: bool) -> SelectedSplit:
    def is_chosen(entry: ImageRecord) -> bool:
        own = source.images.get(entry.path) or {part_of_folder(entry.references[0].rpartition("/")[0])}
        return not parts.isdisjoint(own)

    found, problems = read_source(source, parts)
    finder, readings = ImageResolver(source, images), []
    spanning = {candidate.path for candidate in source.candidates if candidate.spans_parts}
    for reading in found:
        if not reading.has_labels:
            problems.append(Problem("unknown-file", str(reading.file), "has no `annotations`, and is passed over."))
            continue
        finder.locate(reading, search=open_images or not all(entry.size_wh for entry in reading.entries))
        if reading.file.as_posix() in spanning:
            reading.keep_entries([is_chosen(entry) for entry in reading.entries])
            if not reading.entries:
                continue
        readings.append(reading)
    _require_images(source, readings, open_images)
    return SelectedSplit(parts, readings, problems + _unlabelled(source, readings, parts))


def _in_words(parts: frozenset[str]) -> str:
    words = {UNSPLIT: "what is in no part", UNLISTED: "what is in no list"}
    return " and ".join(words.get(part, f"the {part} part") for part in sorted(parts, reverse=True))


def _no_labels(source: Source, held_out: frozenset[str]) -> RareboxError:
    if held_out:
        return RareboxError(
            f"{source.path}: has labels only in {_in_words(held_out)}, which training never sees. "
            "To train on them, give that folder or file itself."
        )
    if source.is_one_file:
        return RareboxError(f"{source.path}: has no `annotations`. To mark its images as background, give it `[]`.")
    return RareboxError(
        f"{source.path}: holds no annotations ({FORMATS}). "
        "To mark images as background, put an empty .txt file of the same name beside each."
    )


def _require_images(source: Source, readings: list[RawAnnotations], open_images: bool) -> None:
    entries = [entry for reading in readings for entry in reading.entries]
    if entries and not any(entry.found or (entry.size_wh and not open_images) for entry in entries):
        raise_if_fatal([problem for reading in readings for problem in reading.problems])
        raise RareboxError(
            f"{source.path}: none of its {len(entries):,} images is found, such as {entries[0].references[0]} "
            f"of {entries[0].file.name}. Give their folder with --images."
        )


def _unlabelled(source: Source, readings: list[RawAnnotations], taken: frozenset[str]) -> list[Problem]:
    images = {image: parts for image, parts in source.images.items() if parts & taken}
    claimed = {entry.path for reading in readings for entry in reading.entries} if images else set()
    message = "has no labels, and is left out: it is no evidence of background."
    return [Problem("unlabelled-image", image, message) for image in images if image not in claimed]
