"""Tables of counts and of boxes over many images and video frames, as CSV for spreadsheets."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rarebox.detections import BOX_COLUMNS, Detections
from rarebox.files.atomic import StrPath
from rarebox.files.spreadsheet import write_csv

COUNTS_FILE = "counts.csv"
BOXES_FILE = "detections.csv"


class ImageRow(NamedTuple):
    """The detections of one image, or of one frame of a video."""

    file_name: str
    detections: Detections
    frame: int | None = None
    time: float | None = None  # in seconds


def write_counts(path: StrPath, classes: Sequence[str], rows: Iterable[ImageRow], *, frames: bool = False) -> None:
    """Write a row for each image with a column for each class. `frames` adds the columns `frame` and `time`."""
    first = ["file_name", *("frame", "time") * frames]

    def cells(row: ImageRow) -> list[object]:
        counts = Counter(row.detections.labels)
        return [row.file_name, *(row.frame, row.time) * frames, *(counts[name] for name in classes)]

    write_csv(path, [*first, *(f"{name} (class)" if name in first else name for name in classes)], map(cells, rows))


def write_boxes(path: StrPath, rows: Iterable[ImageRow], *, frames: bool = False) -> None:
    """Write a row for each box. `frames` adds the columns `frame` and `time`."""
    cells = ([*box, *(row.frame, row.time) * frames] for row in rows for box in row.detections.csv_rows(row.file_name))
    write_csv(path, [*BOX_COLUMNS, *("frame", "time") * frames], cells)
