"""The results of `predict` by input file, so that a later or a killed run does only what is missing.

It is an SQLite file, in which a file's results are recorded together or not at all.
"""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rarebox.detections import Detections
from rarebox.errors import RareboxError

JOURNAL_FILE = ".rarebox-journal"
_TABLES = """
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS files (path TEXT PRIMARY KEY, record TEXT);
CREATE TABLE IF NOT EXISTS frames (path TEXT, frame INTEGER, time REAL, boxes BLOB, PRIMARY KEY (path, frame));
"""


class FileRecord(NamedTuple):
    """What is known of an image or video that has been searched."""

    stamp: str  # changes when the file does
    copy_name: str  # of its drawn copy, whose stem its label files share
    size_wh: tuple[int, int] = (0, 0)  # of an image
    is_capped: bool = False  # whether it reached the model's limit of boxes
    failure: str | None = None  # why a video could not be read to its end


class Journal:
    """Records and detections by the input's real path. An image is stored as one frame."""

    def __init__(self, database: sqlite3.Connection, classes: Sequence[str]) -> None:
        self._database, self._classes = database, tuple(classes)
        self._indexes = {name: index for index, name in enumerate(classes)}
        # Paths are stored as JSON, since a file name need not be valid UTF-8.
        rows = database.execute("SELECT path, record FROM files")
        self.records = {json.loads(path): FileRecord(*json.loads(record)) for path, record in rows}

    def forget(self, path: str) -> None:
        """Remove what is recorded of a file."""
        self.records.pop(path, None)
        for table in ("files", "frames"):
            self._database.execute(f"DELETE FROM {table} WHERE path = ?", [json.dumps(path)])

    def add_frame(self, path: str, found: Detections, frame: int = 0, time: float | None = None) -> None:
        """Add a frame's detections, which count once `finish` is called."""
        rows = np.column_stack([found.boxes, found.scores, [self._indexes[label] for label in found.labels]])
        self._database.execute(
            "INSERT INTO frames VALUES (?, ?, ?, ?)", [json.dumps(path), frame, time, rows.tobytes()]
        )

    def finish(self, path: str, record: FileRecord) -> None:
        """Record that a file is done."""
        self.records[path] = record
        self._database.execute("INSERT INTO files VALUES (?, ?)", [json.dumps(path), json.dumps(record)])
        self._database.commit()

    def frames(self, path: str) -> Iterator[tuple[Detections, int, float | None]]:
        """Yield a file's detections with their frame number and time."""
        query = "SELECT boxes, frame, time FROM frames WHERE path = ? ORDER BY frame"
        for boxes, frame, time in self._database.execute(query, [json.dumps(path)]):
            rows = np.frombuffer(boxes).reshape(-1, 6)
            labels = tuple(self._classes[int(index)] for index in rows[:, 5].tolist())
            yield Detections(rows[:, :4], rows[:, 4], labels, self._classes), frame, time


@contextmanager
def open_journal(folder: Path, classes: Sequence[str], *, read_only: bool = False) -> Iterator[Journal]:
    """Open the journal of a folder, or start one."""
    path = folder / JOURNAL_FILE
    # The folder has a lock of its own, and SQLite's does not work on every network disk.
    address = f"{path.resolve().as_uri()}?{'immutable' if read_only else 'nolock'}=1"
    try:
        with closing(sqlite3.connect(address, uri=True)) as database:
            if not read_only:
                database.executescript(_TABLES)
            yield Journal(database, classes)
            database.commit()
    except sqlite3.DatabaseError as error:
        raise RareboxError(f"{path}: cannot be used: {error}. If the disk is not full, delete this file.") from error
