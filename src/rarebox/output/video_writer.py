"""Drawn frames as an H.264 file that every player shows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from rarebox.data.video import Frame

TICK = Fraction(1, 90_000)
FASTEST_RATE = Fraction(1000)
BT601 = 6  # FFmpeg's number for the matrix by which PyAV converts RGB. Unlabelled, large frames are read by another.


@contextmanager
def write_video(path: Path, rate: Fraction) -> Iterator[Callable[[Frame], None]]:
    """Yield a function that adds a frame at its own time. With no frame there is no file."""
    last = -1
    try:
        with av.open(f"file:{path}", "w", "mp4") as container:
            stream = container.add_stream("libx264", min(rate, FASTEST_RATE).limit_denominator(1001))
            assert isinstance(stream, av.VideoStream)
            # Without reordered frames, the file's length is right at a variable frame rate too.
            stream.options = {"preset": "veryfast", "crf": "21", "bf": "0"}
            stream.pix_fmt, stream.codec_context.time_base, stream.codec_context.colorspace = "yuv420p", TICK, BT601

            def add(frame: Frame) -> None:
                nonlocal last
                width, height = frame.image.size
                pixels = np.pad(np.asarray(frame.image), ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
                if last < 0:  # later frames of another size are scaled to this one
                    stream.height, stream.width, _ = pixels.shape
                    stream.codec_context.sample_aspect_ratio = frame.pixel_shape
                picture, last = av.VideoFrame.from_ndarray(pixels, "rgb24"), max(last + 1, round(frame.time / TICK))
                picture.pts, picture.time_base = last, TICK
                container.mux(stream.encode(picture))

            yield add
            if last >= 0:
                container.mux(stream.encode(None))
    except av.FFmpegError as error:
        raise OSError(error.errno, f"the drawn video {path.name}: {error.strerror}") from error
