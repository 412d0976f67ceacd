"""The files and the summary that `predict` makes of its journal: JSON, CSV and labels."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rarebox.config.choices import OutputFormat
from rarebox.data.dataset import Sample
from rarebox.data.formats.write import write_labels
from rarebox.evaluation.coco_results import RESULTS_FILE, spare_ids, write_results
from rarebox.output.csv_files import BOXES_FILE, COUNTS_FILE, ImageRow, write_boxes, write_counts
from rarebox.output.journal import Journal
from rarebox.output.prediction_writer import Input


@dataclass
class PredictSummary:
    """What `predict` found."""

    images: int = 0
    frames: int = 0  # of all videos
    boxes: dict[str, int] = field(default_factory=dict)  # by class
    failures: list[str] = field(default_factory=list)  # one for each file that could not be read to its end
    capped: list[str] = field(default_factory=list)  # the files that reached the model's limit of boxes
    classes: tuple[str, ...] = field(default=(), repr=False)
    _counts: dict[str | tuple[str, int], Counter[str]] = field(default_factory=dict, repr=False)

    @property
    def counts(self) -> dict[str | tuple[str, int], dict[str, int]]:
        """The rows of `counts.csv`: each class's count by file name, or by (file name, frame) for a video."""
        return {key: {name: counts[name] for name in self.classes} for key, counts in self._counts.items()}


class Predictions:
    """The journal's results for a list of inputs, in their order."""

    def __init__(
        self, journal: Journal, images: Sequence[Input], videos: Sequence[Input], classes: Sequence[str]
    ) -> None:
        self._journal, self._images, self._videos, self._classes = journal, images, videos, tuple(classes)

    def _rows(self) -> Iterator[tuple[Input, int | str, ImageRow]]:
        """Yield each image and frame with its image id. An image that could not be read uses up its id."""
        ids = spare_ids(one.entry.id for one in self._images)
        for one in self._images:
            image_id = next(ids) if one.entry.id is None else one.entry.id
            for found, _, _ in self._journal.frames(one.key):
                yield one, image_id, ImageRow(one.entry.name, found)
        for one in self._videos:
            for found, frame, time in self._journal.frames(one.key):
                yield one, next(ids), ImageRow(one.entry.name, found, frame, time)

    def summary(self, failures: Mapping[str, str]) -> PredictSummary:
        """Count the results. `failures` are those of this run, by path."""
        summary, boxes = PredictSummary(classes=self._classes), Counter[str]()
        for _, _, (name, found, frame, _) in self._rows():
            summary.images += frame is None
            summary.frames += frame is not None
            summary._counts[name if frame is None else (name, frame)] = Counter(found.labels)
            boxes.update(found.labels)
        summary.boxes = dict(boxes)
        for one in (*self._images, *self._videos):
            record = self._journal.records.get(one.key)
            if failure := record.failure if record else failures.get(one.key):
                summary.failures.append(failure)
            if record and record.is_capped:
                summary.capped.append(one.entry.name)
        return summary

    def write(self, folder: Path, category_ids: Mapping[str, int | str], format: OutputFormat | None) -> None:
        """Write `detections.json` and `counts.csv`, and the boxes in `format` too."""
        with write_results(folder / RESULTS_FILE) as results:
            for _, image_id, (name, found, frame, time) in self._rows():
                results.add(found, file_name=name, image_id=image_id, category_ids=category_ids, frame=frame, time=time)
        write_counts(folder / COUNTS_FILE, self._classes, (row for *_, row in self._rows()), frames=bool(self._videos))
        if format == "csv":
            write_boxes(folder / BOXES_FILE, (row for *_, row in self._rows()), frames=bool(self._videos))
        elif format:
            write_labels(self._samples(), self._classes, format, folder, category_ids=category_ids)

    def _samples(self) -> Iterator[Sample]:
        """Yield the images as proposals: a model's boxes do not say that there are no other objects."""
        for one, image_id, (_, found, frame, _) in self._rows():
            if frame is None:
                record, plain = self._journal.records[one.key], np.zeros(len(found), dtype=bool)
                yield Sample(
                    path=one.entry.path,
                    name=record.copy_name,
                    size_wh=record.size_wh,
                    boxes=found.boxes,
                    labels=found.labels,
                    crowd=plain,
                    difficult=plain,
                    labelled=frozenset(),
                    id=image_id,
                    not_exhaustive=frozenset(self._classes),
                    proposed=tuple((label, box) for box, _, label in found),
                )
