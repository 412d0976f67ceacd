"""A model ready for use: images in, detections out. The network behind it runs in torch or in onnxruntime.

B: images of one size. M: detections an image, a fixed number.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rarebox.config.model_card import ModelCard
from rarebox.config.settings import SMALLEST_TILE
from rarebox.data.images import open_image
from rarebox.data.transforms import Window, resized, tile_grid, window_size
from rarebox.detections import Detections
from rarebox.errors import RareboxError
from rarebox.files.atomic import StrPath
from rarebox.inference.tiling import merge_windows
from rarebox.prefetch import batched, prefetched

ImageLike = StrPath | Image.Image | np.ndarray
ResultOrError = tuple[Detections, Image.Image] | RareboxError
# (B, H, W, 3) pixels to (B, M, 4) boxes on them, (B, M) scores and (B, M) class numbers. A score of 0 is no box.
Network = Callable[[NDArray[np.uint8]], tuple[np.ndarray, np.ndarray, np.ndarray]]


@dataclass(frozen=True, eq=False)
class _Decoded:
    shown: Path | Image.Image  # what `Detections.draw` will use
    image: Image.Image
    windows: list[Window]


def require_options(min_score: float | None, tile: int | None) -> None:
    """Refuse a threshold or a tile size that is out of range."""
    if min_score is not None and not 0 <= min_score <= 1:
        raise RareboxError(f"--min-score is {min_score}, but scores lie between 0 and 1.")
    if tile and tile < SMALLEST_TILE:
        raise RareboxError(f"--tile is {tile}, but a tile's side is at least {SMALLEST_TILE} pixels, or 0 for none.")


def _snapshot(image: ImageLike) -> Path | Image.Image | RareboxError:
    """Copy an image in memory before the next is asked for: a camera or an animation may hand out one buffer."""
    if isinstance(image, str | PathLike):
        return Path(image)
    if not isinstance(image, Image.Image | np.ndarray):
        return RareboxError(f"{type(image).__name__} is no kind of image. Give paths, Pillow images or RGB arrays.")
    try:
        return open_image(image)
    except RareboxError as error:
        return error


def _each(images: ImageLike | Iterable[ImageLike]) -> Iterable[ImageLike]:
    if isinstance(images, np.ndarray):
        return images if images.ndim == 4 else [images]
    return [images] if isinstance(images, str | bytes) or not isinstance(images, Iterable) else images


class Model:
    """A trained detector, as `rarebox.load` returns it."""

    def __init__(self, card: ModelCard, network: Network, batch_size: int = 1) -> None:
        self.card, self.network, self.batch_size = card, network, batch_size

    @property
    def classes(self) -> list[str]:
        """The class names, in the model's order."""
        return self.card.classes

    def __repr__(self) -> str:
        base = len(self.classes) - len(self.card.novel)
        return f"Model({self.card.settings['preset']}: {base} base and {len(self.card.novel)} novel classes)"

    def detect(
        self, images: ImageLike | Iterable[ImageLike], *, min_score: float | None = None, tile: int | None = None
    ) -> list[Detections]:
        """Return a list with one result an image. Images are paths, Pillow images or RGB arrays.

        `min_score` replaces the model's own thresholds. `tile` looks at large images in squares of that many pixels,
        and 0 makes a model that was trained in tiles look at them whole.
        """
        return list(self.stream(images, min_score=min_score, tile=tile))

    def stream(
        self, images: ImageLike | Iterable[ImageLike], *, min_score: float | None = None, tile: int | None = None
    ) -> Iterator[Detections]:
        """As `detect`, one image at a time and in constant memory."""
        for result in self.stream_with_errors(_each(images), min_score=min_score, tile=tile):
            if isinstance(result, RareboxError):
                raise result
            yield result[0]

    def stream_with_errors(
        self, images: Iterable[ImageLike], *, min_score: float | None = None, tile: int | None = None
    ) -> Iterator[ResultOrError]:
        """As `stream`, with the decoded images. One that cannot be read yields its error, and the rest go on."""
        require_options(min_score, tile)
        tile = self.card.settings["tile"] if tile is None else tile
        thresholds = self.card.thresholds if min_score is None else min_score

        def prepare(source: Path | Image.Image | RareboxError) -> tuple[_Decoded, NDArray[np.uint8]] | RareboxError:
            if isinstance(source, RareboxError):
                return source
            try:
                image = open_image(source) if isinstance(source, Path) else source
            except RareboxError as error:
                return error
            decoded = _Decoded(source, image, tile_grid(image.size, tile or None))
            return decoded, self._pixels(decoded, decoded.windows[0])

        for batch in batched(prefetched(prepare, map(_snapshot, images)), self.batch_size):
            wholes = self._run(item[1] for item in batch if not isinstance(item, RareboxError))
            for item in batch:
                if isinstance(item, RareboxError):
                    yield item
                else:
                    found = self._complete(item[0], next(wholes))
                    yield found.filter(min_score=thresholds), item[0].image

    def _pixels(self, decoded: _Decoded, window: Window) -> NDArray[np.uint8]:
        return resized(decoded.image, window, self.card.working_size.of(window_size(window)))

    def _run(self, views: Iterable[NDArray[np.uint8]]) -> Iterator[NDArray[np.float64]]:
        """Yield each view's rows of box, score and class number, with the box in fractions of the view."""
        for (height, width, _), alike in groupby(views, key=np.shape):
            for batch in batched(alike, self.batch_size):
                for boxes, scores, classes in zip(*self.network(np.stack(batch)), strict=True):
                    yield np.column_stack([boxes / np.array([width, height] * 2), scores, classes])[scores > 0]

    def _complete(self, decoded: _Decoded, whole: NDArray[np.float64]) -> Detections:
        by_window = [whole, *self._run(self._pixels(decoded, window) for window in decoded.windows[1:])]
        rows = merge_windows(by_window, decoded.windows, self.card.working_size.long_side)
        labels = tuple(self.classes[int(number)] for number in rows[:, 5])
        return Detections(rows[:, :4], rows[:, 4], labels, tuple(self.classes), decoded.shown)
