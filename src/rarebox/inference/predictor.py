"""A model ready for use: images in, detections out. The network behind it runs in torch or in onnxruntime.

B: images of one size. M: the network's slots for detections in an image.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rarebox.config.model_card import ModelCard
from rarebox.config.settings import SMALLEST_TILE
from rarebox.data.images import open_image
from rarebox.data.transforms import Window, resized, tile_grid, window_size
from rarebox.detections import Detections, MinScore, thresholds_by_class
from rarebox.errors import RareboxError
from rarebox.files.atomic import StrPath
from rarebox.inference.batching import Job, run_in_buckets
from rarebox.inference.refining import Refiner, refined
from rarebox.inference.tiling import merge_windows
from rarebox.prefetch import prefetched
from rarebox.progress import DetectionLimitWarning, log

ImageLike = StrPath | bytes | IO[bytes] | Image.Image | np.ndarray
ResultOrError = tuple[Detections, Image.Image] | RareboxError
# (B, H, W, 3) pixels to (B, M, 4) boxes on them, (B, M) scores and (B, M) class numbers. A score of 0 is no box.
Network = Callable[[NDArray[np.uint8]], tuple[np.ndarray, np.ndarray, np.ndarray]]

_Snapshot = Path | bytes | Image.Image | RareboxError
_reopened: dict[str, "Model"] = {}  # the last model that this process was sent, since a pool sends it with every task


class _Decoded(NamedTuple):
    path: Path | None
    image: Image.Image
    windows: list[Window]


def _snapshot(image: object, bgr: bool) -> _Snapshot:
    """Copy an image in memory before the next is asked for: a camera or an animation may hand out one buffer."""
    if isinstance(image, str | PathLike):
        return Path(image)
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if not isinstance(image, Image.Image | np.ndarray) and not hasattr(image, "read"):
        return RareboxError(
            f"{type(image).__name__} is no kind of image. Give paths, bytes, binary files, Pillow images or arrays."
        )
    if bgr and isinstance(image, np.ndarray) and image.shape[2:] in ((3,), (4,)):
        image = image[..., [2, 1, 0, 3][: image.shape[2]]]
    try:
        return open_image(image)  # type: ignore[arg-type]
    except RareboxError as error:
        return error


def _each(images: Any) -> Iterable[Any]:
    if isinstance(images, np.ndarray):
        return images if images.ndim == 4 else [images]
    is_one = isinstance(images, str | bytes | bytearray | memoryview | Mapping) or hasattr(images, "read")
    return [images] if is_one or not isinstance(images, Iterable) else images


class Model:
    """A trained detector, as `rarebox.load` returns it. Sent to another process, it is loaded there from its path."""

    def __init__(self, card: ModelCard, network: Network, batch_size: int = 1) -> None:
        self.card, self.network, self.batch_size = card, network, batch_size
        self.refiner: Refiner | None = None
        self.resizes = True  # false for a network that takes each image or tile at its own size
        self.path: Path | None = None  # of its folder, where `load` opened one
        self.reopen: Callable[[], Model] | None = None  # loads it again

    @property
    def classes(self) -> list[str]:
        """The class names, in the model's order."""
        return self.card.classes

    def __repr__(self) -> str:
        base = len(self.classes) - len(self.card.novel)
        return f"Model({self.card.settings['preset']}: {base} base and {len(self.card.novel)} novel classes)"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({"network": None, "refiner": None} if self.reopen else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.reopen:
            self.network = self._reopened_network  # an error raised here would hang a pool instead of reaching it

    def _reopened_network(self, pixels: NDArray[np.uint8]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        key = repr((self.reopen, self.card.checksums))
        if (model := _reopened.get(key)) is None:
            assert self.reopen
            if (model := self.reopen()).card.checksums != self.card.checksums:
                raise RareboxError("The model was replaced on disk after it was loaded. Load it again.")
            _reopened.clear()
            _reopened[key] = model
        self.network, self.refiner = model.network, model.refiner
        return self.network(pixels)

    def detect(
        self,
        images: ImageLike | Iterable[ImageLike],
        *,
        min_score: MinScore | None = None,
        tile: int | None = None,
        bgr: bool = False,
    ) -> list[Detections]:
        """Return a list with one result an image. Images are paths, bytes, binary files, Pillow images or arrays.

        `min_score` replaces the model's own thresholds: all with one number, or some with a mapping by class. `tile`
        looks at large images in squares of that many pixels, and 0 makes a model that was trained in tiles look at
        them whole. `bgr` says that arrays are in OpenCV's channel order, and not RGB.
        """
        return list(self.stream(images, min_score=min_score, tile=tile, bgr=bgr))

    def stream(
        self,
        images: ImageLike | Iterable[ImageLike],
        *,
        min_score: MinScore | None = None,
        tile: int | None = None,
        bgr: bool = False,
    ) -> Iterator[Detections]:
        """As `detect`, one image at a time and in constant memory."""

        def detections(result: ResultOrError) -> Detections:
            if isinstance(result, RareboxError):
                raise result
            return result[0]

        return map(detections, self.stream_with_errors(_each(images), min_score=min_score, tile=tile, bgr=bgr))

    def resolve_options(self, min_score: MinScore | None, tile: int | None) -> tuple[dict[str, float], int | None]:
        """Return each class's threshold and the tile size that these options come to, or refuse them."""
        thresholds = self.card.thresholds | thresholds_by_class(min_score, self.classes)
        if tile is not None and not (isinstance(tile, Integral) and (tile == 0 or tile >= SMALLEST_TILE)):
            raise RareboxError(f"--tile is {tile!r}, but must be a whole number: at least {SMALLEST_TILE}, or 0.")
        return thresholds, int((self.card.settings["tile"] or 0) if tile is None else tile) or None

    def stream_with_errors(
        self,
        images: Iterable[ImageLike],
        *,
        min_score: MinScore | None = None,
        tile: int | None = None,
        bgr: bool = False,
    ) -> Iterator[ResultOrError]:
        """As `stream`, with the decoded images. One that cannot be read yields its error, and the rest go on."""
        untiled = [self.classes.index(name) for name in self.card.untiled] if tile is None else []
        thresholds, tile = self.resolve_options(min_score, tile)
        if not isinstance(bgr, bool | np.bool_):
            raise RareboxError(f"bgr is {bgr!r}, but must be True or False.")
        jobs = prefetched(partial(self._decode, tile=tile), (_snapshot(image, bgr) for image in images))
        return self._results(run_in_buckets(jobs, self._run, self.batch_size), thresholds, untiled)

    def _decode(self, source: _Snapshot, tile: int | None) -> Job[_Decoded | RareboxError]:
        if isinstance(source, RareboxError):
            return Job(source)
        try:
            image = source if isinstance(source, Image.Image) else open_image(source)
        except RareboxError as error:
            return Job(error)
        windows = tile_grid(image.size, tile)
        size_of = self.card.working_size.of if self.resizes else lambda size_wh: size_wh
        views = (resized(image, window, size_of(window_size(window))) for window in windows)
        decoded = _Decoded(source if isinstance(source, Path) else None, image, windows)
        # The whole view is made now, on the prefetching thread, and the tiles only as they are needed.
        return Job(decoded, chain([next(views)], views), image.width * image.height)

    def _run(self, pixels: NDArray[np.uint8]) -> Iterator[NDArray[np.float64]]:
        """Yield each view's (M, 6) rows of box, score and class number, with the box in fractions of the view."""
        height, width = pixels.shape[1:3]
        for boxes, scores, classes in zip(*self.network(pixels), strict=True):
            yield np.column_stack([boxes / np.array([width, height] * 2), scores, classes])

    def _results(
        self, jobs: Iterable[Job[_Decoded | RareboxError]], thresholds: dict[str, float], untiled: list[int]
    ) -> Iterator[ResultOrError]:
        # A threshold of 0 asks for every box that the network has, so full slots mean no loss until the model's own.
        lowest = min(thresholds[name] or self.card.thresholds[name] for name in self.classes)
        classes, has_warned = tuple(self.classes), False
        for job in jobs:
            if isinstance(job.item, RareboxError):
                yield job.item
                continue
            path, image, windows = job.item
            by_window = [rows[rows[:, 4] > 0] for rows in job.results]
            limit = self.card.settings.get("max_detections") or len(job.results[0])
            is_capped = any(len(rows) >= limit and rows[:, 4].min() >= lowest for rows in by_window)
            if is_capped and not has_warned:
                _warn_of_limit(path or "An image", limit)
                has_warned = True
            rows = merge_windows(by_window, windows, self.card.working_size.long_side, untiled)
            rows = rows[rows[:, 4] >= np.array([thresholds[name] for name in classes])[rows[:, 5].astype(int)]]
            if self.refiner and self.card.architecture.refiner:
                rows = refined(rows, image, self.refiner, self.card.architecture.refiner)
            labels = tuple(classes[int(number)] for number in rows[:, 5])
            yield Detections(rows[:, :4], rows[:, 4], labels, classes, path or image, is_capped), image


def _warn_of_limit(where: object, slots: int) -> None:
    message = (
        f"{where}: reaches the limit of {slots:,} boxes in an image or tile, so objects may be missing and counts too "
        "low. Use smaller tiles (--tile) or higher thresholds."
    )
    log.warning(message)
    warnings.warn(message, DetectionLimitWarning, stacklevel=4)  # the log is silent unless a program sets it up
