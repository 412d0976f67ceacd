"""CSV files with a header and one box a row, in pixels. The header's names say what each column is."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rarebox.data.formats.raw import AnnotationBuilder, RawAnnotations
from rarebox.data.formats.shapes import Xyxy, around
from rarebox.errors import RareboxError
from rarebox.files.parsing import as_flag, as_name, as_number, as_size, read_text

SUFFIXES = (".csv", ".tsv")
EXAMPLE_HEADER = "filename,class,xmin,ymin,xmax,ymax"
MAX_TITLE_LINES = 10
# Each column's names, best first, in lower case and without separators or a leading `bbox` or `box`.
COLUMNS = {
    "image": "filename imagename imagepath filepath imagefile imgname imgpath image file path img imageid",
    "class": "classname labelname categoryname class label category name classid categoryid",
    "x0": "xmin minx xtl left x0 x",
    "y0": "ymin miny ytl top y0 y",
    "x1": "xmax maxx xbr right",
    "y1": "ymax maxy ybr bottom",
    "cx": "xcenter xcentre centerx centrex cx xc",
    "cy": "ycenter ycentre centery centrey cy yc",
    "width": "w width",
    "height": "h height",
    "image_width": "imagewidth imgwidth",
    "image_height": "imageheight imgheight",
    "crowd": "iscrowd isgroupof",
    "difficult": "difficult",
    "score": "score confidence conf",
}
_BOX_FORMS: dict[tuple[str, ...], Callable[[float, float, float, float], Xyxy]] = {
    ("x0", "y0", "x1", "y1"): lambda x0, y0, x1, y1: (x0, y0, x1, y1),
    ("cx", "cy", "width", "height"): lambda x, y, width, height: around(x, y, width / 2, height / 2),
    ("x0", "y0", "width", "height"): lambda x, y, width, height: (x, y, x + width, y + height),
}


@dataclass(frozen=True)
class Header:
    """Where a CSV file's header is, and which column holds each field of `COLUMNS`."""

    line: int
    delimiter: str
    columns: dict[str, int]
    box_fields: tuple[str, ...]


def find_header(lines: Sequence[str]) -> Header | None:
    """Return the first of a file's first lines that names the four columns of a box, if there is one."""
    for number, line in enumerate(lines[: MAX_TITLE_LINES + 1], 1):
        for delimiter in ",;\t":
            columns = _columns(line.split(delimiter))
            if fields := next((fields for fields in _BOX_FORMS if columns.keys() >= set(fields)), None):
                return Header(number, delimiter, columns, fields)
    return None


def _columns(cells: list[str]) -> dict[str, int]:
    names = [re.sub(r"[\W_]|\(px\)", "", cell.lower()) for cell in cells]
    of_box = {re.sub("^b?box", "", name): index for index, name in enumerate(names) if re.match("b?box", name)}
    index_of = {name: index for index, name in enumerate(names)} | of_box
    if index_of.keys() >= {"x1", "y1"}:  # the far corner after x0, and the near one otherwise
        corners = ("x0", "y0", "x1", "y1") if "x0" in index_of else ("x1", "y1", "x2", "y2")
        pairs = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
        index_of |= {new: index_of[old] for new, old in pairs if old in index_of}
    known = {field: [index_of[n] for n in synonyms.split() if n in index_of] for field, synonyms in COLUMNS.items()}
    return {field: indices[0] for field, indices in known.items() if indices}


def read(path: Path) -> RawAnnotations | None:
    """Read a file's boxes. None if it has scores, and so holds a model's detections and not labels."""
    text = read_text(path)
    header = find_header(text.splitlines())
    if header is None or not header.columns.keys() >= {"image", "class"}:
        missing = "the box" if header is None else "the class" if "image" in header.columns else "the image"
        raise RareboxError(f"{path}: has no column for {missing}. It needs a header such as `{EXAMPLE_HEADER}`.")
    builder, by_image = AnnotationBuilder("csv", path), _rows_by_image(path, text, header)
    if any(row.get("score") and not as_flag(row["score"]) for rows in by_image.values() for row in rows):
        return None
    for image, rows in by_image.items():
        # A row with no box lists an image that has no objects.
        boxed = [row for row in rows if any(row[field] for field in header.box_fields)]
        boxes = [_box(row, header) for row in boxed]
        builder.add_image(path, [image], _image_size((boxed or rows)[0], header, boxes))
        for row, xyxy in zip(boxed, boxes, strict=True):
            flags = as_flag(row.get("crowd")), as_flag(row.get("difficult"))
            builder.add_box(as_name(row["class"], row["where"]), xyxy, *flags)
    return builder.finish()


def _rows_by_image(path: Path, text: str, header: Header) -> dict[str, list[dict[str, str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=header.delimiter, skipinitialspace=True)
    by_image: dict[str, list[dict[str, str]]] = {}
    try:
        for cells in reader:
            if reader.line_num <= header.line:
                titles = cells
            elif "".join(cells).strip() and cells != titles:  # joined files repeat the header
                where = f"{path}:{reader.line_num}"
                if "".join(cells[len(titles) :]).strip():
                    raise RareboxError(f"{where}: has more cells than the header. Put text with commas in quotes.")
                row = {field: "".join(cells[at : at + 1]).strip() for field, at in header.columns.items()}
                if not row["image"]:
                    raise RareboxError(f"{where}: names no image. Each row needs its image's file name.")
                by_image.setdefault(row["image"], []).append(row | {"where": where})
    except csv.Error as error:
        raise RareboxError(f"{path}:{reader.line_num}: is not valid CSV: {error}.") from error
    return by_image


def _box(row: dict[str, str], header: Header) -> Xyxy:
    def number(field: str) -> float:
        text = row[field]
        # A comma is a decimal one, except that 1,234 could be either unless semicolons show a European locale.
        if header.delimiter == ";" or not re.fullmatch(r"[1-9]\d?,\d{3}", text):
            text = text.replace(",", ".")
        return as_number(text or None, row["where"], f"the box's {field}")

    return _BOX_FORMS[header.box_fields](*map(number, header.box_fields))


def _image_size(row: dict[str, str], header: Header, boxes: list[Xyxy]) -> tuple[int, int] | None:
    if "image_width" in row or "width" in header.box_fields:
        return as_size(row.get("image_width"), row.get("image_height"), row["where"])
    # Beside two corners, `width` is the image's in TensorFlow's layout, and the box's in some others.
    size = as_size(row.get("width", "").replace(",", "."), row.get("height", "").replace(",", "."), row["where"])
    is_of_box = size and boxes and abs(size[0] - (boxes[0][2] - boxes[0][0])) <= 1.5
    return None if is_of_box else size
