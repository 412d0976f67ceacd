"""From DATA arguments to a dataset: find, read, respell, locate, size, repair and merge."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rarebox.data.class_names import unify_names
from rarebox.data.dataset import Dataset
from rarebox.data.formats.raw import RawAnnotations
from rarebox.data.loading.discover import FORMATS, Source, discover, existing_path
from rarebox.data.loading.merge_sources import MergeInput, drop_clashing_ids, merge, merged_category_ids
from rarebox.data.loading.problems import raise_if_fatal
from rarebox.data.loading.repair_boxes import repair_boxes
from rarebox.data.loading.select_split import Purpose, select, select_for
from rarebox.data.loading.verify_images import fit_to_images, inspect_all
from rarebox.data.splits import HELD_OUT
from rarebox.errors import RareboxError
from rarebox.files.atomic import StrPath, flattened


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
    if not (paths := flattened(sources)):
        raise RareboxError(f"No data was given. Give {FORMATS}, or a folder that holds them.")
    return [discover(path) for path in dict.fromkeys(map(existing_path, paths))]


def images_folder(images: StrPath | None) -> Path | None:
    folder = None if images is None else existing_path(images)
    if folder and not folder.is_dir():
        raise RareboxError(f"{images}: is not a folder. --images takes the folder that holds the images.")
    return folder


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
    numbered: list[tuple[int, RawAnnotations]] = []
    for number, source in enumerate(sources):
        if part:
            selection = select(source, frozenset({part}), folder, open_images)
        else:
            selection = select_for(source, purpose, folder, open_images)
        numbered += [(number, reading) for reading in selection.readings]
        problems += selection.problems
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
        MergeInput(number, reading, labelled[reading.file] if reading.file in with_objects else everything, exact)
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
        if (having := [source for source in sources if part in source.parts])
    }
