"""From DATA arguments to a dataset: find, read, respell, locate, size, repair and merge."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from rarebox.data.classes import unify_names
from rarebox.data.discovery import FORMATS, Source, discover, existing_path
from rarebox.data.locating import Finder
from rarebox.data.merging import Contribution, drop_clashing_ids, merge, merged_category_ids
from rarebox.data.parts import HELD_OUT, UNLISTED, UNSPLIT
from rarebox.data.problems import raise_if_fatal
from rarebox.data.readers import read_source
from rarebox.data.readings import Reading
from rarebox.data.records import Dataset, Problem
from rarebox.data.repairs import repair_boxes
from rarebox.data.sizing import fit_to_images, inspect_all
from rarebox.errors import RareboxError
from rarebox.files import StrPath
from rarebox.progress import log

Purpose = Literal["train", "eval", "all"]


def load_dataset(
    sources: StrPath | Sequence[StrPath],
    *,
    images: StrPath | None = None,
    purpose: Purpose = "train",
    open_images: bool = True,
    known_classes: Sequence[str] = (),
) -> Dataset:
    """Read annotation files and folders in any supported format, and merge them by class name.

    `purpose` picks among a folder's parts: training never sees the held-out ones, and evaluation takes the test part,
    or else the validation part. For evaluation, a COCO file's boxes are not repaired. With `open_images`, every image
    is decoded and hashed. Without it, an image is needed only if its size is not declared. `known_classes` are
    spellings that win over the data's own.
    """
    found = discover_all(sources)
    dataset = read_dataset(found, images=images, purpose=purpose, open_images=open_images, known_classes=known_classes)
    raise_if_fatal(dataset.problems)
    return dataset


def discover_all(*sources: StrPath | Sequence[StrPath]) -> list[Source]:
    paths = [path for given in sources for path in ([given] if isinstance(given, str | os.PathLike) else given)]
    if not paths:
        raise RareboxError(f"No data was given. Give {FORMATS}, or a folder that holds them.")
    return [discover(path) for path in dict.fromkeys(map(existing_path, paths))]


def images_folder(images: StrPath | None) -> Path | None:
    folder = None if images is None else existing_path(images)
    if folder and not folder.is_dir():
        raise RareboxError(f"{images}: is not a folder. --images takes the folder that holds the images.")
    return folder


def parts_in(source: Source) -> frozenset[str]:
    return frozenset().union(*{candidate.parts for candidate in source.candidates})


@contextmanager
def collector_paused() -> Iterator[None]:
    """Loading makes millions of objects and no cycles, and searching them for cycles doubles its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@collector_paused()
def read_dataset(
    sources: Sequence[Source],
    *,
    images: StrPath | None,
    purpose: Purpose,
    open_images: bool,
    known_classes: Sequence[str] = (),
    part: str | None = None,
) -> Dataset:
    """As `load_dataset`, but fatal problems are listed with the others, and `part` can overrule the purpose's."""
    folder, problems = images_folder(images), []
    numbered: list[tuple[int, Reading]] = []
    for number, source in enumerate(sources):
        taken, own, found = (frozenset({part}), *read_source(source, [part])) if part else _read_for(source, purpose)
        bare = "has no `annotations`, and is passed over."
        found += [Problem("unknown-file", str(reading.file), bare) for reading in own if not reading.has_labels]
        own = [reading for reading in own if reading.has_labels]
        finder = Finder(source, folder)
        for reading in own:
            finder.locate(reading, search=open_images or not all(entry.size_wh for entry in reading.entries))
            numbered.append((number, reading))
        _require_images(source, own, open_images)
        problems += found + _unlabelled(source, own, taken) + ([] if part else source.problems)
    readings = [reading for _, reading in numbered]
    problems += unify_names(readings, known_classes)
    drop_clashing_ids(readings)
    # A detections file is on upright images, so scoring it takes a look at the headers of those that are at hand.
    look = open_images or purpose == "eval"
    wanted = (e.path for reading in readings for e in reading.entries if e.found and (look or e.size_wh is None))
    inspections = inspect_all(wanted, verify=open_images)
    # The label files of one folder are one source, whatever their formats. Each COCO or CVAT file is its own.
    with_objects = {r.file for r in readings if len(r.boxes) or any(problem.lost for problem in r.problems)}
    as_declared = [purpose == "eval" and reading.format == "coco" for reading in readings]
    for reading, exact in zip(readings, as_declared, strict=True):
        fit_to_images(reading, inspections, need_images=open_images, need_all=exact)
        if not exact:
            repair_boxes(reading)
        problems += reading.problems
    labelled: dict[Path, frozenset[str]] = {}
    for reading in readings:
        labelled[reading.file] = labelled.get(reading.file, frozenset()).union(reading.names_in_use())
    classes = frozenset().union(*labelled.values())
    everything = classes.union(known_classes)
    contributions = [
        Contribution(number, reading, labelled[reading.file] if reading.file in with_objects else everything, exact)
        for (number, reading), exact in zip(numbered, as_declared, strict=True)
    ]
    samples, found = merge(contributions, everything)
    return Dataset(
        samples,
        tuple(sorted(classes, key=lambda name: (name.casefold(), name))),
        problems + found,
        merged_category_ids(readings),
        {name: frequency for reading in readings for name, frequency in reading.frequencies.items()},
    )


