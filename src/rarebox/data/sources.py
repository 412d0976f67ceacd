"""The images that a SOURCE argument stands for."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rarebox.data.classes import unify_names
from rarebox.data.discovery import Source, discover, existing_path
from rarebox.data.loading import collector_paused, images_folder
from rarebox.data.locating import Finder
from rarebox.data.merging import drop_clashing_ids, merged_category_ids
from rarebox.data.readers import read_source
from rarebox.data.readings import Reading
from rarebox.data.tree import is_image, walk
from rarebox.errors import RareboxError
from rarebox.files import StrPath
from rarebox.progress import log


@dataclass(frozen=True, slots=True)
class ListedImage:
    path: Path  # which may be missing or damaged
    name: str  # as `load_dataset` names it
    id: int | str | None = None


@dataclass(frozen=True)
class ImageList:
    entries: list[ListedImage]
    category_ids: dict[str, int | str] = field(default_factory=dict)  # a COCO source's own


@collector_paused()
def list_images(source: StrPath, *, images: StrPath | None = None) -> ImageList:
    """List an image, the images under a folder, or those of any DATA, labelled or not. None is opened."""
    path = existing_path(source)
    if path.is_file() and is_image(path.name):
        return ImageList([ListedImage(path, path.name)])
    found, readings = _read(path)
    finder = Finder(found, images_folder(images))
    for reading in readings:
        finder.locate(reading, search=True)
    unify_names(readings, ())
    drop_clashing_ids(readings)
    listed: dict[object, ListedImage] = {}
    for reading in readings:
        for entry in reading.entries:
            # In a folder of images, a label file that has outlived its image asks for nothing.
            if entry.found or not (reading.file_per_image and found.images):
                key = entry.id if found.is_one_file and entry.id is not None else entry.path
                listed.setdefault(key, ListedImage(Path(entry.path), entry.name, entry.id))
    for image in found.images:
        listed.setdefault(image, ListedImage(Path(image), finder.name_of(image)))
    if not listed:
        raise RareboxError(f"{source}: holds no images. JPEG, PNG, WebP, TIFF and BMP files are read.")
    entries = list(listed.values())
    return ImageList(
        entries if found.is_one_file else sorted(entries, key=lambda e: e.name), merged_category_ids(readings)
    )


def list_all(sources: Sequence[StrPath], *, images: StrPath | None = None) -> ImageList:
    """List several sources' images, each once. Ids and names stay the sources' own unless they would clash."""
    if not sources:
        raise RareboxError("No SOURCE was given. Give an image, a folder of images or an annotation file.")
    lists = [list_images(source, images=images) for source in sources]
    if len(lists) == 1:
        return lists[0]
    entries = list({entry.path.resolve(): entry for listed in lists for entry in listed.entries}.values())
    names, ids = Counter(entry.name for entry in entries), {entry.id for entry in entries}
    own_ids = None not in ids and len(ids) == len(entries)
    entries = [
        ListedImage(e.path, e.name if names[e.name] == 1 else e.path.as_posix(), e.id if own_ids else None)
        for e in entries
    ]
    agreed = all(listed.category_ids == lists[0].category_ids for listed in lists)
    return ImageList(entries, lists[0].category_ids if agreed else {})


def _read(path: Path) -> tuple[Source, list[Reading]]:
    try:
        source = discover(path)
        return source, read_source(source, source.parts)[0]
    except RareboxError as error:
        images = list(filter(is_image, walk(path))) if path.is_dir() else []
        if not images:
            raise
        log.warning(f"{error} The folder's images are taken without their labels.")
        return Source(path, path, images=dict.fromkeys(images, frozenset())), []
