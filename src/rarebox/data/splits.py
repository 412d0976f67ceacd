"""Which files are for training and which are held out, by their folders' names or by lists."""

import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from rarebox.data.walk import IMAGE_FOLDERS, LABEL_FOLDERS, fold, is_image, split_name
from rarebox.files.parsing import read_lines

UNSPLIT, UNLISTED = "", "unlisted"
HELD_OUT = frozenset({"valid", "test"})
PART_WORDS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valset", "minival", "eval"), "valid"),
    **dict.fromkeys(("test", "testing", "testset", "holdout", "heldout"), "test"),
    "trainval": "trainval",
}
_LAYOUT_WORDS = {*IMAGE_FOLDERS, *LABEL_FOLDERS}
_FILLER_WORDS = _LAYOUT_WORDS | {"set", "data", "dataset", "split", "obj", "dev", "voc", "coco", "yolo", "json", "v"}


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[^\W\d_A-Z]+|[A-Z]+(?![a-z])", name)}


def part_of_file(stem: str) -> str:
    """Return the part that a name such as instances_val2017 speaks of."""
    parts = {PART_WORDS[word] for word in _words(stem) if word in PART_WORDS}
    return "trainval" if parts == {"train", "valid"} else parts.pop() if len(parts) == 1 else UNSPLIT


@lru_cache(maxsize=4096)
def part_of_folder(relative: str) -> str:
    """Return the part of the outermost folder that is named for one. `test_tubes` is not."""
    for name in relative.split("/"):
        if (part := part_of_file(name)) and _words(name) <= _FILLER_WORDS | PART_WORDS.keys():
            return part
    return UNSPLIT


@lru_cache(maxsize=2**16)
def _steps(folder: str) -> tuple[str, ...]:
    """Return a folder's steps, less those in which an image's path and its label's path differ."""
    return tuple(step for step in fold(folder).split("/") if step not in _LAYOUT_WORDS and step not in ("", ".", ".."))


def _shared_tail(first: tuple[str, ...], second: tuple[str, ...]) -> int:
    pairs = list(zip(reversed(first), reversed(second), strict=False))
    return next((count for count, (a, b) in enumerate(pairs) if a != b), len(pairs))


class SplitIndex:
    """The parts of the label files and images under one folder."""

    def __init__(self, root: Path, files: Iterable[str]) -> None:
        self._root = root.as_posix().rstrip("/") + "/"
        self._by_stem: dict[str, list[str]] = {}
        for file in files:
            stem = fold(split_name(file)[0])
            # Also by its folder, because a thousand videos may each have a frame_0001.
            for key in {stem, "/".join([*_steps(file.rpartition("/")[0])[-1:], stem])}:
                self._by_stem.setdefault(key, []).append(file)
        self._listed: dict[str, set[str]] = {}
        self._folders: list[tuple[tuple[str, ...], str]] = []
        self._declared: dict[str, set[str]] = {}  # by the folder that the declarations govern
        self._of_folder: dict[str, frozenset[str]] = {}

    def declare_folder(self, part: str, folder: Path, scope: Path) -> None:
        self._folders.append((_steps(folder.as_posix()), part))
        self._declared.setdefault(scope.as_posix() + "/", set()).add(part)

    def declare_list(self, part: str, path: Path, scope: Path) -> list[str]:
        """Put the files that a list names in a part, and return the lines that name none."""
        prefix, unmatched = scope.as_posix() + "/", []
        for line in filter(None, read_lines(path)):
            # VOC's lists for one class add 1, 0 or -1, of which the last says that the class is not there.
            name, _, mark = line.replace("\\", "/").rpartition(" ")
            if not name or mark not in ("1", "0", "-1") or fold(line) in self._by_stem:
                name, mark = line.replace("\\", "/"), "1"
            if mark == "-1":
                continue
            files = self._named(name.strip(), prefix)
            for file in files:
                self._listed.setdefault(file, set()).add(part)
            if files:
                self._declared.setdefault(prefix, set()).add(part)
            else:
                unmatched.append(line)
        return unmatched

    def _named(self, name: str, prefix: str) -> list[str]:
        folder, _, base = name.rpartition("/")
        stem = split_name(base)[0] if is_image(base) or split_name(base)[1] in (".xml", ".txt") else base
        files = self._by_stem.get("/".join([*_steps(folder)[-1:], fold(stem)])) or self._by_stem.get(fold(stem), [])
        files = [file for file in files if file.startswith(prefix)]
        if len(files) < 2 or not folder:
            return files
        shared = [_shared_tail(_steps(folder), _steps(file.rpartition("/")[0])) for file in files]
        return [file for file, count in zip(files, shared, strict=True) if count == max(shared)]

    def of(self, file: str) -> frozenset[str]:
        if listed := self._listed.get(file):
            return frozenset(listed - {"trainval"} or {"train"})
        folder = file.rpartition("/")[0] + "/"
        if folder not in self._of_folder:
            self._of_folder[folder] = self._of_unlisted(folder)
        return self._of_folder[folder]

    def by_folder_name(self, file: str) -> str:
        folder = file.rpartition("/")[0] + "/"
        return part_of_folder(folder.removeprefix(self._root)) if folder.startswith(self._root) else UNSPLIT

    def _of_unlisted(self, folder: str) -> frozenset[str]:
        steps = _steps(folder)
        within = [(len(outer), part) for outer, part in self._folders if steps[: len(outer)] == outer]
        if within:
            deepest = max(within)[0]
            inner = part_of_folder("/".join(steps[deepest:]))  # `train: .` does not make test/ training data
            return frozenset([inner] if inner in HELD_OUT else [part for depth, part in within if depth == deepest])
        declared = {part for scope, parts in self._declared.items() if folder.startswith(scope) for part in parts}
        named = self.by_folder_name(folder)
        rivals = {named} if named in HELD_OUT else {"train", "trainval"}
        return frozenset({UNLISTED if declared & rivals else named})
