"""CSV that Excel opens as it is meant: UTF-8 with a byte order mark, and text that is never run as a formula."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from rarebox.files.atomic import StrPath, atomic_file


def _as_text(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def write_csv(path: StrPath, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a table, one row at a time. Text that looks like a formula gets an apostrophe in front."""
    with (
        atomic_file(Path(path)) as draft,
        draft.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_as_text, header))
        writer.writerows(map(_as_text, row) for row in rows)
