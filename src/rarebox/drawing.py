"""Boxes and their captions on an image, in proportion to its size."""

import colorsys
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import chain
from operator import itemgetter
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]
Rectangle = tuple[int, int, int, int]
DrawnBox = tuple[Sequence[float], str, Colour]  # xyxy, a caption (a tab divides name from score) and a colour

MAX_CAPTION_LENGTH = 40
HUE_STEP = 0.618034  # the golden ratio


def class_colour(position: int) -> Colour:
    """Return the colour of a class index. Neighbours get distant hues, and adding classes changes no colour."""
    saturation, value = ((0.85, 1.0), (0.9, 0.75), (0.5, 1.0))[position // 5 % 3]
    red, green, blue = colorsys.hsv_to_rgb((0.55 + position * HUE_STEP) % 1, saturation, value)
    return round(255 * red), round(255 * green), round(255 * blue)


@cache
def legible(text: str) -> tuple[str, str]:
    """Return a short, one-line form of the text and a font file that has all its characters.

    Characters that no installed font has are spelled as escapes, since empty squares would make all names look alike.
    """
    from matplotlib import get_data_path
    from matplotlib.ft2font import FT2Font

    text = "".join(c if c.isprintable() else " " for c in text)
    if len(text) > MAX_CAPTION_LENGTH:
        text = text[: MAX_CAPTION_LENGTH - 1] + "…"
    default = str(Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))
    if text.isascii():
        return text, default

    from matplotlib.font_manager import fontManager

    # Matplotlib's Last Resort font claims every character, and draws each as a square.
    upright = (f for f in fontManager.ttflist if f.style == "normal" and not f.name.startswith("Last Resort"))
    for file in chain([default], (font.fname for font in upright if Path(font.fname).exists())):
        if all(map(FT2Font(file).get_char_index, map(ord, text))):
            return text, file
    has = FT2Font(default).get_char_index
    return "".join(c if has(ord(c)) else ascii(c)[1:-1] for c in text), default


@lru_cache(maxsize=4096)
def _text_mask(text: str, size: int) -> Image.Image:
    """Return a mask of the text. Names and scores recur, and setting type is most of the cost of drawing."""
    text, file = legible(text)
    font = ImageFont.truetype(file, size)
    margin = max(2, size // 5)
    mask = Image.new("L", (round(font.getlength(text)) + 2 * margin, round(1.3 * size)))
    ImageDraw.Draw(mask).text((margin, size), text, fill=255, font=font, anchor="ls")
    return mask


def _overlap(one: Rectangle, other: Rectangle) -> bool:
    return one[0] < other[2] and other[0] < one[2] and one[1] < other[3] and other[1] < one[3]


def _caption_places(box: Sequence[float], size_wh: tuple[int, int], within_wh: tuple[int, int]) -> Iterator[Rectangle]:
    """Yield the places above the box and below it, moved into the image."""
    width, height = size_wh
    left = max(0, min(int(box[0]), within_wh[0] - width))
    for wanted in (int(box[1]) - height, int(box[3])):
        top = max(0, min(wanted, within_wh[1] - height))
        yield left, top, left + width, top + height


def draw_boxes(image: Image.Image, boxes: Sequence[DrawnBox], *, text_size: int | None = None) -> Image.Image:
    """Return an RGB copy of the image with the boxes on it, the earlier over the later.

    A caption that would cover an earlier one is left out, unless it is the first to explain its colour.
    """
    canvas = image.convert("RGB")
    size = text_size or max(11, round((canvas.width * canvas.height) ** 0.5 / 48))
    pen = ImageDraw.Draw(canvas)
    for (x0, y0, x1, y1), _, colour in reversed(boxes):
        pen.rectangle((x0, y0, max(x0, x1), max(y0, y1)), outline=colour, width=max(2, round(size / 6)))
    taken: list[Rectangle] = []
    explained = set()
    for box, caption, colour in filter(itemgetter(1), boxes):
        # Part by part, so that a name is set once however many scores follow it.
        parts = [_text_mask(part, size) for part in caption.split("\t")]
        places = list(_caption_places(box, (sum(part.width for part in parts), parts[0].height), canvas.size))
        free = [place for place in places if not any(_overlap(place, other) for other in taken)]
        if not free and colour in explained:
            continue
        taken.append((free or places)[0])
        explained.add(colour)
        canvas.paste(colour, taken[-1])
        left, top = taken[-1][:2]
        is_light = 0.3 * colour[0] + 0.59 * colour[1] + 0.11 * colour[2] > 135
        for part in parts:
            canvas.paste("black" if is_light else "white", (left, top), part)
            left += part.width
    return canvas
