"""Detecting in images and videos, and recording each result as it comes, so that memory stays constant."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image

from rarebox.data.file_names import FreeNames
from rarebox.data.loading.media_list import ListedImage
from rarebox.detections import Detections
from rarebox.errors import RareboxError
from rarebox.inference.predictor import ImageLike, ResultOrError
from rarebox.output.journal import FileRecord, Journal
from rarebox.progress import log, track

if TYPE_CHECKING:
    from rarebox.data.video import Frame

DRAWN_FOLDER = "drawn"
MAX_JPEG_SIDE = 65_500


class Input(NamedTuple):
    """An image or video to search."""

    entry: ListedImage
    key: str  # its real path
    stamp: str  # changes when the file does


class PredictionWriter:
    """Runs a model's `stream_with_errors` over files, and writes their boxes to a journal and their drawn copies."""

    def __init__(
        self,
        stream: Callable[[Iterable[ImageLike]], Iterator[ResultOrError]],
        journal: Journal,
        folder: Path,
        *,
        draw: bool,
    ) -> None:
        self._stream, self._journal, self._drawn = stream, journal, folder / DRAWN_FOLDER if draw else None
        # A file keeps the name that an earlier run gave its copy, whatever other files have come since.
        self._copy_names = {key: record.copy_name for key, record in journal.records.items()}
        self._free_names = FreeNames(self._drawn or folder, [Path(name).stem for name in self._copy_names.values()])
        self.failures: dict[str, str] = {}  # by path

    def update(self, images: Sequence[Input], videos: Sequence[Input], earlier: Path | None) -> None:
        """Make the journal hold just these files, by searching those that are new, changed or lack their drawn copy.

        `earlier` is the folder of an earlier run whose drawn copies stay.
        """
        stamps, records = {one.key: one.stamp for one in (*images, *videos)}, self._journal.records
        for key, record in list(records.items()):
            is_drawn = not self._drawn or (self._drawn / record.copy_name).is_file()
            is_drawn = is_drawn or bool(earlier and (earlier / DRAWN_FOLDER / record.copy_name).is_file())
            if stamps.get(key) != record.stamp or not is_drawn:
                self._journal.forget(key)
        if records:
            log.info(f"{len(records):,} of the {len(stamps):,} files are done already.")
        # By path, since an annotation file may list one image twice.
        self._images(list({one.key: one for one in images if one.key not in records}.values()))
        for one in videos:
            if one.key not in records:
                self._video(*one)

    def _fail(self, key: str, error: RareboxError) -> None:
        log.warning(str(error))
        self.failures[key] = str(error)

    def _copy_name(self, key: str, name: str, suffix: str) -> str:
        if earlier := self._copy_names.get(key):
            return Path(earlier).stem + suffix
        return self._free_names.path_for(name, suffix).name

    def _images(self, inputs: list[Input]) -> None:
        """Search images. One that cannot be read is noted in `failures`."""
        results = self._stream(one.entry.path for one in inputs)
        for result, (entry, key, stamp) in zip(track(results, "Detecting", len(inputs)), inputs, strict=True):
            if isinstance(result, RareboxError):
                self._fail(key, result)
                continue
            found, image = result
            name = self._copy_name(key, entry.name, ".jpg" if max(image.size) <= MAX_JPEG_SIDE else ".png")
            if self._drawn:
                found.draw(image).save(self._drawn / name, quality=90)
            self._journal.add_frame(key, found)
            self._journal.finish(key, FileRecord(stamp, name, image.size, found.is_capped))

    def _video(self, entry: ListedImage, key: str, stamp: str) -> None:
        """Search a video's frames. Those of a damaged one are kept."""
        from rarebox.data.video import Video, write_video

        with ExitStack() as stack:
            try:
                video = stack.enter_context(Video(entry.path))
            except RareboxError as error:
                self._fail(key, error)
                return
            name, is_capped = self._copy_name(key, f"{entry.path.stem}.mp4", ".mp4"), False
            add_frame = stack.enter_context(write_video(self._drawn / name, video.rate)) if self._drawn else None
            frames, expected = self._in_frames(key, video.frames()), video.expected_frames
            tracked = track(islice(frames, expected), f"Detecting in {entry.name}", expected)
            for number, (frame, found) in enumerate(chain(tracked, frames)):  # a file may hold more than it says
                self._journal.add_frame(key, found, number, round(float(frame.time), 6))
                is_capped |= found.is_capped
                if add_frame:
                    add_frame(frame._replace(image=found.draw(frame.image)))
        self._journal.finish(key, FileRecord(stamp, name, is_capped=is_capped, failure=self.failures.get(key)))

    def _in_frames(self, key: str, frames: Iterator["Frame"]) -> Iterator[tuple["Frame", Detections]]:
        waiting: deque[Frame] = deque()  # the model reads a few frames ahead

        def images() -> Iterator[Image.Image]:
            try:
                for frame in frames:
                    waiting.append(frame)
                    yield frame.image
            except RareboxError as error:
                self._fail(key, error)

        for result in self._stream(images()):
            if isinstance(result, RareboxError):
                raise result
            yield waiting.popleft(), result[0]
