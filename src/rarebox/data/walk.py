"""Directory listings. Paths are strings here, because a Path for each of a million files costs seconds."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rarebox.data.images import IMAGE_SUFFIXES
from rarebox.errors import RareboxError
from rarebox.files.limits import MAX_FILES
from rarebox.files.parsing import read_json

IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs", "img")
LABEL_FOLDERS = ("labels", "annotations", "label", "annotation", "anns", "ann", "xmls", "xml")
PROJECT_FILE, PROJECT_KEY, PROJECT_LABELS = "project.json", "rarebox_project", "labels"
# Camera raw, medical, microscopy and other image formats that are not read.
_UNREAD_SUFFIXES = re.compile(
    r"\.(dng|cr[23w]|nef|nrw|arw|sr[2fw]|raf|orf|rw2|pef|x3f|3fr|iiq|raw|dcm|dicom|ima|nii|nrrd|mh[ad]"
    r"|czi|nd2|lif|lsm|oi[br]|vsi|svs|ndpi|mrxs|fits?|exr|hdr|jxl|j2k|psd|tga|pbm|pnm)(\.gz)?$"
)
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")


def fold(text: str) -> str:
    """Return a form of a name that is the same on Windows, macOS and Linux."""
    return unicodedata.normalize("NFC", text).casefold()


def stem_and_suffix(path: str) -> tuple[str, str]:
    """Return a file's stem and its suffix in lower case."""
    stem, dot, suffix = path.rpartition("/")[2].rpartition(".")
    return (stem, dot + suffix.lower()) if dot else (suffix, "")


def is_image(path: str) -> bool:
    """Return whether a file's suffix is that of an image format that is read."""
    return stem_and_suffix(path)[1] in IMAGE_SUFFIXES


def why_unread(path: str) -> str | None:
    """Return why a file that may be an image is passed over, or None for one that is read or is plainly no image."""
    advice = "is an image in a format that is not read, and is passed over. Convert it to PNG, TIFF or JPEG."
    if _UNREAD_SUFFIXES.search(path[-12:].lower()):
        return advice
    if stem_and_suffix(path)[1].strip(".0123456789"):
        return None
    try:  # DICOM files often have a number for a suffix, or none
        with Path(path).open("rb") as stream:
            return advice if stream.read(132)[128:] == b"DICM" else None
    except OSError as error:
        return f"cannot be read, and is passed over: {error.strerror}."


def index_images(paths: list[str], key: Callable[[str], str] = fold) -> dict[str, list[str]]:
    """Return the images among `paths` by the key of their name, and by the key of their stem."""
    index: dict[str, list[str]] = {}
    for path in paths:
        stem, suffix = stem_and_suffix(path)
        if suffix in IMAGE_SUFFIXES:
            for name in (stem, stem + suffix):
                index.setdefault(key(name), []).append(path)
    return index


@dataclass
class Listing:
    """The names of the files and subfolders of one folder."""

    folder: str
    files: set[str]
    folders: list[str]

    @cached_property
    def _index(self) -> dict[str, list[str]]:
        return index_images(sorted(self.files))

    def matches(self, name: str) -> list[str]:
        """Return the file of this name, or else the images that have it as their stem or in other letter case."""
        if name in self.files and stem_and_suffix(name)[1] not in (".xml", ".json", ".txt"):
            return [name]
        loose = self._index.get(fold(name), []) if self._index else []
        return [match for match in loose if stem_and_suffix(match)[0] == name] or loose


def _scan(folder: str) -> Listing:
    found = Listing(folder, set(), [])
    with os.scandir(folder) as children:
        for child in children:
            # Unlike a child's own test, this is false for a link to itself, which is then named when it is opened.
            if os.path.isdir(child) if child.is_symlink() else child.is_dir():  # noqa: PTH112
                found.folders.append(child.name)
            elif (child.is_symlink() or child.is_file()) and not child.name.startswith("._"):
                found.files.add(child.name)
    found.folders.sort()
    return found


def listing(folder: str) -> Listing:
    """Return what one folder holds, which is nothing if it cannot be read."""
    try:
        return _scan(folder)
    except (OSError, ValueError):
        return Listing(folder, set(), [])


def _is_project(found: Listing) -> bool:
    try:
        settings = read_json(Path(found.folder, PROJECT_FILE)) if PROJECT_FILE in found.files else None
    except RareboxError:  # another program's, which is reported if it is read as labels
        return False
    return isinstance(settings, dict) and PROJECT_KEY in settings


def walk(root: Path, *, strict: bool = True) -> Iterator[str]:
    """Yield the files under a folder in a fixed order, less hidden ones and the pictures that `predict` draws.

    Of a labelling project only the labels are listed, since its models and exports hold older copies of them.
    """
    pending: list[tuple[str, tuple[Path, ...]]] = [(root.as_posix(), ())]
    count = 0
    while pending:
        folder, above = pending.pop()
        real = Path(folder).resolve()
        if any(earlier.is_relative_to(real) for earlier in above):  # a link that leads back up
            continue
        try:
            found = _scan(folder)
        except OSError as error:
            if strict:
                raise RareboxError(f"{folder}: cannot be read: {error.strerror}.") from error
            continue
        if _is_project(found):
            found = Listing(folder, set(), [name for name in found.folders if name == PROJECT_LABELS])
        count += len(found.files)
        if count > MAX_FILES:
            raise RareboxError(f"{root}: holds more than the limit of {MAX_FILES:,} files. Name a smaller folder.")
        prefix = folder.rstrip("/")
        yield from (f"{prefix}/{name}" for name in sorted(found.files) if not name.startswith("."))
        skipped = (*_SYSTEM_FOLDERS, "drawn") if "detections.json" in found.files else _SYSTEM_FOLDERS
        inner = [name for name in found.folders if not name.startswith(".") and name not in skipped]
        pending += [(f"{prefix}/{name}", (*above, real)) for name in reversed(inner)]