def read_held_out(
    sources: Sequence[Source], *, images: StrPath | None, open_images: bool, known_classes: Sequence[str]
) -> dict[str, Dataset]:
    """Return, by name, each held-out part that the sources have."""
    return {
        part: read_dataset(
            having, images=images, purpose="all", open_images=open_images, known_classes=known_classes, part=part
        )
        for part in sorted(HELD_OUT, reverse=True)
        if (having := [source for source in sources if part in parts_in(source)])
    }


def _read_for(source: Source, purpose: Purpose) -> tuple[frozenset[str], list[Reading], list[Problem]]:
    """Read the parts of a source that suit a purpose, and say which they are."""
    present = parts_in(source)
    training = present - HELD_OUT - {UNLISTED} - ({"trainval"} if "train" in present else set())
    choices = {"train": [training], "eval": [present & {"test"}, present & {"valid"}, training], "all": [present]}
    best: tuple[frozenset[str], list[Reading], list[Problem]] | None = None
    for parts in filter(None, choices[purpose]):
        readings, problems = read_source(source, parts)
        has_boxes = any(len(reading.boxes) for reading in readings)  # a public test part often has none
        if has_boxes or (best is None and any(reading.has_labels for reading in readings)):
            best = parts, readings, problems
        if has_boxes or (best and parts & HELD_OUT and "valid" not in present - parts):
            break
    if best is None:
        raise _no_labels(source, present & HELD_OUT if purpose == "train" else frozenset())
    if present - {UNSPLIT}:
        left = f", and leaving out {_in_words(present - best[0])}" if present - best[0] else ""
        log.info(f"{source.path}: taking {_in_words(best[0])}{left}.")
    if unlisted := [c.path for c in source.candidates if UNLISTED in c.parts - best[0] and purpose == "train"]:
        message = f"is in none of the lists of parts, and is left out ({len(unlisted):,} such label files in all)."
        best[2].append(Problem("unlisted", unlisted[0], message))
    return best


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


def _require_images(source: Source, readings: list[Reading], open_images: bool) -> None:
    entries = [entry for reading in readings for entry in reading.entries]
    if entries and not any(entry.found or (entry.size_wh and not open_images) for entry in entries):
        raise_if_fatal([problem for reading in readings for problem in reading.problems])
        raise RareboxError(
            f"{source.path}: none of its {len(entries):,} images is found, such as {entries[0].references[0]} "
            f"of {entries[0].file.name}. Give their folder with --images."
        )


def _unlabelled(source: Source, readings: list[Reading], taken: frozenset[str]) -> list[Problem]:
    images = {image: parts for image, parts in source.images.items() if parts & taken}
    claimed = {entry.path for reading in readings for entry in reading.entries} if images else set()
    message = "has no labels, and is left out: it is no evidence of background."
    return [Problem("unlabelled-image", image, message) for image in images if image not in claimed]
