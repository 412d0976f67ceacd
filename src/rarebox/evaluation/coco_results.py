"""`detections.json`: a COCO results list whose records also name their image and class."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any, TextIO

import numpy as np

from rarebox.collector import collector_paused
from rarebox.data.dataset import Dataset, Sample
from rarebox.detections import Detections
from rarebox.errors import RareboxError
from rarebox.files.atomic import atomic_file
from rarebox.files.parsing import read_json
from rarebox.progress import log

RESULTS_FILE = "detections.json"


def spare_ids(own: Iterable[int | str | None]) -> Iterator[int]:
    """Count upwards from the highest of a source's numeric ids, or from 1."""
    return count(1 + max((int(one) for one in map(str, own) if one.isdecimal()), default=0))


def complete_ids(own: Mapping[str, int | str], classes: Iterable[str]) -> dict[str, int | str]:
    """Return a source's category ids, and spare ones for the classes that it lacks."""
    spare = spare_ids(own.values())
    return {**own, **{name: next(spare) for name in classes if name not in own}}


class ResultsWriter:
    """Appends records to an open file. Make one with `write_results`."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self.images = 0
        self.records = 0

    def add(
        self,
        detections: Detections,
        *,
        file_name: str,
        image_id: int | str | None = None,
        category_ids: Mapping[str, int | str] | None = None,
        frame: int | None = None,
        time: float | None = None,
    ) -> None:
        """Write one image's or frame's detections, under the source's own ids where it has them.

        Without ids, images and classes count from 1. A class that the source lacks gets an id beyond all of its own.
        """
        self.images += 1
        ids = complete_ids(category_ids or {}, detections.classes)
        for (x0, y0, x1, y1), score, label in detections:
            record: dict[str, Any] = {
                "image_id": self.images if image_id is None else image_id,
                "category_id": ids[label],
                "bbox": [round(value, 3) for value in (x0, y0, x1 - x0, y1 - y0)],
                "score": float(f"{score:.8g}"),
                "file_name": file_name,
                "category": label,
            }
            if frame is not None:
                record |= {"frame": frame, "time": time}
            self._file.write(f"{',' if self.records else ''}\n{json.dumps(record)}")
            self.records += 1


@contextmanager
def write_results(path: Path) -> Iterator[ResultsWriter]:
    """Yield a writer that holds nothing in memory. The file appears only if the block ends well."""
    with atomic_file(path) as draft, draft.open("w", encoding="ascii") as file:
        file.write("[")
        yield ResultsWriter(file)
        file.write("\n]\n")


class _SampleLookup:
    """Finds a record's sample by its file name where it has one, and by its id otherwise."""

    def __init__(self, samples: list[Sample]) -> None:
        self.samples = samples
        self.by_id = {str(sample.id): row for row, sample in enumerate(samples) if sample.id is not None}
        self.by_base_name = defaultdict(list)
        for row, sample in enumerate(samples):
            self.by_base_name[PurePosixPath(sample.name).name].append(row)
        self.found: dict[tuple[Any, str], int | None] = {}

    def __call__(self, record: dict[str, Any]) -> int | None:
        key = record.get("file_name"), str(record.get("image_id"))
        if key not in self.found:
            self.found[key] = self.by_id.get(key[1]) if key[0] is None else self._named(str(key[0]), key[1])
        return self.found[key]

    def _named(self, file_name: str, image_id: str) -> int | None:
        # The two files may name an image from different folders, so that one name is the end of the other.
        parts = PurePosixPath(file_name.replace("\\", "/")).parts
        rows = self.by_base_name.get(parts[-1], []) if parts else []
        exact = [row for row in rows if PurePosixPath(self.samples[row].name).parts == parts]
        rows = exact or [row for row in rows if self._ends_alike(self.samples[row], parts)]
        if len(rows) <= 1:
            return rows[0] if rows else None
        if self.by_id.get(image_id) in rows and exact:
            return self.by_id[image_id]
        raise ValueError(f"{file_name} could be any of {len(rows)} images of the data")

    @staticmethod
    def _ends_alike(sample: Sample, parts: tuple[str, ...]) -> bool:
        own = PurePosixPath(sample.name).parts
        return parts[-len(own) :] == own or parts in (own[-len(parts) :], sample.path.parts[-len(parts) :])


def _box_and_score(record: Any) -> list[float]:
    if not isinstance(record, dict):
        raise ValueError("it is not an object")
    for number, name in (("image_id", "file_name"), ("category_id", "category")):
        if record.get(number) is None and record.get(name) is None:
            raise ValueError(f"it has no {number} or {name}")
    values: list[Any] = [*record["bbox"], record.get("score")] if isinstance(record.get("bbox"), list) else []
    if len(values) != 5 or not {int, float}.issuperset(map(type, values)) or not math.isfinite(sum(values)):
        raise ValueError("bbox must be [x, y, width, height] and score a number, all finite")
    x, y, width, height, score = values
    if width < 0 or height < 0:
        raise ValueError("its bbox has a negative width or height")
    return [x, y, x + width, y + height, score]


@collector_paused()
def read_results(path: Path, dataset: Dataset) -> list[Detections]:
    """Return the file's detections for each sample of the dataset, by names where it has them and by ids otherwise."""
    records = read_json(path)
    if not isinstance(records, list):
        raise RareboxError(f"{path}: not a detections file, which is a JSON list of boxes with scores.")
    find_image = _SampleLookup(dataset.samples)
    names = {str(number): name for name, number in dataset.category_ids.items()}
    rows: list[list[list[float]]] = [[] for _ in dataset.samples]
    labels: list[list[str]] = [[] for _ in dataset.samples]
    no_image, no_class = [], []
    for number, record in enumerate(records, 1):
        try:
            values, image = _box_and_score(record), find_image(record)
        except (ValueError, TypeError, OverflowError) as error:
            raise RareboxError(f"{path}: record {number}: {error}.") from error
        label = names.get(str(record["category_id"])) if record.get("category") is None else str(record["category"])
        if image is None:
            no_image.append(record.get("file_name") or record.get("image_id"))
        elif label is None:
            no_class.append(record["category_id"])
        else:
            rows[image].append(values)
            labels[image].append(label)
    for unknown, what in ((no_image, "an image"), (no_class, "a category id")):
        message = f"{path}: {len(unknown)} of {len(records)} detections name {what} that is not in the data"
        if unknown and not any(labels):
            raise RareboxError(f"{message}, such as {unknown[0]!r}. Were they made on this data?")
        if unknown:
            log.warning(f"{message}, such as {unknown[0]!r}. They are left out.")
    classes = tuple(sorted({label for of_image in labels for label in of_image}))
    tables = (np.array(of_image).reshape(-1, 5) for of_image in rows)
    return [
        Detections(table[:, :4], table[:, 4], tuple(of_image), classes, sample.path)
        for table, of_image, sample in zip(tables, labels, dataset.samples, strict=True)
    ]
