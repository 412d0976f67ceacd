"""The images and videos that a SOURCE argument stands for."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rarebox.collector import collector_paused
from rarebox.data.class_names import unify_names
from rarebox.data.formats.raw import RawAnnotations
from rarebox.data.loading.discover import Source, discover, existing_path, unread_images
from rarebox.data.loading.load import images_folder
from rarebox.data.loading.merge_sources import drop_clashing_ids, merged_category_ids
from rarebox.data.loading.problems import describe
from rarebox.data.loading.read import read_source
from rarebox.data.loading.resolve_images import ImageResolver
from rarebox.data.walk import is_image, stem_and_suffix, walk
from rarebox.errors import RareboxError
from rarebox.files.atomic import StrPath
from rarebox.progress import log

MAX_FILES_NAMED = 20
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".ogv", ".mpg", ".mpeg", ".mts", ".m2ts"}
)


@dataclass(frozen=True, slots=True)
class ListedImage:
    """An image or video to run a model on."""

    path: Path  # which may be missing or damaged
    name: str  # as `load_dataset` names it
    id: int | str | None = None


@dataclass(frozen=True)
class ImageList:
    """The images (`entries`) and videos of one or more sources."""

    entries: list[ListedImage]
    category_ids: dict[str, int | str] = field(default_factory=dict)  # a COCO source's own
    videos: list[ListedImage] = field(default_factory=list)


@collector_paused()
def list_images(source: StrPath, *, images: StrPath | None = None, videos: bool = False) -> ImageList:
    """List an image, the images under a folder, or those of any DATA, labelled or not. None is opened."""
    path = existing_path(source)
    if path.is_file() and is_image(path.name):
        return ImageList([ListedImage(path, path.name)])
    if videos and path.is_file() and _is_video(path.name):
        return ImageList([], videos=[ListedImage(path, path.name)])
    files = map(Path, filter(_is_video, walk(path))) if videos and path.is_dir() else []
    listed_videos = [ListedImage(file, file.relative_to(path).as_posix()) for file in files]
    found, raws = _read(path, has_videos=bool(listed_videos))
    resolver = ImageResolver(found, images_folder(images))
    for raw in raws:
        resolver.locate(raw, search=True)
    unify_names(raws, ())
    drop_clashing_ids(raws)
    listed: dict[object, ListedImage] = {}
    for raw in raws:
        for record in raw.records:
            # In a folder of images, a label file that has outlived its image asks for nothing.
            if record.found or not (raw.file_per_image and found.images):
                key = record.id if found.is_one_file and record.id is not None else record.path
                listed.setdefault(key, ListedImage(Path(record.path), record.name, record.id))
    for image in found.images:
        listed.setdefault(image, ListedImage(Path(image), resolver.name_of(image)))
    unread = [problem for problem in found.problems if problem.kind == "unread-image"]
    if not listed and not listed_videos:
        cause = describe(unread[0]) if unread else "JPEG, PNG, HEIC, WebP, TIFF and BMP files are read."
        raise RareboxError(f"{source}: holds no images. {cause}")
    for problem in unread[:MAX_FILES_NAMED]:
        log.warning(describe(problem))
    if unread[MAX_FILES_NAMED:]:
        log.warning(f"{len(unread) - MAX_FILES_NAMED:,} more such files are passed over.")
    entries = list(listed.values()) if found.is_one_file else sorted(listed.values(), key=lambda entry: entry.name)
    return ImageList(entries, merged_category_ids(raws), listed_videos)


def list_all(sources: Sequence[StrPath], *, images: StrPath | None = None, videos: bool = False) -> ImageList:
    """List several sources' images, each once. Ids and names stay the sources' own unless they would clash."""
    if not sources:
        raise RareboxError("No SOURCE was given. Give an image, a folder of images or an annotation file.")
    lists = [list_images(source, images=images, videos=videos) for source in sources]
    if len(lists) == 1:
        return lists[0]
    with_images = [listed for listed in lists if listed.entries] or lists
    agreed = all(listed.category_ids == with_images[0].category_ids for listed in with_images)
    entries = _distinct([entry for listed in lists for entry in listed.entries])
    all_videos = _distinct([video for listed in lists for video in listed.videos])
    return ImageList(entries, with_images[0].category_ids if agreed else {}, all_videos)


def _distinct(entries: list[ListedImage]) -> list[ListedImage]:
    # A name with a null character cannot be resolved, and is reported when it is opened.
    entries = list({e.path if "\0" in str(e.path) else Path(os.path.realpath(e.path)): e for e in entries}.values())
    names, ids = Counter(entry.name for entry in entries), {entry.id for entry in entries}
    own_ids = None not in ids and len(ids) == len(entries)
    return [
        ListedImage(e.path, e.name if names[e.name] == 1 else e.path.as_posix(), e.id if own_ids else None)
        for e in entries
    ]


def _is_video(path: str) -> bool:
    return stem_and_suffix(path)[1] in VIDEO_SUFFIXES


def _read(path: Path, *, has_videos: bool) -> tuple[Source, list[RawAnnotations]]:
    try:
        source = discover(path)
        return source, read_source(source, source.splits)[0]
    except RareboxError as error:
        files = list(walk(path)) if path.is_dir() else []
        images = list(filter(is_image, files))
        if not images and not has_videos:
            raise
        log.warning(f"{error} The folder's images are taken without their labels.")
        return Source(path, path, images=dict.fromkeys(images, frozenset()), problems=unread_images(files)), []
