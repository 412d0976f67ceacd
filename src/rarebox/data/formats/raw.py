"""Labels as their files declare them, before images are found and boxes repaired. N: number of boxes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rarebox.data.dataset import Problem
from rarebox.data.formats.statements import TAG_LABEL, Statement, parse

Format = Literal["coco", "yolo", "voc", "labelme", "cvat"]  # those that are also written
ReadFormat = Format | Literal["csv", "label-studio"]
FORMATS = "COCO, LVIS, LabelMe or Label Studio JSON, VOC or CVAT XML, YOLO text, or CSV with a header"
FILE_PER_IMAGE: tuple[Format, ...] = ("voc", "labelme", "yolo")


@dataclass(slots=True)
class ImageRecord:
    """One image. The fields after `references` are filled in as they become known."""

    file: Path  # the annotation file that describes it
    references: tuple[str, ...]  # what that file calls it, best first, with forward slashes
    size_wh: tuple[int, int] | None = None
    id: int | str | None = None
    statements: tuple[Statement, ...] = ()
    absent: frozenset[str] | None = None  # this and the next are LVIS's
    not_exhaustive: frozenset[str] = frozenset()
    name: str = ""
    path: str = ""  # where it is or, if not `found`, where it was expected
    found: bool = False
    digest: str | None = None


@dataclass(frozen=True)
class BoxColumns:
    """Boxes as parallel arrays, so that a million are repaired by a few array operations."""

    image_index: NDArray[np.intp]  # (N,) into `RawAnnotations.records`
    label: NDArray[np.intp]  # (N,) into `RawAnnotations.names`
    xyxy: NDArray[np.float64]  # (N, 4)
    crowd: NDArray[np.bool_]  # (N,)
    difficult: NDArray[np.bool_]  # (N,)
    area: NDArray[np.float64] | None = None  # (N,)
    angle: NDArray[np.float64] | None = None  # (N,) radians by which `xyxy` is still to be rotated about its centre

    def __len__(self) -> int:
        return len(self.image_index)

    def __getitem__(self, rows: NDArray[Any]) -> "BoxColumns":
        return BoxColumns(**{name: column[rows] for name, column in vars(self).items() if column is not None})


@dataclass
class RawAnnotations:
    """The parsed labels of one file about many images, or of all the VOC, YOLO or LabelMe files of a folder."""

    format: ReadFormat
    file: Path
    records: list[ImageRecord]
    names: list[str]
    boxes: BoxColumns
    problems: list[Problem] = field(default_factory=list)
    category_ids: dict[str, int | str] = field(default_factory=dict)
    frequencies: dict[str, str] = field(default_factory=dict)
    has_labels: bool = True  # false for a bare list of images, which says nothing of what is in them

    @property
    def file_per_image(self) -> bool:
        """Whether the format has one label file for each image."""
        return self.format in FILE_PER_IMAGE

    def names_in_use(self) -> list[str]:
        """Return the class names that have a box."""
        return [self.names[index] for index in np.flatnonzero(np.bincount(self.boxes.label))]

    def is_background(self) -> bool:
        """Return whether the labels have no shape and no statement, which says that their images hold no objects."""
        has_shapes = len(self.boxes) or any(problem.lost for problem in self.problems)
        return not has_shapes and not any(record.statements for record in self.records)

    def keep_records(self, wanted: list[bool]) -> None:
        """Drop the images that are not wanted, and their boxes."""
        mask = np.array(wanted, dtype=np.bool_)
        boxes = self.boxes[mask[self.boxes.image_index]]
        self.boxes = replace(boxes, image_index=(mask.cumsum() - 1)[boxes.image_index])
        self.records = list(compress(self.records, wanted))

    def mark_statements_lost(self) -> None:
        """Take no class as complete, for labels that declare Rarebox's CVAT tag in a format that drops tags."""
        for record in self.records:
            record.statements = record.statements or parse([{"complete": False}], self.file)
        message = (
            f"has the label {TAG_LABEL!r} but not its tags, so no class is taken as complete and deleted proposals "
            'teach nothing. Export from CVAT as "CVAT for images 1.1".'
        )
        self.problems.append(Problem("lost-tags", str(self.file), message))

    def report(self, kind: str, image: ImageRecord, text: str, lost: Sequence[str] = (), fatal: bool = False) -> None:
        """Record a problem with one image. `lost` has the class of each box that it costs."""
        message = text if self.file_per_image else f"{image.references[0]}: {text}"
        self.problems.append(Problem(kind, str(image.file), message, tuple(lost), fatal))


class AnnotationBuilder:
    """Collects `RawAnnotations` one image and one box at a time."""

    def __init__(self, format: ReadFormat, file: Path) -> None:
        self._indexes: dict[str, int] = {}
        self._rows: list[tuple[float, ...]] = []
        self.raw = RawAnnotations(format, file, [], [], self._columns())

    def add_image(
        self, file: Path, references: Sequence[str], size_wh: tuple[int, int] | None, stated: Sequence[Statement] = ()
    ) -> None:
        """Start a new image, which `file` calls by any of `references`."""
        posix = tuple(reference.replace("\\", "/") for reference in references if reference)
        self.raw.records.append(ImageRecord(file, posix, size_wh, statements=tuple(stated)))

    def add_box(self, name: str, xyxy: Sequence[float], crowd: bool = False, difficult: bool = False) -> None:
        """Add a box to the latest image."""
        if name == TAG_LABEL:
            return
        label = self._indexes.setdefault(name, len(self._indexes))
        self._rows.append((len(self.raw.records) - 1, label, crowd, difficult, *xyxy))

    def skip_shape(self, name: str, shape: str) -> None:
        """Report a point or a line in the latest image, which gives no box."""
        message = f"a {shape} of {name!r} encloses nothing, and is left out."
        self.raw.report("not-a-box", self.raw.records[-1], message, [name])

    def finish(self) -> RawAnnotations:
        """Return all that was added."""
        return replace(self.raw, names=list(self._indexes), boxes=self._columns())

    def _columns(self) -> BoxColumns:
        table = np.array(self._rows, dtype=np.float64).reshape(-1, 8)
        image_index, label = table[:, :2].T.astype(np.intp)
        return BoxColumns(image_index, label, table[:, 4:].copy(), table[:, 2] > 0, table[:, 3] > 0)
