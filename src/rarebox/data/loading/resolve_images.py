"""Finds the image file that a label refers to, however its path was written."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import cache
from itertools import product
from pathlib import Path

from rarebox.data.formats.label_studio import original_name
from rarebox.data.formats.labelme import unpack_image
from rarebox.data.formats.raw import ImageRecord, RawAnnotations
from rarebox.data.loading.discover import Source
from rarebox.data.splits import split_of_file, split_of_folder
from rarebox.data.walk import IMAGE_FOLDERS, LABEL_FOLDERS, Listing, fold, index_images, listing, stem_and_suffix, walk


class MatchKind(IntEnum):
    """How an image was found, surest first."""

    AS_WRITTEN = 0
    IN_A_USUAL_FOLDER = 1
    BY_PATH_END = 2
    BY_NAME = 3
    BY_UPLOADED_NAME = 4


def _as_uploaded(name: str) -> str:
    """Return a name as web tools store it, with underscores for spaces and without other punctuation."""
    return re.sub(r"[^-\w.]", "", re.sub(r"\s", "_", fold(name)))


_NAME_KEYS: dict[MatchKind, Callable[[str], str]] = {MatchKind.BY_NAME: fold, MatchKind.BY_UPLOADED_NAME: _as_uploaded}


class ImageResolver:
    """Finds the images of one source. Each folder is listed once, so that no image costs a system call."""

    def __init__(self, source: Source, images: Path | None) -> None:
        self._source, self._images = source, images
        self._root = source.root.as_posix().rstrip("/") + "/"
        self._listing = cache(listing)
        self._anchors = cache(self._find_anchors)
        self._folders = cache(self._find_folders)
        self._subfolders = cache(self._find_subfolders)
        self._inner_folders = cache(self._find_inner_folders)
        self._by_name = cache(self._find_by_name)
        self._files = cache(lambda folder: list(walk(folder, strict=False)))
        self._index = cache(lambda folder, key: index_images(self._files(folder), key))

    def locate(self, raw: RawAnnotations, *, search: bool) -> None:
        """Fill in each record's path and name. Only with `search` are whole trees searched for a base name."""
        if raw.file_per_image:
            _drop_stale_references(raw)
        claims: dict[str, tuple[MatchKind, ImageRecord]] = {}
        contested: dict[str, list[tuple[MatchKind, ImageRecord]]] = {}
        folder, hint = raw.file.parent.as_posix(), raw.file.name
        for record in raw.records:
            if raw.file_per_image:
                folder, hint = record.file.as_posix().rpartition("/")[0], ""
            match, paths = self._find(record, folder, hint)
            if not paths and search:
                match, paths = self._search(record, Path(folder), hint)
            record.found = len(paths) == 1
            record.path = paths[0] if record.found else posixpath.join(self._images or folder, record.references[0])
            if len(paths) > 1:
                choices = f"{paths[0]} or {paths[1]}"
                message = f"its image may be {choices}. Rename one{'' if self._images else ', or give --images'}."
                raw.report("ambiguous-image", record, message, fatal=True)
            elif paths and (first := claims.setdefault(record.path, (match, record)))[1] is not record:
                contested.setdefault(record.path, [first]).append((match, record))
        for claimants in contested.values():
            _resolve_conflict(raw, claimants)
        for match, record in claims.values():
            if record.found:
                self._report_guess(raw, match, record)
        for record in raw.records:
            as_written = self._source.is_one_file and not raw.file_per_image
            record.name = record.references[0] if as_written else self.name_of(record.path)
            if search and raw.format == "labelme" and not record.found and (unpacked := unpack_image(record.file)):
                record.found, record.path = True, unpacked.as_posix()
                raw.report("embedded-image", record, "its image is not found, so the copy inside it is used.")

    def _report_guess(self, raw: RawAnnotations, match: MatchKind, record: ImageRecord) -> None:
        is_guess = match >= MatchKind.BY_NAME
        if raw.file_per_image:
            folder, _, name = record.path.rpartition("/")
            written, own = record.references[0].rpartition("/")[2], record.file.stem
            names = fold(name), fold(stem_and_suffix(name)[0])
            is_guess = is_guess or (fold(written) not in names and fold(stem_and_suffix(written)[0]) not in names)
            if fold(own) not in names and (namesakes := self._listing(folder).matches(own)):
                raw.report("two-images", record, f"labels {name}, as it says, and not its namesake {namesakes[0]}.")
        if is_guess:
            raw.report("found-by-name", record, f"its image is not where it says, and is taken to be {record.path}.")

    def name_of(self, path: str) -> str:
        """Return an image's name: its path from the source or from --images, or else from their common folder."""
        if path.startswith(self._root):
            return path.removeprefix(self._root)
        if self._images and Path(path).is_relative_to(self._images):
            return Path(path).relative_to(self._images).as_posix()
        return posixpath.relpath(path, self._root)

    def _find(self, record: ImageRecord, folder: str, hint: str) -> tuple[MatchKind, list[str]]:
        best: tuple[MatchKind, list[str]] = (MatchKind.BY_NAME, [])
        for reference in record.references:
            inner, slash, name = reference.rpartition("/")
            for match, place in self._folders(folder, hint, inner + slash):
                if match >= best[0]:
                    break
                if names := place.matches(name):
                    best = match, [f"{place.folder}/{name}" for name in names]
        return best

    def _find_folders(self, folder: str, hint: str, inner: str) -> list[tuple[MatchKind, Listing]]:
        """Return the folders that `inner`, the folder in a reference, may mean."""
        steps = [step for step in inner.split("/") if step not in ("", ".", "..")]
        anchors = self._anchors(folder, hint)
        places = [(match, Path(anchor, inner).as_posix()) for match, anchor in anchors]
        for start in range(max(len(steps) - 8, 0), len(steps)):
            places += [(MatchKind.BY_PATH_END, "/".join([anchor, *steps[start:]])) for _, anchor in anchors]
        if inner.startswith("/") and self._images:  # --images outranks a path that happens to exist
            places = [*places[len(anchors) :], (MatchKind.BY_PATH_END, inner)]
        found: dict[str, MatchKind] = {}
        for match, place in sorted(places, key=lambda pair: pair[0]):
            found.setdefault(posixpath.normpath(place), match)
        return [(match, self._listing(place)) for place, match in found.items() if self._listing(place).files]

    def _find_anchors(self, folder: str, hint: str) -> list[tuple[MatchKind, str]]:
        """Return the folders that a relative path may start from. `hint` is a COCO or CVAT file's name."""
        near, root = Path(folder), self._source.root
        sure = [near] if hint else [near, *self._mirrors(near)]
        if self._images:
            given = [self._images / near.relative_to(root)] if near != root and near.is_relative_to(root) else []
            given += self._usual_folders(self._images, near, hint)
            sure = [*given, *sure] if hint else [near, *given, *sure[1:]]
        usual = [place for outer in (near, near.parent, root) for place in self._usual_folders(outer, near, hint)]
        usual += self._subfolders(root.parent, IMAGE_FOLDERS)
        ranked = {MatchKind.AS_WRITTEN: sure, MatchKind.IN_A_USUAL_FOLDER: list(dict.fromkeys(usual))}
        return [(match, place.as_posix()) for match, places in ranked.items() for place in places]

    def _find_subfolders(self, folder: Path, names: tuple[str, ...]) -> list[Path]:
        return [folder / name for name in self._listing(folder.as_posix()).folders if fold(name) in names]

    def _mirrors(self, near: Path) -> Iterator[Path]:
        """Yield images/a/b for labels/a/b."""
        for level in (near, *near.parents):
            if fold(level.name) in LABEL_FOLDERS:
                yield from (twin / near.relative_to(level) for twin in self._subfolders(level.parent, IMAGE_FOLDERS))
                return

    def _usual_folders(self, outer: Path, near: Path, hint: str) -> list[Path]:
        """Return the folders in `outer` that are named as the labels are, those named for images, and itself."""
        by_name, by_split = self._inner_folders(outer)
        words = fold(hint.partition(".")[0] or near.name).split("_")
        named = [place for start in range(len(words)) for place in by_name.get("_".join(words[start:]), [])]
        named += by_split.get(self._split(near, hint), [])
        within = [place for folder in named for place in (folder, *self._subfolders(folder, IMAGE_FOLDERS))]
        return [*within, *self._subfolders(outer, IMAGE_FOLDERS), outer, *self._subfolders(outer, ("data",))]

    def _find_inner_folders(self, outer: Path) -> tuple[dict[str, list[Path]], dict[str, list[Path]]]:
        """Return the folders in `outer` and in its images folder: by name, and by split where only one has it."""
        by_name: dict[str, list[Path]] = {}
        by_split: dict[str, list[Path]] = {}
        for holder in (*self._subfolders(outer, IMAGE_FOLDERS), outer):
            splits = {name: split_of_folder(name) for name in self._listing(holder.as_posix()).folders}
            counts = Counter(splits.values())
            for name, split in splits.items():
                by_name.setdefault(fold(name), []).append(holder / name)
                if split and counts[split] == 1:
                    by_split.setdefault(split, []).append(holder / name)
        return by_name, by_split

    def _split(self, near: Path, hint: str) -> str:
        inside = near.as_posix().removeprefix(self._root) if near.as_posix().startswith(self._root) else near.name
        return split_of_folder(inside) or self._folder_split(f"{near.as_posix()}/") or split_of_file(hint)

    def _folder_split(self, path: str) -> str:
        return self._source.index.by_folder_name(path) if self._source.index else ""

    def _search(self, record: ImageRecord, near: Path, hint: str) -> tuple[MatchKind, list[str]]:
        split = self._split(near, hint)
        trees = [self._images, near, self._source.root, *self._subfolders(self._source.root.parent, IMAGE_FOLDERS)]
        for match, tree, reference in product(_NAME_KEYS, filter(None, trees), record.references):
            folder, _, name = reference.rpartition("/")
            name = name if match == MatchKind.BY_NAME else original_name(name)
            if paths := self._by_name(tree, _NAME_KEYS[match], name, split or split_of_folder(folder)):
                return match, paths
        return MatchKind.BY_NAME, []

    def _find_by_name(self, tree: Path, key: Callable[[str], str], name: str, split: str) -> list[str]:
        paths = self._index(tree, key).get(key(name), [])
        # Splits often number their images alike, and a label for train/1.jpg must not land on test/1.jpg.
        folders = (Path(path).parent.relative_to(tree).as_posix() for path in paths)
        splits = [split_of_folder(at) or self._folder_split(path) for at, path in zip(folders, paths, strict=True)]
        return [path for path, its in zip(paths, splits, strict=True) if not split or its in (split, "")]


