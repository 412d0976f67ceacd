"""Reading a video's frames as a player shows them, and writing frames as H.264."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from PIL import Image

from rarebox.errors import RareboxError
from rarebox.files.limits import MAX_PIXELS

PYAV_VERSION = int(av.__version__.split(".")[0])
MIN_PYAV_VERSION = 17  # earlier ones decode HD video (BT.709) to wrong colours
DEFAULT_RATE = Fraction(25)
LOST_SECONDS = 0.25  # an end that comes this much earlier than the file says, beyond a frame, is a cut
TICK = Fraction(1, 90_000)  # the written stream's time base
MAX_RATE = Fraction(1000)
BT601 = 6  # FFmpeg's number for the matrix by which PyAV converts RGB. Unlabelled, large frames are read by another.
# Naming the containers keeps a playlist that is called x.mp4 from opening other files or addresses.
_CONTAINERS = "mov,matroska,avi,asf,flv,ogg,mpeg,mpegts"
# Before 19, PyAV fails on a title that is not UTF-8 unless told not to. From 19 it has no such argument.
_LENIENT: dict[str, Any] = {"metadata_errors": "replace"} if PYAV_VERSION < 19 else {}
# By the signs of a display matrix's first two rows and columns.
_TURNS = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
}


class Frame(NamedTuple):
    """One decoded frame."""

    image: Image.Image  # upright RGB
    time: Fraction  # seconds since the first frame, always rising
    pixel_aspect: Fraction  # a pixel's width over its height


def _fraction(ratio: Any) -> Fraction:
    """Convert PyAV's type for ratios, which depends on its version. One that is not set is 0."""
    return Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(0)


def _upright(frame: av.VideoFrame, pixel_aspect: Fraction) -> tuple[Image.Image, Fraction]:
    image: Image.Image = frame.to_image()
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return image, pixel_aspect
    a, b, c, d = np.sign(np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]]).tolist()
    if (turn := _TURNS.get((a, b, c, d))) is None:
        return image, pixel_aspect
    return image.transpose(turn), pixel_aspect if a else 1 / pixel_aspect


class Video:
    """An open video file. Use it in a `with` block."""

    def __init__(self, path: Path) -> None:
        if PYAV_VERSION < MIN_PYAV_VERSION:
            raise RareboxError(f"{path}: a video needs av {MIN_PYAV_VERSION} or later: pip install -U 'rarebox[video]'")
        self.path = path
        try:
            self._container = av.open(f"file:{path}", container_options={"format_whitelist": _CONTAINERS}, **_LENIENT)
        except av.FFmpegError as error:
            cause = error.strerror if isinstance(error, OSError) else "it is damaged, or in no known format"
            raise RareboxError(f"{path}: cannot be read as a video: {cause}. Replace or remove it.") from error
        stream = self._container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            self._container.close()
            raise RareboxError(f"{path}: has no pictures that can be decoded. Replace or remove it.")
        stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        self._stream, self._damaged = stream, False
        self.rate = _fraction(stream.average_rate or stream.guessed_rate) or DEFAULT_RATE

    def __enter__(self) -> "Video":
        return self

    def __exit__(self, *_: object) -> None:
        self._container.close()

    @property
    def _seconds(self) -> float:
        return (self._container.duration or 0) / av.time_base

    @property
    def expected_frames(self) -> int:
        """A guess, for showing progress."""
        return max(0, self._stream.frames or round(self._seconds * self.rate))

    def _packets(self) -> Iterator[av.Packet | None]:
        """Yield the pictures' packets, and `None` to empty the decoder. An early end counts as damage."""
        count, end = 0, Fraction(0)
        try:
            for packet in self._container.demux():
                if packet.pts is not None and packet.time_base:  # the sound may outlast the pictures
                    end = max(end, (packet.pts + (packet.duration or 0)) * _fraction(packet.time_base))
                if packet.stream is self._stream and packet.size:
                    count += 1
                    yield packet
        except av.FFmpegError:
            self._damaged = True
        if self._seconds - end > LOST_SECONDS + 1 / self.rate and not 0 < self._stream.frames <= count:
            self._damaged = True
        yield None

    def _decoded(self) -> Iterator[av.VideoFrame]:
        for packet in self._packets():
            try:
                frames = self._stream.decode(packet)
            except av.FFmpegError:
                frames, self._damaged = [], True
            self._damaged |= any(frame.is_corrupt for frame in frames)
            yield from frames

    def frames(self) -> Iterator[Frame]:
        """Yield every frame that can be read. If some cannot, raise an error after the last."""
        count, start, time, tick = 0, None, -1 / self.rate, _fraction(self._stream.time_base)
        for frame in self._decoded():
            stamp = None if frame.pts is None or not tick else frame.pts * tick
            # Times that are missing or go back, as where two recordings were joined, go on from the last.
            if stamp is None or start is None or stamp - start <= time:
                time += 1 / self.rate
                start = None if stamp is None else stamp - time
            else:
                time = stamp - start
            image, pixel_aspect = _upright(frame, _fraction(self._stream.sample_aspect_ratio) or Fraction(1))
            yield Frame(image, time, pixel_aspect)
            count += 1
        if self._damaged or not count:
            raise RareboxError(f"{self.path}: is damaged or cut short. {count:,} of its frames could be read.")


@contextmanager
def write_video(path: Path, rate: Fraction) -> Iterator[Callable[[Frame], None]]:
    """Yield a function that adds a frame at its own time. With no frame there is no file."""
    last = -1
    try:
        with av.open(f"file:{path}", "w", "mp4") as container:
            stream = container.add_stream("libx264", min(rate, MAX_RATE).limit_denominator(1001))
            assert isinstance(stream, av.VideoStream)
            codec = stream.codec_context
            # Without reordered frames, the file's length is right at a variable frame rate too.
            codec.options = {"preset": "veryfast", "crf": "21", "bf": "0"}
            codec.pix_fmt, codec.time_base, codec.colorspace = "yuv420p", TICK, BT601

            def add(frame: Frame) -> None:
                nonlocal last
                width, height = frame.image.size
                pixels = np.pad(np.asarray(frame.image), ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
                if last < 0:  # later frames of another size are scaled to this one
                    codec.height, codec.width, _ = pixels.shape
                    codec.sample_aspect_ratio = frame.pixel_aspect
                picture, last = (
                    av.VideoFrame.from_ndarray(pixels, "rgb24"),
                    max(last + 1, round(frame.time / TICK)),
                )
                picture.pts, picture.time_base = last, TICK
                container.mux(stream.encode(picture))

            yield add
            if last >= 0:
                container.mux(stream.encode(None))
    except av.FFmpegError as error:
        raise OSError(error.errno, f"the drawn video {path.name}: {error.strerror}") from error
