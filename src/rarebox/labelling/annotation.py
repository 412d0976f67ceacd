"""What a person has said about one image, and the edits that change it. Boxes are xyxy pixels on the upright image."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from rarebox.errors import RareboxError

Xyxy = tuple[float, float, float, float]
DECIMALS = 2


class Box(Struct, frozen=True, omit_defaults=True):
    """One labelled box. Boxes have no ids: two with the same values are the same box."""

    label: str
    xyxy: Xyxy
    crowd: bool = False
    difficult: bool = False


class Annotation(Struct, frozen=True):
    """One image's labels."""

    size_wh: tuple[int, int]
    boxes: tuple[Box, ...] = ()
    rejected: tuple[Box, ...] = ()  # proposals that the person turned down
    complete: bool = False  # the image has no other object of any class
    complete_for: frozenset[str] = frozenset()  # the classes that are complete in an image that is not
    as_imported: bool = False  # copied from labels that do not say what is complete, and not edited since

    @property
    def is_blank(self) -> bool:
        """Whether it says nothing about the image."""
        return self == Annotation(self.size_wh)

    def relabelled(self, names: Mapping[str, str | None]) -> "Annotation":
        """Return the annotation with some classes renamed, and without those that map to None."""
        boxes = renamed_boxes(self.boxes, names)
        return replace(
            self,
            boxes=boxes,
            rejected=tuple(box for box in renamed_boxes(self.rejected, names) if box not in boxes),
            complete_for=frozenset(filter(None, (names.get(name, name) for name in self.complete_for))),
        )


class Edit(Struct, frozen=True):
    """A change to one image. It names only what changes, so that edits from two tabs add up and can be sent twice."""

    image: str
    add: tuple[Box, ...] = ()
    remove: tuple[Box, ...] = ()
    reject: tuple[Box, ...] = ()
    complete: bool | None = None

    def applied_to(self, before: Annotation) -> Annotation:
        """Return the annotation after this edit."""
        added, rejected = ([fitted(box, before.size_wh) for box in boxes] for boxes in (self.add, self.reject))
        removed = {*self.remove}
        return replace(
            before,
            boxes=_distinct([*(box for box in before.boxes if box not in removed), *added]),
            rejected=_distinct(box for box in (*before.rejected, *rejected) if box not in added),
            complete=before.complete if self.complete is None else self.complete,
            complete_for=before.complete_for if self.complete is None else frozenset(),
            as_imported=False,
        )


def _distinct(boxes: Iterable[Box]) -> tuple[Box, ...]:
    return tuple(dict.fromkeys(boxes))


def renamed_boxes(boxes: Iterable[Box], names: Mapping[str, str | None]) -> tuple[Box, ...]:
    """Return the boxes with some classes renamed, and without those that map to None."""
    return _distinct(replace(box, label=label) for box in boxes if (label := names.get(box.label, box.label)))


def rounded(xyxy: Iterable[float]) -> Xyxy:
    """Return a box as it is stored."""
    x0, y0, x1, y1 = (round(float(value), DECIMALS) for value in xyxy)
    return x0, y0, x1, y1


def fitted(box: Box, size_wh: tuple[int, int]) -> Box:
    """Return the box clipped to its image and rounded. Refuse one of which nothing is left."""
    x0, y0, x1, y1 = xyxy = rounded(np.clip(box.xyxy, 0, size_wh * 2))
    if not all(map(math.isfinite, box.xyxy)) or x1 <= x0 or y1 <= y0:
        raise RareboxError(
            f"The box {list(box.xyxy)} of {box.label!r} covers nothing of the {size_wh[0]}x{size_wh[1]} image. "
            "Give its left, top, right and bottom in pixels."
        )
    return replace(box, xyxy=xyxy)


def xyxy_array(boxes: Sequence[Box]) -> NDArray[np.float64]:
    """Return the (B, 4) corners of the boxes."""
    return np.array([box.xyxy for box in boxes], dtype=np.float64).reshape(-1, 4)
