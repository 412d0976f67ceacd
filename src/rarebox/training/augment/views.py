"""A view: what the backbone sees once. It is pieces of images on a canvas, and its labels are known without pixels."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageEnhance
from torch import Tensor

from rarebox.data.dataset import Sample
from rarebox.data.images import open_image
from rarebox.data.transforms import Window, resized, window_size

VISIBLE_SHARE = 0.7  # of a cut box, for it to count as an object
CANVAS_COLOUR = (124, 116, 104)


@lru_cache(maxsize=2)  # an image's views follow one another
def _image(path: Path, digest: str | None) -> Image.Image:
    return open_image(path)


@dataclass(frozen=True)
class Crop:
    sample: Sample
    window: Window
    size_wh: tuple[int, int]
    mirrored: bool = False
    corner: tuple[int, int] = (0, 0)  # on the canvas
    colour: tuple[float, float, float] | None = None  # factors of brightness, contrast and saturation
    smallest: float = 0.0  # the side on the canvas under which a box is ignored

    def render(self) -> NDArray[np.uint8]:
        pixels = resized(_image(self.sample.path, self.sample.digest), self.window, self.size_wh)
        if self.colour:
            image = Image.fromarray(pixels)
            enhancers = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color
            for enhancer, factor in zip(enhancers, self.colour, strict=True):
                image = enhancer(image).enhance(factor)
            pixels = np.asarray(image)
        return pixels[:, ::-1] if self.mirrored else pixels

    def placed_boxes(self) -> tuple[NDArray[np.float64], NDArray[np.bool_], NDArray[np.bool_]]:
        """Return the sample's boxes on the canvas, which of them are objects, and which are to be ignored."""
        size = np.tile(self.size_wh, 2)
        whole = (self.sample.boxes - np.tile(self.window[:2], 2)) * size / np.tile(window_size(self.window), 2)
        boxes = whole.clip(0, size)
        whole_area, area = ((b[:, 2:] - b[:, :2]).prod(axis=1) for b in (whole, boxes))
        counted = (area >= VISIBLE_SHARE * whole_area) & (area > self.smallest**2) & ~self.sample.ignored
        if self.mirrored:
            boxes[:, [0, 2]] = size[0] - boxes[:, [2, 0]]
        return boxes + np.tile(self.corner, 2), counted, (area > 0) & ~counted


@dataclass(frozen=True, eq=False)
class View:
    pieces: tuple[Crop, ...]
    size_wh: tuple[int, int]

    @classmethod
    def of(cls, piece: Crop) -> "View":
        return cls((piece,), piece.size_wh)

    def render(self) -> NDArray[np.uint8]:
        """Return (H, W, 3) pixels."""
        canvas = np.empty((self.size_wh[1], self.size_wh[0], 3), dtype=np.uint8)
        if self.pieces[0].size_wh != self.size_wh:
            canvas[:] = CANVAS_COLOUR
        for piece in self.pieces:
            (x, y), (width, height) = piece.corner, piece.size_wh
            canvas[y : y + height, x : x + width] = piece.render()
        return canvas


class Targets(NamedTuple):
    """What the labels say of a view. G: objects. C: classes."""

    boxes: Tensor  # (G, 4)
    labels: Tensor  # (G,)
    ignored: Tensor  # (I, 4) boxes that are neither object nor background
    open: Tensor  # (C,) classes that may be there, unmarked

    def to(self, device: torch.device) -> "Targets":
        return Targets(*(part.to(device, non_blocking=True) for part in self))


class TargetEncoder:
    """Gives views their marks, in a model's class numbers."""

    def __init__(self, classes: Sequence[str], novel: Collection[str]) -> None:
        self.numbers = {name: number for number, name in enumerate(classes)}
        self.novel = frozenset(novel)
        self.is_novel = torch.tensor([name in self.novel for name in classes])

    def not_exhaustive_classes(self, view: View) -> Tensor:
        """Return (C,) flags. Whoever marks a few examples of a class seldom marks every one in those images."""
        closed = frozenset.intersection(*(piece.sample.labelled for piece in view.pieces))
        if any(not self.novel.isdisjoint(piece.sample.labels) for piece in view.pieces):
            closed -= self.novel
        flags = torch.ones(len(self.numbers), dtype=torch.bool)
        flags[[self.numbers[name] for name in closed if name in self.numbers]] = False
        return flags

    def __call__(self, view: View) -> Targets:
        boxes, counted, ignored = (np.concatenate(p) for p in zip(*map(Crop.placed_boxes, view.pieces), strict=True))
        labels = np.array([self.numbers.get(name, -1) for piece in view.pieces for name in piece.sample.labels], int)
        return Targets(
            torch.from_numpy(boxes[counted]).float(),
            torch.from_numpy(labels[counted]),
            torch.from_numpy(boxes[ignored]).float(),
            self.not_exhaustive_classes(view),
        )
