"""Finding the image that a label speaks of, however its path was written."""

import posixpath
from collections import Counter
from collections.abc import Iterator
from enum import IntEnum
from functools import cache
from pathlib import Path

from rarebox.data.formats.labelme_images import unpack_image
from rarebox.data.formats.raw import ImageRecord, RawAnnotations
from rarebox.data.loading.discover import Source
from rarebox.data.splits import part_of_file, part_of_folder
from rarebox.data.walk import IMAGE_FOLDERS, LABEL_FOLDERS, Listing, fold, index_images, listing, split_name, walk


class MatchKind(IntEnum):
    """How an image was found, surest first."""

    AS_WRITTEN = 0
    IN_A_USUAL_FOLDER = 1
    BY_PATH_END = 2
    BY_NAME = 3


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
        self._called = cache(self._find_called)
        self._index = cache(lambda folder: index_images(list(walk(folder, strict=False))))

    def locate(self, reading: RawAnnotations, *, search: bool) -> None:
        """Fill in each entry's path and name. Only with `search` are whole trees searched for a base name."""
        if reading.file_per_image:
            _drop_stale_references(reading)
        claims: dict[str, tuple[MatchKind, ImageRecord]] = {}
        contested: dict[str, list[tuple[MatchKind, ImageRecord]]] = {}
        folder, hint = reading.file.parent.as_posix(), reading.file.name
        for entry in reading.entries:
            if reading.file_per_image:
                folder, hint = entry.file.as_posix().rpartition("/")[0], ""
            match, paths = self._find(entry, folder, hint)
            if not paths and search:
                match, paths = MatchKind.BY_NAME, self._search(entry, Path(folder), hint)
            entry.found = len(paths) == 1
            entry.path = paths[0] if entry.found else self._expected(entry, folder)
            if len(paths) > 1:
                choices = f"{paths[0]} or {paths[1]}"
                message = f"its image may be {choices}. Give --images, or move or rename one of them."
                reading.report("ambiguous-image", entry, message, fatal=True)
            elif paths and (first := claims.setdefault(entry.path, (match, entry)))[1] is not entry:
                contested.setdefault(entry.path, [first]).append((match, entry))
        for rivals in contested.values():
            _settle(reading, rivals)
        for match, entry in claims.values():
            if entry.found:
                self._report_doubt(reading, match, entry)
        for entry in reading.entries:
            entry.name = self._name(reading, entry)
            if search and reading.format == "labelme" and not entry.found and (unpacked := unpack_image(entry.file)):
                entry.found, entry.path = True, unpacked.as_posix()
                reading.report("embedded-image", entry, "its image is not found, so the copy inside it is used.")

    def _report_doubt(self, reading: RawAnnotations, match: MatchKind, entry: ImageRecord) -> None:
        is_guess = match == MatchKind.BY_NAME
        if reading.file_per_image:
            folder, _, name = entry.path.rpartition("/")
            written, own = entry.references[0].rpartition("/")[2], entry.file.stem
            names = fold(name), fold(split_name(name)[0])
            is_guess = is_guess or (fold(written) not in names and fold(split_name(written)[0]) not in names)
            if fold(own) not in names and (namesakes := self._listing(folder).matches(own)):
                reading.report("two-images", entry, f"labels {name}, as it says, and not its namesake {namesakes[0]}.")
        if is_guess:
            reading.report("found-by-name", entry, f"its image is not where it says, and is taken to be {entry.path}.")

    def name_of(self, path: str) -> str:
        """Return an image's name: its path from the source or from --images, or else from their common folder."""
        if path.startswith(self._root):
            return path.removeprefix(self._root)
        if self._images and Path(path).is_relative_to(self._images):
            return Path(path).relative_to(self._images).as_posix()
        return posixpath.relpath(path, self._root)

    def _name(self, reading: RawAnnotations, entry: ImageRecord) -> str:
        if self._source.is_one_file and not reading.file_per_image:
            return entry.references[0]
        return self.name_of(entry.path)

    def _expected(self, entry: ImageRecord, folder: str) -> str:
        return posixpath.join(self._images.as_posix() if self._images else folder, entry.references[0])

    def _find(self, entry: ImageRecord, folder: str, hint: str) -> tuple[MatchKind, list[str]]:
        best: tuple[MatchKind, list[str]] = (MatchKind.BY_NAME, [])
        for reference in entry.references:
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
            places = [(MatchKind.BY_PATH_END, place) for _, place in places[len(anchors) :]] + [
                (MatchKind.BY_PATH_END, inner)
            ]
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
        return [(MatchKind.AS_WRITTEN, place.as_posix()) for place in sure] + [
            (MatchKind.IN_A_USUAL_FOLDER, place.as_posix()) for place in dict.fromkeys(usual)
        ]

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
        by_name, by_part = self._inner_folders(outer)
        words = fold(hint.partition(".")[0] or near.name).split("_")
        named = [place for start in range(len(words)) for place in by_name.get("_".join(words[start:]), [])]
        named += by_part.get(self._part(near, hint), [])
        within = [place for folder in named for place in (folder, *self._subfolders(folder, IMAGE_FOLDERS))]
        return [*within, *self._subfolders(outer, IMAGE_FOLDERS), outer, *self._subfolders(outer, ("data",))]

    def _find_inner_folders(self, outer: Path) -> tuple[dict[str, list[Path]], dict[str, list[Path]]]:
        """Return the folders in `outer` and in its images folder: by name, and by part where only one has it."""
        by_name: dict[str, list[Path]] = {}
        by_part: dict[str, list[Path]] = {}
        for holder in (*self._subfolders(outer, IMAGE_FOLDERS), outer):
            parts = {name: part_of_folder(name) for name in self._listing(holder.as_posix()).folders}
            counts = Counter(parts.values())
            for name, part in parts.items():
                by_name.setdefault(fold(name), []).append(holder / name)
                if part and counts[part] == 1:
                    by_part.setdefault(part, []).append(holder / name)
        return by_name, by_part

    def _part(self, near: Path, hint: str) -> str:
        inside = near.as_posix().removeprefix(self._root) if near.as_posix().startswith(self._root) else near.name
        return part_of_folder(inside) or part_of_file(hint)

    def _search(self, entry: ImageRecord, near: Path, hint: str) -> list[str]:
        part = self._part(near, hint)
        trees = [self._images, near, self._source.root, *self._subfolders(self._source.root.parent, IMAGE_FOLDERS)]
        for tree in filter(None, trees):
            for reference in entry.references:
                folder, _, name = reference.rpartition("/")
                if paths := self._called(tree, fold(name), part or part_of_folder(folder)):
                    return paths
        return []

    def _find_called(self, tree: Path, name: str, part: str) -> list[str]:
        paths = self._index(tree).get(name, [])
        # Parts often number their images alike, and a label for train/1.jpg must not land on test/1.jpg.
        parts = [part_of_folder(Path(path).parent.relative_to(tree).as_posix()) for path in paths]
        return [path for path, its in zip(paths, parts, strict=True) if not part or its in (part, "")]


