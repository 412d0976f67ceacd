"""Writing labels, with copies of their images, as a folder that is DATA and that labelling tools open."""

import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import get_args

from rarebox.data.classes import tidy
from rarebox.data.formats import coco, cvat, labelme, voc, yolo, yolo_config
from rarebox.data.images import open_image
from rarebox.data.readings import Format
from rarebox.data.records import Sample
from rarebox.data.tree import fold, is_image, split_name
from rarebox.errors import RareboxError

LONGEST_STEM_BYTES = 200
_UNSAFE = re.compile('[<>:"|?*\x00-\x1f\x7f\ud800-\udfff\ufffe\uffff]')


def write_labels(samples: Iterable[Sample], classes: Sequence[str], format: Format, folder: Path) -> None:
    """Write `images/` and the labels into a folder, which can then be moved. Samples are taken one at a time.

    The images are copied: a link would break when the folder is sent, and would let a tool write to the original.
    """
    if format not in get_args(Format):
        raise RareboxError(f"{format!r} is not a label format. Choose one of {', '.join(get_args(Format))}.")
    images = folder / "images"
    images.mkdir(parents=True, exist_ok=True)
    copies = _copied(samples, images)
    if format == "coco":
        ids = {name: number for number, name in enumerate(classes, 1)}
        coco.write(folder / "annotations.json", (replace(s, name=f"images/{s.name}") for s in copies), ids)
    elif format == "cvat":
        cvat.write(folder / "annotations.xml", copies, classes)
    elif format == "yolo":
        (folder / "labels").mkdir(exist_ok=True)
        yolo_config.write(folder, [tidy(name) for name in classes])
        index_of = {name: index for index, name in enumerate(classes)}
        for sample in copies:
            yolo.write(folder / "labels" / sample.path.with_suffix(".txt").name, sample, index_of)
    else:
        write, suffix = (voc.write, ".xml") if format == "voc" else (labelme.write, ".json")
        for sample in copies:
            write(sample.path.with_suffix(suffix), sample)


def _copied(samples: Iterable[Sample], images: Path) -> Iterator[Sample]:
    """Copy each image into one flat folder, since a subfolder called `test` would be read back as held out."""
    taken = {"detections", *(split_name(name)[0] for name in yolo_config.NAME_LISTS)}
    numbers: dict[str, Iterator[int]] = {}
    for sample in samples:
        as_it_is = is_image(sample.path.name)
        wanted, suffix = safe_stem(sample.name), sample.path.suffix if as_it_is else ".png"
        choices = chain([wanted], (f"{wanted}-{number}" for number in numbers.setdefault(fold(wanted), count(2))))
        # A label file finds its image by stem or by whole name, so neither may be used twice.
        stem = next(stem for stem in choices if taken.isdisjoint((fold(stem), fold(stem + suffix))))
        taken.update((fold(stem), fold(stem + suffix)))
        copy = images / (stem + suffix)
        if not as_it_is:
            open_image(sample.path).save(copy)
        elif sample.path.is_file():
            shutil.copyfile(sample.path, copy)
        else:
            raise RareboxError(f"{sample.path}: there is no such image to copy beside its labels.")
        yield replace(sample, path=copy, name=copy.name)


def safe_stem(name: str) -> str:
    base = name.replace("\\", "/").rpartition("/")[2]
    stem = _UNSAFE.sub("_", split_name(base)[0] if is_image(base) else base)
    return re.sub(r"^[\s.]+|[\s.]+$", "", stem.encode()[:LONGEST_STEM_BYTES].decode(errors="ignore")) or "image"
