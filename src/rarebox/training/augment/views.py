"""Views: the augmented images that the backbone sees. Each is crops on a canvas, labelled without being rendered."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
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

MIN_VISIBLE_FRACTION = 0.7  # of a cut box, for it to count as an object
CANVAS_COLOUR = (124, 116, 104)


def image_id(sample: Sample) -> int:
    """Return the positive 60-bit number under which a model remembers an image. It follows the file's content."""
    return int((sample.digest or hashlib.sha256(bytes(sample.path)).hexdigest())[:15], 16) or 1


@lru_cache(maxsize=2)  # an image's views follow one another
def _image(path: Path, digest: str | None) -> Image.Image:
    return open_image(path)


@dataclass(frozen=True)
class Crop:
    """A window of an image, resized, and perhaps mirrored and colour-jittered, at a place on a canvas."""

    sample: Sample
    window: Window
    size_wh: tuple[int, int]
    mirrored: bool = False
    corner: tuple[int, int] = (0, 0)  # on the canvas
    colour: tuple[float, float, float] | None = None  # factors of brightness, contrast and saturation
    min_box_side: float = 0.0  # the side on the canvas under which a box is ignored

    def render(self) -> NDArray[np.uint8]:
        """Return the crop's (H, W, 3) pixels."""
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
        counted = (area >= MIN_VISIBLE_FRACTION * whole_area) & (area > self.min_box_side**2) & ~self.sample.ignored
        if self.mirrored:
            boxes[:, [0, 2]] = size[0] - boxes[:, [2, 0]]
        return boxes + np.tile(self.corner, 2), counted, (area > 0) & ~counted


@dataclass(frozen=True, eq=False)
class View:
    """One input of the backbone: a single crop, or a mosaic of several."""

    crops: tuple[Crop, ...]
    size_wh: tuple[int, int]

    @classmethod
    def of(cls, crop: Crop) -> "View":
        """Return the view of one crop."""
        return cls((crop,), crop.size_wh)

    @cached_property
    def key(self) -> tuple:
        """A value that is equal for two views with the same pixels, whatever their labels."""
        crops = (
            (c.sample.digest or c.sample.path, c.window, c.size_wh, c.mirrored, c.corner, c.colour) for c in self.crops
        )
        return self.size_wh, *crops

    def image_ids(self, boxes: Tensor) -> Tensor:
        """Return, for each of (R, 4) boxes on the view, the `image_id` of the crop in which its centre lies."""
        places = boxes.new_tensor([[*crop.corner, *np.add(crop.corner, crop.size_wh)] for crop in self.crops])
        centres = (boxes[:, None, :2] + boxes[:, None, 2:]) / 2
        nearest = torch.maximum(places[:, :2] - centres, centres - places[:, 2:]).amax(dim=2).argmin(dim=1)
        return nearest.new_tensor([image_id(crop.sample) for crop in self.crops])[nearest]

    def render(self) -> NDArray[np.uint8]:
        """Return (H, W, 3) pixels."""
        canvas = np.empty((self.size_wh[1], self.size_wh[0], 3), dtype=np.uint8)
        if self.crops[0].size_wh != self.size_wh:
            canvas[:] = CANVAS_COLOUR
        for crop in self.crops:
            (x, y), (width, height) = crop.corner, crop.size_wh
            canvas[y : y + height, x : x + width] = crop.render()
        return canvas


class Targets(NamedTuple):
    """The ground truth of a view. G: objects. I: ignored boxes. C: classes."""

    boxes: Tensor  # (G, 4)
    labels: Tensor  # (G,)
    ignored: Tensor  # (I, 4) boxes that are neither object nor background
    not_exhaustive: Tensor  # (C,) classes of which the view may hold unmarked objects

    def to(self, device: torch.device) -> "Targets":
        """Return the targets on that device."""
        return Targets(*(part.to(device, non_blocking=True) for part in self))


class TargetEncoder:
    """Turns a view's labels into `Targets`, with a model's class indices."""

    def __init__(self, classes: Sequence[str], novel: Collection[str]) -> None:
        self.class_index = {name: number for number, name in enumerate(classes)}
        self.novel = frozenset(novel)
        self.is_novel = torch.tensor([name in self.novel for name in classes])

    def not_exhaustive_classes(self, view: View) -> Tensor:
        """Return (C,) flags. Whoever marks a few examples of a class seldom marks every one in those images."""
        exhaustive = frozenset.intersection(*(crop.sample.labelled for crop in view.crops))
        if any(not self.novel.isdisjoint(crop.sample.labels) for crop in view.crops):
            exhaustive -= self.novel
        flags = torch.ones(len(self.class_index), dtype=torch.bool)
        flags[[self.class_index[name] for name in exhaustive if name in self.class_index]] = False
        return flags

    def __call__(self, view: View) -> Targets:
        boxes, counted, ignored = (np.concatenate(p) for p in zip(*map(Crop.placed_boxes, view.crops), strict=True))
        labels = np.array([self.class_index.get(name, -1) for crop in view.crops for name in crop.sample.labels], int)
        return Targets(
            torch.from_numpy(boxes[counted]).float(),
            torch.from_numpy(labels[counted]),
            torch.from_numpy(boxes[ignored]).float(),
            self.not_exhaustive_classes(view),
        )
