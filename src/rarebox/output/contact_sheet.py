"""A contact sheet: many boxes on one picture, each with some of its surroundings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from rarebox.data.images import open_image
from rarebox.drawing import legible

SIDE, GAP, LINE = 176, 8, 16  # of a cell's picture, between cells, and of a caption's line
CAPTION_LINES = 2
MAX_CELLS = 1200  # which is a sheet of about 50 million pixels
CONTEXT = 1.4
OUTLINE = (255, 0, 128)


@dataclass(frozen=True, slots=True)
class Cell:
    """One box to show on a contact sheet."""

    path: Path
    box: Sequence[float]  # xyxy on the upright image
    caption: str  # of one or two lines


def contact_sheet(cells: Sequence[Cell]) -> Image.Image:
    """Return the cells in rows, in the order given. Each image is decoded once."""
    columns = max(1, min(len(cells), max(6, math.isqrt(len(cells)))))
    rows = max(1, math.ceil(len(cells) / columns))
    across, down = SIDE + GAP, SIDE + GAP + CAPTION_LINES * LINE
    sheet = Image.new("RGB", (columns * across + GAP, rows * down + GAP), "white")
    by_image: dict[Path, list[int]] = {}
    for index, cell in enumerate(cells):
        by_image.setdefault(cell.path, []).append(index)
    for path, indexes in by_image.items():
        image = open_image(path)
        for index in indexes:
            left, top = GAP + index % columns * across, GAP + index // columns * down
            sheet.paste(_picture(image, cells[index].box), (left, top))
            for number, line in enumerate(cells[index].caption.split("\n", CAPTION_LINES - 1)):
                sheet.paste(_caption(line), (left, top + SIDE + number * LINE))
    return sheet


def _picture(image: Image.Image, box: Sequence[float]) -> Image.Image:
    x0, y0, x1, y1 = map(float, box)
    side = math.ceil(max(CONTEXT * max(x1 - x0, y1 - y0), 32))
    left, top = round((x0 + x1 - side) / 2), round((y0 + y1 - side) / 2)
    scale, picture = SIDE / side, Image.new("RGB", (SIDE, SIDE), "lightgrey")
    seen = max(left, 0), max(top, 0), min(left + side, image.width), min(top + side, image.height)
    if seen[0] < seen[2] and seen[1] < seen[3]:
        size = math.ceil((seen[2] - seen[0]) * scale), math.ceil((seen[3] - seen[1]) * scale)
        picture.paste(image.resize(size, box=seen), (round((seen[0] - left) * scale), round((seen[1] - top) * scale)))
    xs, ys = sorted((x - left) * scale for x in (x0, x1)), sorted((y - top) * scale for y in (y0, y1))
    ImageDraw.Draw(picture).rectangle((xs[0], ys[0], xs[1], ys[1]), outline=OUTLINE, width=2)
    return picture


def _caption(line: str) -> Image.Image:
    text, font = legible(line)
    strip = Image.new("RGB", (SIDE, LINE), "white")
    ImageDraw.Draw(strip).text((0, 1), text, fill="black", font=ImageFont.truetype(font, LINE - 4))
    return strip
