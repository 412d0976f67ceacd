"""From DATA arguments to a dataset: find, read, respell, locate, size, repair and merge."""

from collections.abc import Sequence
from pathlib import Path

from rarebox.collector import collector_paused
from rarebox.data.class_names import near_duplicate_names, unify_names
from rarebox.data.dataset import Dataset, Problem
from rarebox.data.formats.raw import FORMATS, RawAnnotations
from rarebox.data.loading.discover import Source, discover, existing_path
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

    `purpose` picks among a folder's splits: training never sees the held-out ones, and evaluation takes the test split,
    or else the validation split. For evaluation, a COCO file's boxes are not repaired. With `open_images`, every image
    is decoded and hashed. Without it, an image is needed only if its size is not declared. `known_classes` are
    spellings that win over the data's own.
    """
    found = discover_all(sources)
    dataset = read_dataset(found, images=images, purpose=purpose, open_images=open_images, known_classes=known_classes)
    raise_if_fatal(dataset.problems)
    return dataset


def discover_all(*sources: StrPath | Sequence[StrPath]) -> list[Source]:
    """Find the label files and images of each distinct DATA argument."""
    if not (paths := flattened(sources)):
        raise RareboxError(f"No data was given. Give {FORMATS}, or a folder that holds them.")
    return [discover(path) for path in dict.fromkeys(map(existing_path, paths))]


def images_folder(images: StrPath | None) -> Path | None:
    """Return the folder given as --images, which must exist."""
    folder = None if images is None else existing_path(images)
    if folder and not folder.is_dir():
        raise RareboxError(f"{images}: is not a folder. --images takes the folder that holds the images.")
    return folder


@collector_paused()  # it would double the time of loading millions of objects
def read_dataset(
    sources: Sequence[Source],
    *,
    images: StrPath | None,
    purpose: Purpose,
    open_images: bool,
    known_classes: Sequence[str] = (),
    split: str | None = None,
) -> Dataset:
    """As `load_dataset`, but fatal problems are listed with the others, and `split` can overrule the purpose's."""
    folder, problems = images_folder(images), []
    numbered: list[tuple[int, RawAnnotations]] = []
    for number, source in enumerate(sources):
        options = folder, open_images
        selection = select(source, frozenset({split}), *options) if split else select_for(source, purpose, *options)
        numbered += [(number, raw) for raw in selection.raws]
        problems += selection.problems
    raws = [raw for _, raw in numbered]
    if purpose in ("eval", "val"):  # a file must score the same here as in other evaluators, which see only its boxes
        for record in (record for raw in raws for record in raw.records):
            record.statements = ()
    problems += unify_names(raws, known_classes)
    drop_clashing_ids(raws)
    # A detections file is on upright images, so scoring it takes a look at the headers of those that are at hand.
    look = open_images or purpose == "eval"
    wanted = (e.path for raw in raws for e in raw.records if e.found and (look or e.size_wh is None))
    inspections = inspect_all(wanted, verify=open_images)
    # The label files of one folder are one source, whatever their formats. Each COCO or CVAT file is its own.
    with_objects = {raw.file for raw in raws if not raw.is_background()}
    as_declared = [purpose == "eval" and raw.format == "coco" for raw in raws]
    for raw, exact in zip(raws, as_declared, strict=True):
        fit_to_images(raw, inspections, need_images=open_images, need_all=exact)
        if not exact:
            repair_boxes(raw)
        problems += raw.problems
    labelled: dict[Path, frozenset[str]] = {}
    for raw in raws:
        labelled[raw.file] = labelled.get(raw.file, frozenset()).union(raw.names_in_use())
    classes = frozenset().union(*labelled.values())
    everything = classes.union(known_classes)
    inputs = [
        MergeInput(number, raw, labelled[raw.file] if raw.file in with_objects else None, exact)
        for (number, raw), exact in zip(numbered, as_declared, strict=True)
    ]
    samples, found = merge(inputs, everything)
    ordered = tuple(sorted(classes, key=lambda name: (name.casefold(), name)))
    for name, other in near_duplicate_names(ordered, known_classes):
        file = next(file for file, names in labelled.items() if name in names)
        message = f"{name!r} looks like {other!r}, but is a separate class. If they are one, rename it in the labels."
        found.append(Problem("near-duplicate-class", str(file), message))
    frequencies = {name: frequency for raw in raws for name, frequency in raw.frequencies.items()}
    return Dataset(samples, ordered, problems + found, merged_category_ids(raws), frequencies)


def read_held_out(
    sources: Sequence[Source], *, images: StrPath | None, open_images: bool, known_classes: Sequence[str]
) -> dict[str, Dataset]:
    """Return, by name, each held-out split that the sources have."""
    return {
        split: read_dataset(
            having, images=images, purpose="all", open_images=open_images, known_classes=known_classes, split=split
        )
        for split in sorted(HELD_OUT, reverse=True)
        if (having := [source for source in sources if split in source.splits])
    }