def _drop_stale_references(reading: RawAnnotations) -> None:
    """A copied or renamed label file often still names another's image. That image has its own label file."""
    owned = {(entry.file.parent, fold(entry.file.stem)) for entry in reading.entries if len(entry.references) > 1}
    for entry in reading.entries:
        if len(entry.references) > 1:
            stem = fold(split_name(entry.references[0])[0])
            if stem != fold(entry.file.stem) and (entry.file.parent, stem) in owned:
                message = f"names {entry.references[0]}, which has its own label file, so its own name is used."
                reading.report("found-by-name", entry, message)
                entry.references = entry.references[1:]


def _settle(reading: RawAnnotations, rivals: list[tuple[MatchKind, ImageRecord]]) -> None:
    """Give an image that several labels lead to only to those that surely mean it."""
    best = min(match for match, _ in rivals)
    winners = [entry for match, entry in rivals if match == best]
    if best >= MatchKind.BY_PATH_END and len({(entry.file, entry.references[0]) for entry in winners}) > 1:
        other = winners[1].file if reading.file_per_image else winners[1].references[0]
        message = f"both this and {other} lead to {winners[0].path}. Correct their paths."
        reading.report("ambiguous-image", winners[0], message, fatal=True)
    for match, entry in rivals:
        if match > best:
            entry.found, entry.path = False, posixpath.join(entry.file.parent.as_posix(), entry.references[0])
