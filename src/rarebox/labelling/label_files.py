"""Annotations as LabelMe files and as the samples that the rest of the package reads and writes."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from rarebox.data.dataset import Sample
from rarebox.data.formats import labelme
from rarebox.data.formats.raw import AnnotationBuilder
from rarebox.data.formats.statements import EVERY_CLASS
from rarebox.data.images import ImageInfo
from rarebox.data.loading.verify_images import apply_orientation
from rarebox.errors import RareboxError
from rarebox.files.parsing import read_json
from rarebox.labelling.annotation import Annotation, Box, rounded, xyxy_array


@dataclass(frozen=True)
class LabelFile:
    """What one label file holds."""

    image_path: Path
    annotation: Annotation


def relative_path(path: Path, start: Path) -> str:
    """Return a path from a folder with forward slashes, or the whole path if it is on another drive."""
    return Path(os.path.relpath(path, start) if path.drive == start.drive else path).as_posix()


def read_label_file(file: Path) -> LabelFile:
    """Read one LabelMe file."""
    document, builder = read_json(file), AnnotationBuilder("labelme", file)
    if not labelme.recognises(document):
        raise RareboxError(f"{file}: is not a LabelMe file.")
    labelme.read_into(builder, file, document)
    raw = builder.finish()
    record, columns = raw.records[0], raw.boxes
    if record.size_wh is None:
        raise RareboxError(f"{file}: has no imageWidth and imageHeight.")
    rows = zip(
        *(column.tolist() for column in (columns.label, columns.xyxy, columns.crowd, columns.difficult)), strict=True
    )
    stated = {statement.name for statement in record.statements if statement.complete}
    annotation = Annotation(
        record.size_wh,
        tuple(dict.fromkeys(Box(raw.names[label], rounded(xyxy), *flags) for label, xyxy, *flags in rows)),
        tuple(Box(statement.name, rounded(xyxy)) for statement in record.statements for xyxy in statement.proposed),
        complete=EVERY_CLASS in stated,
        complete_for=frozenset(() if EVERY_CLASS in stated else stated),
        as_imported=not record.statements,
    )
    return LabelFile(Path(os.path.normpath(file.parent / record.references[0])), annotation)


def write_label_file(file: Path, image_path: Path, annotation: Annotation) -> None:
    """Write one LabelMe file. Unless it is as imported, it states whether the image is complete."""
    sample = sample_of(image_path, relative_path(image_path, file.parent), annotation, ())
    labelme.write(file, sample, all_complete=None if annotation.as_imported else annotation.complete)


def annotation_of(sample: Sample) -> Annotation:
    """Return imported labels. They are not complete for every class, since the person may yet add classes."""
    return Annotation(
        sample.size_wh,
        tuple(dict.fromkeys(Box(label, rounded(xyxy), *flags) for label, xyxy, *flags in sample.objects())),
        tuple(Box(label, rounded(xyxy)) for label, xyxy in sample.rejected),
        complete_for=sample.complete,
        as_imported=not (sample.complete or sample.not_exhaustive or sample.rejected),
    )


def sample_of(path: Path, name: str, annotation: Annotation, classes: Collection[str]) -> Sample:
    """Return an image's labels as a sample that states, for each of `classes`, whether it is complete."""
    boxes, every = annotation.boxes, frozenset(classes)
    complete = every if annotation.complete else annotation.complete_for
    return Sample(
        path,
        name,
        annotation.size_wh,
        xyxy_array(boxes),
        tuple(box.label for box in boxes),
        np.array([box.crowd for box in boxes], dtype=bool),
        np.array([box.difficult for box in boxes], dtype=bool),
        labelled=every if annotation.as_imported else complete,
        complete=complete,
        not_exhaustive=frozenset() if annotation.as_imported else every - complete,
        rejected=tuple((box.label, box.xyxy) for box in annotation.rejected),
    )


def upright(annotation: Annotation, info: ImageInfo) -> Annotation:
    """Return labels that were made on an image's stored pixels, turned as its EXIF orientation turns those."""

    def turned(boxes: tuple[Box, ...]) -> tuple[Box, ...]:
        corners: Iterable[np.ndarray] = apply_orientation(xyxy_array(boxes), info)
        return tuple(replace(box, xyxy=rounded(xyxy)) for box, xyxy in zip(boxes, corners, strict=True))

    boxes, rejected = turned(annotation.boxes), turned(annotation.rejected)
    return replace(annotation, size_wh=info.upright_wh, boxes=boxes, rejected=rejected)
