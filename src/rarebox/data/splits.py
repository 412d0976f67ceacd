"""Which files are for training and which are held out, by their folders' names or by lists."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate, takewhile
from operator import eq
from pathlib import Path

from rarebox.data.walk import IMAGE_FOLDERS, LABEL_FOLDERS, fold, is_image, stem_and_suffix
from rarebox.files.parsing import read_lines

UNSPLIT, UNLISTED = "", "unlisted"
HELD_OUT = frozenset({"valid", "test"})
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valset", "minival", "eval"), "valid"),
    **dict.fromkeys(("test", "testing", "testset", "holdout", "heldout"), "test"),
    "trainval": "trainval",
}
_LAYOUT_WORDS = {*IMAGE_FOLDERS, *LABEL_FOLDERS}
_FILLER_WORDS = _LAYOUT_WORDS | {"set", "data", "dataset", "split", "obj", "dev", "voc", "coco", "yolo", "json", "v"}


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[^\W\d_A-Z]+|[A-Z]+(?![a-z])", name)]


def split_of_file(stem: str) -> str:
    """Return the split that a name such as instances_val2017 contains."""
    splits = {SPLIT_WORDS[word] for word in _words(stem) if word in SPLIT_WORDS}
    return "trainval" if splits == {"train", "valid"} else splits.pop() if len(splits) == 1 else UNSPLIT


@lru_cache(maxsize=4096)
def split_of_folder(relative: str) -> str:
    """Return the split of the outermost folder that is named for one. `test_tubes` is not."""
    for name in relative.split("/"):
        if (split := split_of_file(name)) and set(_words(name)) <= _FILLER_WORDS | SPLIT_WORDS.keys():
            return split
    return UNSPLIT


def _splits_by_siblings(folders: Iterable[str]) -> dict[str, str]:
    """Return the splits of folders such as NAME-train and NAME-test-dev, which only count beside one another.

    Alone, `blood_test` or `freight-train` is just a name.
    """
    groups: dict[tuple[str, ...], dict[str, str]] = {}
    for folder in folders:
        parent, _, name = folder.rpartition("/")
        if split := split_of_file(name):
            words = _words(name)
            at = next(index for index, word in enumerate(words) if word in SPLIT_WORDS)
            groups.setdefault((parent, *(words[:at] or words[at + 1 :])), {})[folder] = split
    return {folder: split for own in groups.values() if len(set(own.values())) > 1 for folder, split in own.items()}


@lru_cache(maxsize=2**16)
def _steps(folder: str) -> tuple[str, ...]:
    """Return a folder's steps, less those in which an image's path and its label's path differ."""
    return tuple(step for step in fold(folder).split("/") if step not in _LAYOUT_WORDS and step not in ("", ".", ".."))


class SplitIndex:
    """The splits of the label files and images under one folder."""

    def __init__(self, root: Path, files: Iterable[str]) -> None:
        self._root = root.as_posix().rstrip("/") + "/"
        self._by_stem: dict[str, list[str]] = {}
        folders = set()
        for file in files:
            folders.add(file.rpartition("/")[0])
            stem = fold(stem_and_suffix(file)[0])
            # Also by its folder, because a thousand videos may each have a frame_0001.
            for key in {stem, "/".join([*_steps(file.rpartition("/")[0])[-1:], stem])}:
                self._by_stem.setdefault(key, []).append(file)
        inner = (Path(folder.removeprefix(self._root)) for folder in folders if folder.startswith(self._root))
        self._by_siblings = _splits_by_siblings({at.as_posix() for path in inner for at in (path, *path.parents)})
        self._listed: dict[str, set[str]] = {}
        self._folders: list[tuple[tuple[str, ...], str]] = []
        self._declared: dict[str, set[str]] = {}  # by the folder that the declarations govern
        self._of_folder: dict[str, frozenset[str]] = {}

    def declare_folder(self, split: str, folder: Path, scope: Path) -> None:
        """Put a folder in a split, as a configuration in the folder `scope` does."""
        self._folders.append((_steps(folder.as_posix()), split))
        self._declared.setdefault(scope.as_posix() + "/", set()).add(split)

    def declare_list(self, split: str, path: Path, scope: Path) -> list[str]:
        """Put the files that a list names in a split, and return the lines that name none."""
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
                self._listed.setdefault(file, set()).add(split)
            if files:
                self._declared.setdefault(prefix, set()).add(split)
            else:
                unmatched.append(line)
        return unmatched

    def _named(self, name: str, prefix: str) -> list[str]:
        folder, _, base = name.rpartition("/")
        stem = stem_and_suffix(base)[0] if is_image(base) or stem_and_suffix(base)[1] in (".xml", ".txt") else base
        files = self._by_stem.get("/".join([*_steps(folder)[-1:], fold(stem)])) or self._by_stem.get(fold(stem), [])
        files = [file for file in files if file.startswith(prefix)]
        if len(files) < 2 or not folder:
            return files
        tails = (map(eq, reversed(_steps(folder)), reversed(_steps(file.rpartition("/")[0]))) for file in files)
        shared = [sum(takewhile(bool, tail)) for tail in tails]
        return [file for file, count in zip(files, shared, strict=True) if count == max(shared)]

    def of(self, file: str) -> frozenset[str]:
        """Return a file's splits: by the lists that name it, or else by its folder."""
        if listed := self._listed.get(file):
            return frozenset(listed - {"trainval"} or {"train"})
        folder = file.rpartition("/")[0] + "/"
        if folder not in self._of_folder:
            self._of_folder[folder] = self._of_unlisted(folder)
        return self._of_folder[folder]

    def by_folder_name(self, file: str) -> str:
        """Return the split that the names of a file's folders give, whatever lists say."""
        folder = file.rpartition("/")[0] + "/"
        steps = folder.removeprefix(self._root).split("/") if folder.startswith(self._root) else []
        splits = (self._by_siblings.get(outer) or split_of_folder(outer) for outer in accumulate(steps, "{}/{}".format))
        return next(filter(None, splits), UNSPLIT)

    def is_declared(self, file: str) -> bool:
        """Return whether a file is in a declared list or folder."""
        steps = _steps(file.rpartition("/")[0])
        return file in self._listed or any(steps[: len(outer)] == outer for outer, _ in self._folders)

    def _of_unlisted(self, folder: str) -> frozenset[str]:
        steps = _steps(folder)
        within = [(len(outer), split) for outer, split in self._folders if steps[: len(outer)] == outer]
        if within:
            deepest = max(within)[0]
            inner = split_of_folder("/".join(steps[deepest:]))  # `train: .` does not make test/ training data
            return frozenset([inner] if inner in HELD_OUT else [split for depth, split in within if depth == deepest])
        declared = {split for scope, splits in self._declared.items() if folder.startswith(scope) for split in splits}
        named = self.by_folder_name(folder)
        competing = {named} if named in HELD_OUT else {"train", "trainval"}
        return frozenset({UNLISTED if declared & competing else named})
