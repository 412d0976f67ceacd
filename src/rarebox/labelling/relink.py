"""Matches a project's label files to its images, also after the images were moved or renamed."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from rarebox.data.images import file_digest
from rarebox.labelling.annotation import Annotation
from rarebox.labelling.catalogue import ProjectImage
from rarebox.labelling.label_files import LabelFile, relative_path
from rarebox.labelling.project_file import Fingerprint


@dataclass(frozen=True)
class Link:
    """A label file and its image."""

    file: Path
    annotation: Annotation
    image: ProjectImage  # not `listed` if it was not found
    earlier_name: str
    moved: bool = False


def relink(
    files: Mapping[Path, LabelFile],
    images: Sequence[ProjectImage],
    fingerprints: Mapping[str, Fingerprint],
    earlier_source: Path,
) -> list[Link]:
    """Return a link for every file, in their order.

    Labels follow an image to a new place only if the file there has the same size in bytes and the same digest or,
    where no digest was taken, the same name. A name alone is not enough: every camera has an IMG_0001.jpg.
    """
    root = earlier_source if earlier_source.is_dir() or not earlier_source.suffix else earlier_source.parent
    unclaimed = {image.path: image for image in images}
    # Of two files for one image, the later is the one that was in use.
    in_place = {file: unclaimed.pop(own.image_path, None) for file, own in reversed([*files.items()])}
    digest_of = cache(file_digest)
    taken = Counter(image.name for image in images)

    @cache
    def by_size() -> dict[int, list[ProjectImage]]:
        sizes: dict[int, list[ProjectImage]] = {}
        for image in unclaimed.values():
            if os.access(image.path, os.R_OK):
                sizes.setdefault(image.path.stat().st_size, []).append(image)
        return sizes

    def search(name: str, known: Fingerprint) -> ProjectImage | None:
        alike = [image for image in by_size().get(known.size, []) if image.path in unclaimed]
        if known.digest:
            alike = [image for image in alike if digest_of(image.path) == known.digest]
        same_name = [image for image in alike if image.name == name]
        same_base = [image for image in alike if image.path.name == name.rpartition("/")[2]]
        choices = same_name or same_base or (alike if known.digest else [])
        return unclaimed.pop(choices[0].path) if choices and (known.digest or len(choices) == 1) else None

    links = []
    for file, own in files.items():
        name = relative_path(own.image_path, root)
        if image := in_place[file]:
            links.append(Link(file, own.annotation, image, name if name in fingerprints else image.name))
        elif name in fingerprints and (image := search(name, fingerprints[name])):
            links.append(Link(file, own.annotation, image, name, moved=True))
        else:
            shown = f"{name} ({file.name})" if taken[name] else name
            taken[shown] += 1
            links.append(Link(file, own.annotation, ProjectImage(shown, own.image_path, listed=False), name))
    return links
