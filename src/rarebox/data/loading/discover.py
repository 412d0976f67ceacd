"""From a path that the user gave to the files that may hold its labels, and the split that each belongs to."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from posixpath import basename

from rarebox.data.dataset import Problem
from rarebox.data.formats import coco, csv_boxes, cvat, label_studio, yolo, yolo_config
from rarebox.data.formats.raw import FORMATS
from rarebox.data.formats.yolo_config import YoloConfig
from rarebox.data.splits import SPLIT_WORDS, UNLISTED, UNSPLIT, SplitIndex, split_of_file, split_of_folder
from rarebox.data.walk import IMAGE_FOLDERS, LABEL_FOLDERS, fold, is_image, stem_and_suffix, walk, why_unread
from rarebox.errors import RareboxError
from rarebox.files.atomic import StrPath
from rarebox.files.limits import MEGABYTE
from rarebox.files.parsing import read_json, read_xml

LABEL_SUFFIXES = (".json", ".json.gz", ".xml", ".txt")
OTHER_LABEL_SUFFIXES = (
    *(".txt", ".csv", ".tsv", ".xlsx", ".jsonl", ".ndjson", ".manifest", ".odgt", ".geojson"),
    *(".tfrecord", ".record", ".parquet", ".mat", ".pkl", ".npy", ".h5", ".roi", ".zip"),
)
LIST_FOLDERS = ("imagesets", "splits", "split", "lists", "sets", "cfg", "config")
PROSE_STEMS = ("readme", "licen", "notes", "requirements", "copying", "citation")
NAMED = "named"  # the split of the files in a list that was itself given as the data


@dataclass(frozen=True, slots=True)
class Candidate:
    """A file that may hold labels. Its content decides."""

    path: str
    splits: frozenset[str]
    subset: str | None = None  # of a CVAT project
    spans_splits: bool = False  # whether each of its images goes with the split of its own folder or list


@dataclass
class Source:
    """One DATA argument, with the label files, images and YOLO configurations found in it."""

    path: Path
    root: Path  # the folder that names are relative to
    candidates: list[Candidate] = field(default_factory=list)
    images: dict[str, frozenset[str]] = field(default_factory=dict)  # in its folders, labelled or not, with splits
    listed_images: set[str] = field(default_factory=set)  # those in the folders and lists of a YOLO configuration
    config: YoloConfig | None = None  # where the argument is such a file
    configs: list[YoloConfig] = field(default_factory=list)  # all that its folders hold
    problems: list[Problem] = field(default_factory=list)
    is_one_file: bool = False
    index: SplitIndex | None = None  # of its folders

    @property
    def splits(self) -> frozenset[str]:
        """The splits that have a label file."""
        return frozenset().union(*{candidate.splits for candidate in self.candidates})


def existing_path(given: StrPath) -> Path:
    """Return an absolute path. A file that is a link keeps its place, since its images are beside the link."""
    try:
        path = Path(given).expanduser()
        if os.fspath(given) and path.is_dir():
            return path.resolve()
        if path.is_file():
            return path.parent.resolve() / path.name
    except (OSError, ValueError, RuntimeError) as error:
        raise RareboxError(f"{given}: cannot be read: {getattr(error, 'strerror', None) or error}.") from error
    raise RareboxError(f"{given}: there is no such file or folder.")


def discover(given: StrPath) -> Source:
    """Find the label files and images of one DATA argument, and the split of each."""
    path = existing_path(given)
    if path.is_dir():
        return _from_folder(path)
    if _is_config(path.as_posix()):
        return _from_config(path)
    if path.suffix.lower() == ".txt" and _first_lines(path.as_posix()) and not _has_rows(path.as_posix()):
        return _from_list(path)
    if why_unread(path.as_posix()):
        raise RareboxError(f"{path}: cannot be read as an image. Convert it to PNG, TIFF or JPEG.")
    if not _may_hold_labels(path.as_posix()) and path.suffix.lower() not in csv_boxes.SUFFIXES:
        raise RareboxError(f"{path}: is not an annotation file. Give {FORMATS}, or an unpacked folder of them.")
    whole = [Candidate(path.as_posix(), frozenset({UNSPLIT}))]
    return Source(path, path.parent, _cvat_subsets(path.as_posix()) or whole, is_one_file=True)


def _from_folder(root: Path) -> Source:
    files = list(walk(root))
    labels = list(filter(_may_hold_labels, files))
    may_be_yolo = not labels or any(stem_and_suffix(file)[1] == ".txt" for file in labels)
    folders = dict.fromkeys(file.rpartition("/")[0] for file in files if _is_config(file))
    configs = [config for folder in folders if may_be_yolo and (config := yolo_config.config_in(Path(folder)))]
    declared = [folder for config in configs if config.file.parent == root for folder in _declared_folders(config)]
    files += [file for folder in declared if not folder.is_relative_to(root) for file in _yolo_files(folder)]
    source = _gather(Source(root, root), files, configs)
    if not source.candidates and (twins := _label_folders(root)):
        return _gather(Source(root, root), [*files, *walk(twins[0])], configs)
    return source


def _from_config(path: Path) -> Source:
    config = yolo_config.read_config(path)
    if config is None:
        raise RareboxError(f"{path}: names no classes. A YOLO configuration lists them under `names`.")
    folders = list(_declared_folders(config))
    if not folders or config.missing:
        folders.append(path.parent)
    files = [file for folder in folders for file in _yolo_files(folder)]
    return _gather(Source(path, path.parent, config=config), files, [config])


def _yolo_files(folder: Path) -> Iterator[str]:
    return (file for file in walk(folder) if is_image(file) or stem_and_suffix(file)[1] == ".txt")


def _from_list(path: Path) -> Source:
    root = _scope_of_list(path)
    source = _gather(Source(path, root), list(walk(root)), [])
    splits = SplitIndex(root, [*source.images, *(candidate.path for candidate in source.candidates)])
    unmatched = splits.declare_list(NAMED, path, root)
    whole = frozenset({UNSPLIT})
    source.candidates = [Candidate(c.path, whole) for c in source.candidates if NAMED in splits.of(c.path)]
    source.images = {image: whole for image in source.images if NAMED in splits.of(image)}
    if not source.candidates and not source.images:
        raise RareboxError(f"{path}: is neither YOLO rows nor a list of images under {root}. Give {FORMATS}.")
    source.problems = _unmatched(path, unmatched)
    return source


def _gather(source: Source, files: list[str], configs: list[YoloConfig]) -> Source:
    files = list(dict.fromkeys(files))
    images = [file for file in files if is_image(file)]
    stems = {fold(stem_and_suffix(image)[0]) for image in images}
    labels, others = _sort_label_files([file for file in files if _may_hold_labels(file)], stems, bool(configs))
    source.configs, splits = configs, SplitIndex(source.root, [*labels, *images])
    source.index = splits
    declared = {(split, place, config.file.parent) for config in configs for split, place in config.places}
    for split, place, home in sorted(declared):
        if place.is_dir():
            splits.declare_folder(split, place, home)
        else:
            source.problems += _unmatched(place, splits.declare_list(split, place, _scope_of_list(place)))
    for path in map(Path, others):
        if (split := _split_of_list(path)) and not declared:
            splits.declare_list(split, path, _scope_of_list(path))
    source.problems += unread_images(files)
    source.problems += [
        Problem("missing-split", str(config.file), f"has `{entry}`, which is not found.")
        for config in configs
        for entry in config.missing
    ]
    source.images = {image: splits.of(image) for image in images}
    source.listed_images = set(filter(splits.is_declared, images)) if declared else set()
    source.candidates = list(_candidates(labels, splits, source.images))
    return source


def unread_images(files: Iterable[str]) -> list[Problem]:
    """Return a problem for each file that may be an image but cannot be used, such as a DICOM or camera raw file."""
    return [Problem("unread-image", file, reason) for file in files if (reason := why_unread(file))]


def unread_label_files(source: Source) -> list[str]:
    """Return the files of a source that may be labels in a format that is not read, likeliest first."""
    read = {candidate.path for candidate in source.candidates}
    stems = {fold(stem_and_suffix(image)[0]) for image in source.images}
    files = [
        file
        for file in (walk(source.root) if source.path.is_dir() else ())
        if file.lower().endswith(OTHER_LABEL_SUFFIXES) and file not in read and not _is_config(file)
        if not fold(basename(file)).startswith(PROSE_STEMS) and not _split_of_list(Path(file))
    ]
    return sorted(files, key=lambda file: fold(stem_and_suffix(file)[0]) not in stems)


def _candidates(labels: list[str], splits: SplitIndex, images: dict[str, frozenset[str]]) -> Iterator[Candidate]:
    """Give each file its splits. One that is in none by its place or its name follows its images."""
    by_stem: dict[str, frozenset[str]] = {}
    for image, own in images.items():
        key = fold(stem_and_suffix(image)[0])
        by_stem[key] = by_stem[key] | own if key in by_stem else own
    of_images = frozenset({UNSPLIT}).union(*set(images.values()))
    for file in labels:
        (stem, suffix), own = stem_and_suffix(file), splits.of(file)
        namesakes = by_stem.get(fold(stem), frozenset())
        may_label_many = suffix != ".txt" and not namesakes and not splits.by_folder_name(file)
        if own == {UNSPLIT} and namesakes and UNSPLIT not in namesakes:
            yield Candidate(file, namesakes)
        elif may_label_many and (subsets := _cvat_subsets(file)):
            yield from subsets
        elif may_label_many and (split := split_of_file(stem)) and _labels_many_images(file):
            yield Candidate(file, frozenset({split}))
        elif may_label_many and own <= {UNSPLIT, UNLISTED} and len(of_images) > 1 and _labels_many_images(file):
            yield Candidate(file, of_images, spans_splits=True)
        else:
            yield Candidate(file, own)


def _sort_label_files(files: list[str], image_stems: set[str], has_config: bool) -> tuple[list[str], list[str]]:
    """Return the files that may hold labels, and the other text files, which may list images."""
    texts: dict[str, list[str]] = {}
    for file in files:
        if stem_and_suffix(file)[1] == ".txt":
            texts.setdefault(file.rpartition("/")[0], []).append(file)
    others = []
    for folder, group in texts.items():
        is_for_labels = fold(basename(folder)) in LABEL_FOLDERS
        has_rows = "/imagesets/" not in fold(folder + "/") and any(map(_has_rows, group))
        for file in group:
            stem = stem_and_suffix(file)[0]
            if fold(stem) in image_stems:
                is_label = has_rows or has_config or is_for_labels or not _first_lines(file)
            elif has_rows or is_for_labels:
                # Even a file that makes no sense is read, so that its fault is reported and its boxes are not lost.
                is_other = split_of_folder(stem) or fold(stem).startswith(PROSE_STEMS)
                is_label = _has_rows(file) or (not is_other and (has_rows or not _first_lines(file)))
            else:
                is_label = False
            others += [] if is_label else [file]
    passed_over = set(others)
    return [file for file in files if file not in passed_over], others


def _has_rows(file: str) -> bool:
    return any(map(yolo.looks_like_row, _first_lines(file)))


def _may_hold_labels(file: str) -> bool:
    if file.lower().endswith(csv_boxes.SUFFIXES):  # most tables beside images are not boxes
        return csv_boxes.find_header(_head(file).splitlines()) is not None
    return file.lower().endswith(LABEL_SUFFIXES) and not _is_config(file)


def _is_config(file: str) -> bool:
    if basename(file).lower() == yolo_config.LABEL_STUDIO_NOTES:  # which may also label an image called notes.jpg
        return yolo_config.read_config(Path(file)) is not None
    return yolo_config.may_be_config(basename(file))


def _head(file: str) -> str:
    """Return a file's start, only to tell its kind. Reading it in earnest is what reports its faults."""
    try:
        with Path(file).open("rb") as stream:
            return stream.read(1024).replace(b"\0", b"").decode("ascii", "ignore")
    except OSError:
        return ""


