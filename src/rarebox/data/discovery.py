"""From a path that the user gave to the files that may hold its labels, and the part that each belongs to."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rarebox.data.documents import read_json, read_xml
from rarebox.data.formats import coco, cvat, yolo, yolo_config
from rarebox.data.formats.yolo_config import YoloConfig
from rarebox.data.limits import MEGABYTE
from rarebox.data.parts import UNSPLIT, Parts, part_of_file, part_of_folder
from rarebox.data.records import Problem
from rarebox.data.tree import IMAGE_FOLDERS, LABEL_FOLDERS, fold, is_image, split_name, walk
from rarebox.errors import RareboxError
from rarebox.files import StrPath

FORMATS = "COCO, LVIS or LabelMe JSON, VOC or CVAT XML, or YOLO text"
NAMED = "named"  # the part of the files in a list that was itself given as the data


@dataclass(frozen=True, slots=True)
class Candidate:
    """A file that may hold labels. Its content decides."""

    path: str
    parts: frozenset[str]
    subset: str | None = None  # of a CVAT project


@dataclass
class Source:
    """One DATA argument."""

    path: Path
    root: Path  # the folder that names are relative to
    candidates: list[Candidate] = field(default_factory=list)
    images: dict[str, frozenset[str]] = field(default_factory=dict)  # in its folders, labelled or not, with parts
    config: YoloConfig | None = None  # where the argument is such a file
    problems: list[Problem] = field(default_factory=list)
    is_one_file: bool = False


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
    path = existing_path(given)
    if path.is_dir():
        return _from_folder(path)
    if yolo_config.may_be_config(path.name):
        return _from_config(path)
    if path.suffix.lower() == ".txt" and (line := _first_line(path.as_posix())) and not yolo.looks_like_row(line):
        return _from_list(path)
    if not _may_hold_labels(path.as_posix()):
        raise RareboxError(f"{path}: is not an annotation file. Give {FORMATS}, or a folder that holds them.")
    whole = [Candidate(path.as_posix(), frozenset({UNSPLIT}))]
    return Source(path, path.parent, _cvat_subsets(path.as_posix()) or whole, is_one_file=True)


def _from_folder(root: Path) -> Source:
    files = list(walk(root))
    folders = dict.fromkeys(file.rpartition("/")[0] for file in files if yolo_config.may_be_config(_base(file)))
    has_text = any(split_name(file)[1] == ".txt" for file in files)
    configs = [config for folder in folders if has_text and (config := yolo_config.config_in(Path(folder)))]
    if not any(map(_may_hold_labels, files)):
        configs = [config for folder in folders if (config := yolo_config.config_in(Path(folder)))]
        outside = [folder for config in configs for folder in _declared_folders(config)] or _label_folders(root)
        files += [file for folder in outside if not folder.is_relative_to(root) for file in walk(folder)]
    return _gather(Source(root, root), files, configs)


def _from_config(path: Path) -> Source:
    config = yolo_config.read_config(path)
    if config is None:
        raise RareboxError(f"{path}: names no classes. A YOLO configuration lists them under `names`.")
    folders = list(_declared_folders(config))
    if not folders or any(place is None for _, place in config.places):
        folders.append(path.parent)
    files = [file for folder in folders for file in walk(folder) if is_image(file) or split_name(file)[1] == ".txt"]
    return _gather(Source(path, path.parent, config=config), files, [config])


def _from_list(path: Path) -> Source:
    root = _scope_of_list(path)
    source = _gather(Source(path, root), list(walk(root)), [])
    parts = Parts(root, [*source.images, *(candidate.path for candidate in source.candidates)])
    unmatched = parts.declare_list(NAMED, path, root)
    whole = frozenset({UNSPLIT})
    source.candidates = [Candidate(c.path, whole) for c in source.candidates if NAMED in parts.of(c.path)]
    source.images = {image: whole for image in source.images if NAMED in parts.of(image)}
    if not source.candidates and not source.images:
        raise RareboxError(f"{path}: is neither YOLO rows nor a list of images under {root}. Give {FORMATS}.")
    source.problems = [_unmatched(path, line) for line in unmatched]
    return source


def _gather(source: Source, files: list[str], configs: list[YoloConfig]) -> Source:
    files = list(dict.fromkeys(files))
    images = [file for file in files if is_image(file)]
    stems = {fold(split_name(image)[0]) for image in images}
    labels, lists = _sort_label_files([file for file in files if _may_hold_labels(file)], stems, bool(configs))
    parts = Parts(source.root, [*labels, *images])
    declared = [(part, place, config) for config in configs for part, place in config.places if place]
    for part, place, config in declared:
        if place.is_dir():
            parts.declare_folder(part, place, config.file.parent)
        else:
            source.problems += [_unmatched(place, line) for line in parts.declare_list(part, place, place.parent)]
    for path in map(Path, [] if declared else lists):
        if part := part_of_folder(path.stem):
            parts.declare_list(part, path, _scope_of_list(path))
    source.images = {image: parts.of(image) for image in images}
    for file in labels:
        stem, suffix = split_name(file)
        if suffix != ".txt" and fold(stem) not in stems and not parts.by_folder_name(file):
            if subsets := _cvat_subsets(file):
                source.candidates += subsets
                continue
            if (part := part_of_file(stem)) and _labels_many_images(file):
                source.candidates.append(Candidate(file, frozenset({part})))
                continue
        source.candidates.append(Candidate(file, parts.of(file)))
    return source


def _sort_label_files(files: list[str], image_stems: set[str], has_config: bool) -> tuple[list[str], list[str]]:
    """Return the files that may hold labels, and the other text files, which may list images."""
    texts: dict[str, list[str]] = {}
    for file in files:
        if split_name(file)[1] == ".txt":
            texts.setdefault(file.rpartition("/")[0], []).append(file)
    others = []
    for folder, group in texts.items():
        is_for_labels = fold(_base(folder)) in LABEL_FOLDERS
        has_rows = "/imagesets/" not in fold(folder + "/") and any(yolo.looks_like_row(_first_line(f)) for f in group)
        for file in group:
            has_image = fold(split_name(file)[0]) in image_stems
            if has_image and (has_rows or has_config or is_for_labels):
                continue
            line = _first_line(file)
            if line:
                is_label = has_rows and (yolo.looks_like_row(line) or _is_numbered(file, line))
            else:
                is_label = has_image or ((has_rows or is_for_labels) and not part_of_folder(split_name(file)[0]))
            if not is_label:
                others.append(file)
    passed_over = set(others)
    return [file for file in files if file not in passed_over], others


def _is_numbered(file: str, line: str) -> bool:
    """Tell whether a file starts as a label row does, however it goes on."""
    return line.split()[0].isdecimal() and not part_of_folder(split_name(file)[0])


def _base(path: str) -> str:
    return path.rpartition("/")[2]


def _may_hold_labels(file: str) -> bool:
    return file.lower().endswith((".json", ".json.gz", ".xml", ".txt")) and not yolo_config.may_be_config(_base(file))


def _head(file: str) -> str:
    """Return a file's start, only to tell its kind. Reading it in earnest is what reports its faults."""
    try:
        with Path(file).open("rb") as stream:
            return stream.read(1024).replace(b"\0", b"").decode("ascii", "ignore")
    except OSError:
        return ""


