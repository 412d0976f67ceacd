"""Axis-aligned boxes around polygons, ellipses and rotated boxes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rarebox.data.formats.raw import AnnotationBuilder
from rarebox.errors import RareboxError
from rarebox.files.parsing import as_number, brief

Xyxy = tuple[float, float, float, float]


def coordinates_of(points: object, where: str) -> list[float]:
    """Return x, y, x, y, ... from a JSON list of [x, y]."""
    if not isinstance(points, list) or not points or any(not isinstance(p, list) or len(p) != 2 for p in points):
        raise RareboxError(f"{where}: `points` is {brief(points)}, where a list of [x, y] is expected.")
    return [as_number(value, where, "a coordinate") for point in points for value in point]


def extent(coordinates: Sequence[float]) -> Xyxy:
    """Return the box around the points x, y, x, y, ..."""
    xs, ys = coordinates[::2], coordinates[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def around(x: float, y: float, half_width: float, half_height: float) -> Xyxy:
    """Return the box with this centre and these half sides."""
    return x - half_width, y - half_height, x + half_width, y + half_height


def rotated_box(xyxy: Sequence[float], radians: float) -> Xyxy:
    """Return the axis-aligned box around a box that is rotated about its centre."""
    x0, y0, x1, y1 = xyxy
    cos, sin, width, height = abs(math.cos(radians)), abs(math.sin(radians)), abs(x1 - x0), abs(y1 - y0)
    halves = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    return around((x0 + x1) / 2, (y0 + y1) / 2, *halves) if radians else (x0, y0, x1, y1)


def rotated_ellipse(x: float, y: float, rx: float, ry: float, radians: float) -> Xyxy:
    """Return the axis-aligned box around a rotated ellipse."""
    cos, sin = math.cos(radians), math.sin(radians)
    return around(x, y, math.hypot(rx * cos, ry * sin), math.hypot(rx * sin, ry * cos))


@dataclass(frozen=True, slots=True)
class Shape:
    """The box around one drawn shape, with its class and flags."""

    name: str
    xyxy: Sequence[float]
    crowd: bool
    difficult: bool
    group: str | None  # outlines of one class in one group are the visible pieces of one object


def add_shapes(builder: AnnotationBuilder, shapes: Iterable[Shape]) -> None:
    """Add one box for each object to the builder's latest image."""
    objects: dict[object, list[Shape]] = {}
    for index, shape in enumerate(shapes):
        objects.setdefault(index if shape.group is None else (shape.name, shape.group), []).append(shape)
    for first, *others in objects.values():
        xyxy = extent([value for piece in (first, *others) for value in piece.xyxy]) if others else first.xyxy
        builder.add_box(first.name, xyxy, first.crowd, first.difficult)
