"""Writing labels, with copies of their images, as a folder that is DATA and that labelling tools open."""

import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

from rarebox.data.class_names import normalise_name
from rarebox.data.dataset import Sample
from rarebox.data.file_names import FreeNames
from rarebox.data.formats import coco, cvat, labelme, voc, yolo, yolo_config
from rarebox.data.formats.raw import Format
from rarebox.data.images import HEIF_SUFFIXES, open_image
from rarebox.data.walk import is_image, stem_and_suffix
from rarebox.errors import RareboxError

# Stems whose label file would be taken for something else.
_RESERVED = ("detections", *(stem_and_suffix(name)[0] for name in yolo_config.NAME_LISTS))


def write_labels(
    samples: Iterable[Sample],
    classes: Sequence[str],
    format: Format,
    folder: Path,
    *,
    category_ids: Mapping[str, int | str] | None = None,
) -> None:
    """Write `images/` and the labels into a folder, which can then be moved. Samples are taken one at a time.

    The images are copied: a link would break when the folder is sent, and would let a tool write to the original.
    With `category_ids`, a COCO file keeps those and the samples' own ids.
    """
    if format not in get_args(Format):
        raise RareboxError(f"{format!r} is not a label format. Choose one of {', '.join(get_args(Format))}.")
    # One flat folder, since a subfolder called `test` would be read back as held out.
    copies = _copied(samples, FreeNames(folder / "images", _RESERVED))
    if format == "coco":
        ids = category_ids or {name: number for number, name in enumerate(classes, 1)}
        named = (replace(sample, name=f"images/{sample.name}") for sample in copies)
        coco.write(folder / "annotations.json", named, ids, own_ids=category_ids is not None)
    elif format == "cvat":
        cvat.write(folder / "annotations.xml", copies, classes)
    elif format == "yolo":
        (folder / "labels").mkdir(exist_ok=True)
        yolo_config.write(folder, [normalise_name(name) for name in classes])
        index_of = {name: index for index, name in enumerate(classes)}
        for sample in copies:
            yolo.write(folder / "labels" / sample.path.with_suffix(".txt").name, sample, index_of)
    else:
        write, suffix = (voc.write, ".xml") if format == "voc" else (labelme.write, ".json")
        for sample in copies:
            write(sample.path.with_suffix(suffix), sample)


def _copied(samples: Iterable[Sample], names: FreeNames) -> Iterator[Sample]:
    for sample in samples:
        is_heif = sample.path.suffix.lower() in HEIF_SUFFIXES  # which labelling tools do not open
        as_it_is = is_image(sample.path.name) and not is_heif
        copy = names.path_for(sample.name, sample.path.suffix if as_it_is else ".jpg" if is_heif else ".png")
        if not as_it_is:
            open_image(sample.path).save(copy, quality=95)
        elif sample.path.is_file():
            shutil.copyfile(sample.path, copy)
        else:
            raise RareboxError(f"{sample.path}: there is no such image to copy beside its labels.")
        yield replace(sample, path=copy, name=copy.name)
