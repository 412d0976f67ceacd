"""Views: the augmented images that the backbone sees. Each is crops on a canvas, labelled without being rendered."""

import hashlib
from collections.abc import Mapping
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
from rarebox.data.sampling import rarity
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

    def place(self, boxes: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """Return boxes of the image as they lie on the canvas, and whether enough of each is shown to learn from."""
        size = np.tile(self.size_wh, 2)
        whole = (boxes.reshape(-1, 4) - np.tile(self.window[:2], 2)) * size / np.tile(window_size(self.window), 2)
        boxes = whole.clip(0, size)
        whole_area, area = ((b[:, 2:] - b[:, :2]).prod(axis=1) for b in (whole, boxes))
        if self.mirrored:
            boxes[:, [0, 2]] = size[0] - boxes[:, [2, 0]]
        return boxes + np.tile(self.corner, 2), (area >= MIN_VISIBLE_FRACTION * whole_area) & (
            area > self.min_box_side**2
        )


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


# What the labels say of one class in one view. In a mosaic the least certain of the crops counts.
UNLABELLED = 0  # its source does not label the class, or says that only some objects are marked
PRESUMED = 1  # its source labels the class, and does not say how fully
COMPLETE = 2  # every object of the class is stated to be marked


class Targets(NamedTuple):
    """The ground truth of a view. G: objects. I: ignored boxes. J: rejected boxes."""

    boxes: Tensor  # (G, 4)
    labels: Tensor  # (G,)
    ignored: Tensor  # (I, 4) boxes that are neither object nor background
    rejected: Tensor  # (J, 4) boxes that a person said are not of one class
    rejected_labels: Tensor  # (J,) that class

    def to(self, device: torch.device) -> "Targets":
        """Return the targets on that device."""
        return Targets(*(part.to(device, non_blocking=True) for part in self))


class TargetEncoder:
    """Turns a view's labels into tensors with the class indices of a model that has those box counts. C: classes."""

    def __init__(self, box_counts: Mapping[str, int]) -> None:
        self.class_index = {name: index for index, name in enumerate(box_counts)}
        self.box_counts = torch.tensor([*box_counts.values()], dtype=torch.float)
        self.rarity = {name: rarity(count) for name, count in box_counts.items()}

    def marking(self, view: View) -> Tensor:
        """Return UNLABELLED, PRESUMED or COMPLETE for each of the (C,) classes."""
        marking = torch.full((len(self.class_index),), UNLABELLED, dtype=torch.int8)
        for value, field in ((PRESUMED, "labelled"), (COMPLETE, "complete")):
            names = frozenset.intersection(*(getattr(crop.sample, field) for crop in view.crops))
            marking[[self.class_index[name] for name in names if name in self.class_index]] = value
        return marking

    def __call__(self, view: View) -> Targets:
        """Return the view's boxes. One of a class that the model does not have is ignored."""
        boxes, labels, ignored, rejected, rejected_labels = [], [], [], [], []
        for crop in view.crops:
            names = [*crop.sample.labels, *(name for name, _ in crop.sample.rejected)]
            indices = np.array([self.class_index.get(name, -1) for name in names], dtype=int)
            placed, shown = crop.place(np.array([*crop.sample.boxes, *(box for _, box in crop.sample.rejected)]))
            is_label, usable = np.arange(len(names)) < len(crop.sample.labels), shown & (indices >= 0)
            usable[is_label] &= ~crop.sample.ignored
            boxes.append(placed[usable & is_label])
            labels.append(indices[usable & is_label])
            ignored.append(placed[~usable & is_label & (placed[:, 2:] > placed[:, :2]).all(axis=1)])
            rejected.append(placed[usable & ~is_label])
            rejected_labels.append(indices[usable & ~is_label])
        columns = (
            torch.from_numpy(np.concatenate(parts)) for parts in (boxes, labels, ignored, rejected, rejected_labels)
        )
        return Targets(*(column.float() if column.is_floating_point() else column for column in columns))