def _first_line(file: str) -> str:
    return next((text for line in _head(file).splitlines() if (text := line.partition("#")[0].strip())), "")


def _labels_many_images(file: str) -> bool:
    """Tell test.json, which is a part, from test_1.json, which labels one image."""
    if split_name(file)[1] == ".xml":
        return "<annotations" in _head(file)
    return Path(file).stat().st_size > 20 * MEGABYTE or coco.recognises(read_json(Path(file), coco.compact))


def _cvat_subsets(file: str) -> list[Candidate]:
    if split_name(file)[1] != ".xml" or "<annotations" not in _head(file):
        return []
    parts = {subset: part_of_folder(subset) for subset in sorted(cvat.subsets(read_xml(Path(file))))}
    return [Candidate(file, frozenset({part}), subset) for subset, part in parts.items()] if len(parts) > 1 else []


def _scope_of_list(path: Path) -> Path:
    return next((folder.parent for folder in path.parents[:2] if fold(folder.name) == "imagesets"), path.parent)


def _unmatched(path: Path, line: str) -> Problem:
    return Problem("missing-image", str(path), f"lists {line}, for which there is neither an image nor a label file.")


def _label_folders(images: Path) -> list[Path]:
    """Return the `labels` folder that mirrors an `images` folder, if there is one."""
    outer = [folder for folder in (images, *images.parents) if fold(folder.name) in IMAGE_FOLDERS][:1]
    return [twin for folder in outer if (twin := folder.with_name("labels") / images.relative_to(folder)).is_dir()]


def _declared_folders(config: YoloConfig) -> Iterator[Path]:
    for _, place in config.places:
        if place:
            yield from [place, *_label_folders(place)] if place.is_dir() else [place.parent]
