"""The images that a project's IMAGES argument stands for, and the labels that come with them."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rarebox.data.dataset import Dataset, Sample
from rarebox.data.loading.discover import Source, discover
from rarebox.data.loading.load import read_dataset
from rarebox.data.loading.media_list import list_images
from rarebox.data.loading.problems import describe
from rarebox.data.loading.read import read_source
from rarebox.data.splits import HELD_OUT
from rarebox.errors import RareboxError


@dataclass(frozen=True, slots=True)
class ProjectImage:
    """One image of a project. It is not opened until it is needed."""

    name: str  # relative to IMAGES, with forward slashes
    path: Path
    split: str = ""  # "valid" or "test" where it is held out of training
    listed: bool = True  # false where only its labels are left

    @property
    def id(self) -> str:
        """A short form of the name that is safe in addresses."""
        return hashlib.sha256(os.fsencode(self.name)).hexdigest()[:16]


@dataclass(frozen=True)
class Catalogue:
    """What was found in IMAGES."""

    images: list[ProjectImage]
    samples: dict[str, Sample]  # the labels that come with the images, by image name
    warnings: list[str]


def scan(path: Path, known_classes: Sequence[str]) -> Catalogue:
    """List the images of a folder or of any DATA, and read their labels without decoding an image."""
    entries = {entry.path: entry for entry in list_images(path).entries}
    by_name = {entry.name: entry.path for entry in entries.values()}
    clashing = {name for name, count in Counter(entry.name for entry in entries.values()).items() if count > 1}
    names = {own: own.as_posix() if entry.name in clashing else entry.name for own, entry in entries.items()}
    splits: dict[Path, str] = {}
    samples, warnings = {}, []
    try:
        source = Source(path, path.parent) if path in entries else discover(path)
        splits = {Path(image): min(own) for image, own in source.images.items() if own and own <= HELD_OUT}
        for split, dataset in _read_splits(source, known_classes):
            warnings += [describe(problem) for problem in dataset.problems if problem.lost or problem.fatal]
            for sample in dataset.samples:
                if own := sample.path if sample.path in entries else by_name.get(sample.name):
                    samples[names[own]] = sample
                    splits |= {own: split} if split in HELD_OUT else {}
    except RareboxError as error:
        warnings.append(f"{error} The images are shown without those labels.")
    if splits.keys() >= entries.keys():  # a folder that happens to be called `test` is all there is to learn from
        splits = {}
    images = [ProjectImage(names[own], own, splits.get(own, "")) for own in entries]
    return Catalogue(images, samples, list(dict.fromkeys(warnings)))


def _read_splits(source: Source, known_classes: Sequence[str]) -> Iterator[tuple[str, Dataset]]:
    """Yield each split that has labels. Held-out ones come last, so that an image that is in two is held out."""
    for split in sorted(source.splits, key=lambda split: (split in HELD_OUT, split)):
        try:
            dataset = read_dataset(
                [source], images=None, purpose="all", open_images=False, known_classes=known_classes, split=split
            )
        except RareboxError:
            if read_source(source, {split})[0]:
                raise
            continue  # its files were no labels, such as a camera's metadata
        known_classes = list(dict.fromkeys([*known_classes, *dataset.classes]))
        yield split, dataset
