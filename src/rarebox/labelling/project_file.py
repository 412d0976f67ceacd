"""`project.json`: the format number of a project folder, and what its label files do not hold."""

import json
from itertools import count
from pathlib import Path

import msgspec

from rarebox.data.walk import PROJECT_FILE, PROJECT_KEY, PROJECT_LABELS
from rarebox.errors import RareboxError
from rarebox.files.atomic import atomic_file, writing
from rarebox.files.parsing import read_json
from rarebox.files.staging import locked
from rarebox.labelling.annotation import Box

FORMAT = 1
MODELS_FOLDER, EXPORTS_FOLDER = "models", "exports"


class Fingerprint(msgspec.Struct, frozen=True, omit_defaults=True):
    """What identifies an image file after it has been moved or renamed."""

    size: int  # in bytes
    digest: str | None = None  # taken when the image is first edited


class ProjectFile(msgspec.Struct, frozen=True):
    """The content of `project.json`. Images are known by their names relative to IMAGES."""

    rarebox_project: int = FORMAT
    images: str = ""  # IMAGES, relative to the project folder
    image_count: int = 0  # when it was last opened
    classes: tuple[str, ...] = ()
    fingerprints: dict[str, Fingerprint] = {}  # of every image that has, or has had, a label file
    first_proposals: dict[str, tuple[Box, ...]] = {}  # before the first correction, of the images labelled last


def numbered_folder(parent: Path, stem: str) -> Path:
    """Return the first of STEM-1, STEM-2 and so on that does not exist in a folder."""
    return next(path for number in count(1) if not (path := parent / f"{stem}-{number}").exists())


def set_labels_aside(folder: Path) -> Path | None:
    """Move an earlier project's labels into a new subfolder, and return that. Labels are never deleted."""
    if (project := read_project_file(folder)) is None:
        return None
    with locked(folder), writing(folder):
        aside = numbered_folder(folder, f"{PROJECT_LABELS}-replaced")  # as deep as before, so that image paths hold
        if has_labels := (folder / PROJECT_LABELS).is_dir():
            (folder / PROJECT_LABELS).rename(aside)
        with atomic_file(folder / PROJECT_FILE, durable=True) as draft:
            write_project_file(draft, ProjectFile(images=project.images))
    return aside if has_labels else None


def write_project_file(path: Path, project: ProjectFile) -> None:
    """Write `project.json` in ASCII, since a file's name need not be valid UTF-8."""
    path.write_text(json.dumps(msgspec.to_builtins(project)), encoding="ascii")


def read_project_file(folder: Path) -> ProjectFile | None:
    """Return a folder's `project.json`, or None if it has none."""
    path = folder / PROJECT_FILE
    if not path.is_file():
        return None
    content = read_json(path)
    version = content.get(PROJECT_KEY) if isinstance(content, dict) else None
    if type(version) is not int:
        raise RareboxError(f"{path}: is not a Rarebox project's file, and is left as it is. Choose another --out.")
    if version > FORMAT:
        raise RareboxError(f"{path}: is of format {version}, and this release reads up to {FORMAT}. Upgrade rarebox.")
    try:
        return msgspec.convert(content, ProjectFile)
    except msgspec.ValidationError as error:
        raise RareboxError(
            f'{path}: damaged: {error}. Restore it, or replace its text with {{"rarebox_project": {FORMAT}}}. '
            "The labels are in other files."
        ) from error