def _first_lines(file: str) -> list[str]:
    return [text for line in _head(file).splitlines() if (text := line.partition("#")[0].strip())]


def _labels_many_images(file: str) -> bool:
    """Tell test.json, which is a split, from test_1.json, which labels one image."""
    if stem_and_suffix(file)[1] == ".xml":
        return "<annotations" in _head(file)
    if stem_and_suffix(file)[1] in csv_boxes.SUFFIXES:
        return True
    is_large = Path(file).is_file() and Path(file).stat().st_size > 20 * MEGABYTE  # and not worth parsing twice
    document = None if is_large else read_json(Path(file), coco.compact)
    return is_large or coco.recognises(document) or label_studio.recognises(document)


def _cvat_subsets(file: str) -> list[Candidate]:
    if stem_and_suffix(file)[1] != ".xml" or "<annotations" not in _head(file):
        return []
    splits = {subset: split_of_folder(subset) for subset in sorted(cvat.subsets(read_xml(Path(file))))}
    return [Candidate(file, frozenset({split}), subset) for subset, split in splits.items()] if len(splits) > 1 else []


def _split_of_list(path: Path) -> str:
    if "imagesets" not in (fold(folder.name) for folder in path.parents[:2]):
        return split_of_folder(path.stem)
    # VOC has other lists for segmentation and layout, and train_val.txt lists the class "train".
    return SPLIT_WORDS.get(fold(path.stem), UNSPLIT) if fold(path.parent.name) in ("main", "imagesets") else UNSPLIT


def _scope_of_list(path: Path) -> Path:
    """Return the folder whose files a list may name."""
    return next((folder.parent for folder in path.parents[:2] if fold(folder.name) in LIST_FOLDERS), path.parent)


def _unmatched(path: Path, lines: list[str]) -> list[Problem]:
    cause = "for which there is neither an image nor a label file"
    return [Problem("missing-image", str(path), f"lists {line}, {cause}.") for line in lines]


def _label_folders(images: Path) -> list[Path]:
    """Return the `labels` folder that mirrors an `images` folder, if there is one."""
    outer = [folder for folder in (images, *images.parents) if fold(folder.name) in IMAGE_FOLDERS][:1]
    return [twin for folder in outer if (twin := folder.with_name("labels") / images.relative_to(folder)).is_dir()]


def _declared_folders(config: YoloConfig) -> Iterator[Path]:
    for _, place in config.places:
        yield from [place, *_label_folders(place)] if place.is_dir() else [_scope_of_list(place)]
