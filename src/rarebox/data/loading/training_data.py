"""The data that `train` and `add` learn from, checked and announced before any time is spent."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from rarebox.data.dataset import Dataset, is_novel
from rarebox.data.loading.load import load_dataset
from rarebox.data.loading.problems import log_problems
from rarebox.errors import RareboxError
from rarebox.files.atomic import StrPath, flattened
from rarebox.progress import log

MAX_CLASSES_LISTED = 60


def load_training_data(
    data: Sequence[StrPath | Sequence[StrPath]], images: StrPath | None, known_classes: Sequence[str] = ()
) -> Dataset:
    """Return the merged sources. A class with only crowd or difficult boxes has nothing to teach."""
    dataset = load_dataset(flattened(data), images=images, known_classes=known_classes)
    log_problems(dataset)
    counts = dataset.box_counts()
    if unusable := [name for name in dataset.classes if not counts[name]]:
        log.warning(f"These classes have only crowd or difficult boxes, and are left out: {', '.join(unusable)}.")
    return replace(dataset, classes=tuple(name for name in dataset.classes if counts[name]))


def load_validation_data(
    val: StrPath, images: StrPath | None, classes: Sequence[str], trained_on: Sequence[str]
) -> Dataset:
    """Return the data of --val, less the images whose digest begins with one of those that are `trained_on`."""
    held_out = load_dataset(val, images=images, purpose="val", known_classes=classes)
    seen, length = set(trained_on), len(trained_on[0]) if trained_on else 0
    unseen = [sample for sample in held_out.samples if (sample.digest or "")[:length] not in seen]
    if not any(sample.labels for sample in unseen):
        raise RareboxError(f"{val}: has no boxes outside the training images, so it cannot serve as --val.")
    if shared := len(held_out.samples) - len(unseen):
        log.warning(f"{val}: {shared} of its images are also trained on, and are left out of validation.")
    return replace(held_out, samples=unseen)


def log_classes(counts: Mapping[str, int], images: int) -> None:
    """Log each class's box count, and whether it is base or novel."""
    log.info(f"{images:,} images, {sum(counts.values()):,} boxes, {len(counts):,} classes:")
    by_size = sorted(counts, key=lambda name: -counts[name])
    hidden = set(by_size[MAX_CLASSES_LISTED // 2 : -MAX_CLASSES_LISTED // 2])
    width = max(len(name) for name in by_size if name not in hidden)
    for name in by_size:
        if name not in hidden:
            log.info(f"  {name:<{width}}  {counts[name]:>7,}  {'novel' if is_novel(counts[name]) else 'base'}")
    if hidden:
        log.info(f"  and {len(hidden):,} between those, which `rarebox check` lists")
