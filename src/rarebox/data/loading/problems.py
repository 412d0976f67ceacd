"""The kinds of problem that loading finds, and how they are logged or raised."""

from collections import Counter
from collections.abc import Sequence

from rarebox.data.dataset import Dataset, Problem, is_novel
from rarebox.errors import RareboxError
from rarebox.progress import log

KINDS = {
    "ambiguous-image": "labels that fit several images",
    "background-image": "images that a YOLO configuration lists, taken as background for want of a label file",
    "bad-image": "images that cannot be read",
    "clipped": "boxes clipped to the image",
    "copied-image": "images that are copies of others",
    "duplicate": "duplicate boxes dropped",
    "embedded-image": "images taken from inside their label files",
    "exif-assumed": "EXIF-rotated images whose boxes are taken to be upright",
    "exif-turned": "images whose boxes were turned upright",
    "formats-disagree": "images whose labels differ between formats",
    "found-by-name": "images found by name alone",
    "lost-tags": "CVAT exports without Rarebox's tags",
    "merged-class": "class spellings merged",
    "merged-image": "images labelled twice and merged",
    "missing-image": "labels with no image",
    "missing-split": "folders or lists that a YOLO configuration names and that are not found",
    "near-duplicate-class": "class names that look like another",
    "not-a-box": "points and lines left out",
    "outside": "boxes outside their image dropped",
    "partly-marked": "classes that look partly marked",
    "reordered": "boxes with reversed corners reordered",
    "several-pages": "images of which only the first page is used",
    "shared-image": "images in both training and held-out data",
    "similar-classes": "files with class names that differ only in case",
    "size-from-image": "images with no declared size",
    "suspect": "files whose boxes seem to be in another form",
    "two-images": "label files that name one image and are named after another",
    "unknown-file": "files in no known format",
    "unlabelled-image": "images with no labels left out",
    "unlisted": "folders with label files in no list",
    "unread-image": "images in a format that is not read",
    "wrong-size": "images that are not their declared size",
    "zero-area": "boxes with no area dropped",
}
# These may mean that the data is not what the user thinks it is.
WARNING_KINDS = {"background-image", "lost-tags", "missing-image", "near-duplicate-class", "several-pages", "suspect"}
WARNING_KINDS |= {
    "missing-split",
    "shared-image",
    "two-images",
    "unknown-file",
    "unlisted",
    "unread-image",
    "wrong-size",
}


def describe(problem: Problem) -> str:
    """Return a problem as one line that begins with its file."""
    return f"{problem.file}: {problem.message}"


def raise_if_fatal(problems: Sequence[Problem]) -> None:
    """Raise the first fatal problem, with a count of the others."""
    if fatal := [problem for problem in problems if problem.fatal]:
        more = f" There are {len(fatal) - 1:,} more such faults, which `rarebox check` lists." if fatal[1:] else ""
        raise RareboxError(describe(fatal[0]) + more)


def log_problems(dataset: Dataset) -> None:
    """Log a count and an example of each kind of problem, and warn of each rare class that lost a box."""
    examples = {problem.kind: problem for problem in reversed(dataset.problems)}
    for kind, count in Counter(problem.kind for problem in dataset.problems).items():
        tell = log.warning if kind in WARNING_KINDS else log.info
        tell(f"{KINDS.get(kind, kind)}: {count:,} ({'first ' * (count > 1)}{describe(examples[kind])})")
    for warning in rare_losses(dataset):
        log.warning(warning)


def rare_losses(dataset: Dataset) -> list[str]:
    """Return a sentence for each class that lost a box and has few left."""
    losses: dict[str, list[Problem]] = {}
    for problem in dataset.problems:
        for name in problem.lost:
            losses.setdefault(name, []).append(problem)
    counts = dataset.box_counts() if losses else {}
    return [
        f"the rare class {name!r} LOST {len(causes)} of its {len(causes) + left} boxes. {describe(causes[0])}"
        for name, causes in losses.items()
        if not (left := counts.get(name, 0)) or is_novel(left)
    ]
