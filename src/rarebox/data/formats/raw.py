"""Labels as their files declare them, before images are found and boxes repaired. N: boxes of one reading."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rarebox.data.dataset import Problem

Format = Literal["coco", "yolo", "voc", "labelme", "cvat"]
FILE_PER_IMAGE: tuple[Format, ...] = ("voc", "labelme", "yolo")


@dataclass(slots=True)
class ImageRecord:
    """One image. The fields after `references` are filled in as they become known."""

    file: Path  # the annotation file that speaks of it
    references: tuple[str, ...]  # what that file calls it, best first, with forward slashes
    size_wh: tuple[int, int] | None = None
    id: int | str | None = None
    absent: frozenset[str] | None = None
    not_exhaustive: frozenset[str] = frozenset()
    name: str = ""
    path: str = ""  # where it is or, if not `found`, where it was expected
    found: bool = False
    digest: str | None = None


@dataclass(frozen=True)
class BoxColumns:
    """Columns, so that a million boxes are repaired by a few array operations."""

    owner: NDArray[np.intp]  # (N,) index of the entry
    label: NDArray[np.intp]  # (N,) index of the name
    xyxy: NDArray[np.float64]  # (N, 4)
    crowd: NDArray[np.bool_]  # (N,)
    difficult: NDArray[np.bool_]  # (N,)
    area: NDArray[np.float64] | None = None  # (N,)
    angle: NDArray[np.float64] | None = None  # (N,) radians by which `xyxy` is still to be turned about its centre

    def __len__(self) -> int:
        return len(self.owner)

    def __getitem__(self, rows: NDArray[Any]) -> "BoxColumns":
        return BoxColumns(**{name: column[rows] for name, column in vars(self).items() if column is not None})


@dataclass
class RawAnnotations:
    """One COCO or CVAT file, or all the VOC, YOLO or LabelMe files of a folder."""

    format: Format
    file: Path
    entries: list[ImageRecord]
    names: list[str]
    boxes: BoxColumns
    problems: list[Problem] = field(default_factory=list)
    category_ids: dict[str, int | str] = field(default_factory=dict)
    frequencies: dict[str, str] = field(default_factory=dict)
    has_labels: bool = True  # false for a bare list of images, which says nothing of what is in them

    @property
    def file_per_image(self) -> bool:
        return self.format in FILE_PER_IMAGE

    def names_in_use(self) -> list[str]:
        return [self.names[index] for index in np.flatnonzero(np.bincount(self.boxes.label))]

    def keep_entries(self, wanted: list[bool]) -> None:
        mask = np.array(wanted, dtype=np.bool_)
        boxes = self.boxes[mask[self.boxes.owner]]
        self.boxes = replace(boxes, owner=(mask.cumsum() - 1)[boxes.owner])
        self.entries = list(compress(self.entries, wanted))

    def report(
        self, kind: str, entry: ImageRecord, message: str, lost: Sequence[str] = (), fatal: bool = False
    ) -> None:
        self.problems.append(_problem(entry, self.format, kind, message, lost, fatal))


def _problem(
    entry: ImageRecord, format: Format, kind: str, message: str, lost: Sequence[str], fatal: bool = False
) -> Problem:
    text = message if format in FILE_PER_IMAGE else f"{entry.references[0]}: {message}"
    return Problem(kind, str(entry.file), text, tuple(lost), fatal)


class AnnotationBuilder:
    """A reading that grows by one image or one box at a time."""

    def __init__(self, format: Format, file: Path) -> None:
        self.format: Format = format
        self.file = file
        self.entries: list[ImageRecord] = []
        self.problems: list[Problem] = []
        self._indexes: dict[str, int] = {}
        self._rows: list[tuple[float, ...]] = []

    def add_image(self, file: Path, references: Sequence[str], size_wh: tuple[int, int] | None) -> None:
        self.entries.append(ImageRecord(file, tuple(r.replace("\\", "/") for r in references if r), size_wh))

    def add_box(self, name: str, xyxy: Sequence[float], crowd: bool = False, difficult: bool = False) -> None:
        """Add a box to the latest image."""
        label = self._indexes.setdefault(name, len(self._indexes))
        self._rows.append((len(self.entries) - 1, label, crowd, difficult, *xyxy))

    def skip_shape(self, name: str, shape: str) -> None:
        message = f"a {shape} of {name!r} encloses nothing, and is left out."
        self.problems.append(_problem(self.entries[-1], self.format, "not-a-box", message, [name]))

    def finish(self) -> RawAnnotations:
        table = np.array(self._rows, dtype=np.float64).reshape(-1, 8)
        owner, label = table[:, :2].T.astype(np.intp)
        boxes = BoxColumns(owner, label, table[:, 4:].copy(), table[:, 2] > 0, table[:, 3] > 0)
        return RawAnnotations(self.format, self.file, self.entries, list(self._indexes), boxes, self.problems)