def _drop_stale_references(raw: RawAnnotations) -> None:
    """A copied or renamed label file often still names another's image. That image has its own label file."""

    def key(record: ImageRecord, stem: str) -> tuple[Path, str, str]:
        # Different relative paths lead to different images, even if the stems are the same.
        return record.file.parent, record.references[0] if record.references[0].startswith("../") else "", fold(stem)

    owned = {key(record, record.file.stem) for record in raw.records if len(record.references) > 1}
    for record in raw.records:
        if len(record.references) > 1:
            stem = stem_and_suffix(record.references[0])[0]
            if fold(stem) != fold(record.file.stem) and key(record, stem) in owned:
                message = f"names {record.references[0]}, which has its own label file, so its own name is used."
                raw.report("found-by-name", record, message)
                record.references = record.references[1:]


def _resolve_conflict(raw: RawAnnotations, claimants: list[tuple[MatchKind, ImageRecord]]) -> None:
    """Give an image that several labels lead to only to those that surely mean it."""
    best = min(match for match, _ in claimants)
    winners = [record for match, record in claimants if match == best]
    if best >= MatchKind.BY_PATH_END and len({(record.file, record.references[0]) for record in winners}) > 1:
        other = winners[1].file if raw.file_per_image else winners[1].references[0]
        message = f"both this and {other} lead to {winners[0].path}. Correct their paths."
        raw.report("ambiguous-image", winners[0], message, fatal=True)
    for match, record in claimants:
        if match > best:
            record.found, record.path = False, posixpath.join(record.file.parent.as_posix(), record.references[0])
