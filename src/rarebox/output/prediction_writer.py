"""Detecting in images and videos, and writing each result as it comes, so that memory stays constant."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from rarebox.data.file_names import FreeNames
from rarebox.data.loading.media_list import ImageList, ListedImage
from rarebox.detections import Detections
from rarebox.errors import RareboxError
from rarebox.evaluation.coco_results import ResultsWriter, spare_ids
from rarebox.inference.predictor import ImageLike, ResultOrError
from rarebox.progress import log, track

if TYPE_CHECKING:
    from rarebox.data.video import Frame

MAX_JPEG_SIDE = 65_500


@dataclass
class PredictSummary:
    """What `predict` wrote."""

    images: int = 0
    frames: int = 0  # of all videos
    boxes: dict[str, int] = field(default_factory=dict)  # by class
    failures: list[str] = field(default_factory=list)  # one for each file that could not be read to its end


class PredictionWriter:
    """Runs a model's `stream_with_errors` over listed files, and writes their boxes and drawn copies."""

    def __init__(
        self,
        stream: Callable[[Iterable[ImageLike]], Iterator[ResultOrError]],
        listed: ImageList,
        results: ResultsWriter,
        drawn: Path | None,
    ) -> None:
        self._stream, self._listed, self._results = stream, listed, results
        self._names = FreeNames(drawn) if drawn else None
        self._spare_ids = spare_ids(entry.id for entry in listed.entries)
        self.summary = PredictSummary()

    def _fail(self, error: RareboxError) -> None:
        log.warning(str(error))
        self.summary.failures.append(str(error))

    def _add(self, entry: ListedImage, found: Detections, frame: int | None = None, time: float | None = None) -> None:
        ids = self._listed.category_ids
        self._results.add(found, file_name=entry.name, image_id=entry.id, category_ids=ids, frame=frame, time=time)
        for label in found.labels:
            self.summary.boxes[label] = self.summary.boxes.get(label, 0) + 1

    def images(self) -> Iterator[tuple[ListedImage, Detections, tuple[int, int]]]:
        """Record the images, and yield each with its id, its boxes and its size."""
        if not (entries := self._listed.entries):
            return
        results = self._stream(entry.path for entry in entries)
        for result, entry in zip(track(results, "Detecting", len(entries)), entries, strict=True):
            if entry.id is None:
                entry = replace(entry, id=next(self._spare_ids))
            if isinstance(result, RareboxError):
                self._fail(result)
                continue
            found, image = result
            self._add(entry, found)
            self.summary.images += 1
            if self._names:
                suffix = ".jpg" if max(image.size) <= MAX_JPEG_SIDE else ".png"
                found.draw(image).save(self._names.path_for(entry.name, suffix), quality=90)
            yield entry, found, image.size

    def video(self, entry: ListedImage) -> None:
        """Record a video's frames. Those of a damaged one are kept."""
        from rarebox.data.video import Video, write_video

        with ExitStack() as stack:
            try:
                video = stack.enter_context(Video(entry.path))
            except RareboxError as error:
                self._fail(error)
                return
            path = self._names.path_for(f"{entry.path.stem}.mp4", ".mp4") if self._names else None
            add_frame = stack.enter_context(write_video(path, video.rate)) if path else None
            frames, expected = self._in_frames(video.frames()), video.expected_frames
            tracked = track(islice(frames, expected), f"Detecting in {entry.name}", expected)
            for number, (frame, found) in enumerate(chain(tracked, frames)):  # a file may hold more than it says
                self._add(replace(entry, id=next(self._spare_ids)), found, number, round(float(frame.time), 6))
                self.summary.frames += 1
                if add_frame:
                    add_frame(frame._replace(image=found.draw(frame.image)))

    def _in_frames(self, frames: Iterator["Frame"]) -> Iterator[tuple["Frame", Detections]]:
        waiting: deque[Frame] = deque()  # the model reads a few frames ahead

        def images() -> Iterator[Image.Image]:
            try:
                for frame in frames:
                    waiting.append(frame)
                    yield frame.image
            except RareboxError as error:
                self._fail(error)

        for result in self._stream(images()):
            if isinstance(result, RareboxError):
                raise result
            yield waiting.popleft(), result[0]
