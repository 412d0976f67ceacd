"""Pascal VOC XML. Coordinates are taken as written, as labelImg, CVAT and Roboflow's converters take them."""

import math
import re
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

from rarebox.data.dataset import Sample
from rarebox.data.formats import statements
from rarebox.data.formats.raw import AnnotationBuilder
from rarebox.data.formats.shapes import Xyxy, around, extent, rotated_box
from rarebox.errors import RareboxError
from rarebox.files.parsing import add_children, as_flag, as_name, as_number, as_size, decimal, xml_text

CORNERS = ("xmin", "ymin", "xmax", "ymax")


def recognises(root: Element) -> bool:
    """Return whether an XML document is Pascal VOC's."""
    return root.tag.lower() == "annotation"


def read_into(builder: AnnotationBuilder, path: Path, root: Element) -> None:
    """Add one VOC file's image and objects to the builder."""
    size = as_size(root.findtext("size/width"), root.findtext("size/height"), path)
    size = size or as_size(root.findtext("imagesize/ncols"), root.findtext("imagesize/nrows"), path)
    stated = statements.parse([element.attrib for element in root.findall(statements.KEY)], path)
    builder.add_image(path, [(root.findtext("filename") or "").strip(), path.stem], size, stated)
    objects = list(root.iter("object"))
    if not objects and next(root.iter("bndbox"), None) is not None:
        raise RareboxError(f"{path}: has a <bndbox> that is in no <object>, which is not Pascal VOC.")
    for number, element in enumerate(objects, 1):
        where = f"{path}: object {number}"
        marks = _marks(element)
        if as_flag(marks.get("deleted")) or as_flag(marks.get("outside")):
            continue
        name = as_name(element.findtext("name"), where).strip()
        angle = math.radians(as_number(marks.get("rotation") or 0, where, "`rotation`"))
        crowd, difficult = as_flag(marks.get("iscrowd")), as_flag(marks.get("difficult"))
        for xyxy in _boxes(element, where):
            builder.add_box(name, rotated_box(xyxy, angle), crowd, difficult)


def _marks(element: Element) -> dict[str | None, str | None]:
    """Return an object's fields, with the attributes that CVAT writes as elements or as the text `name=value, ...`."""
    marks = {attribute.findtext("name"): attribute.findtext("value") for attribute in element.iterfind("attributes/*")}
    marks.update(re.findall(r"(\w+)=([^,]*)", element.findtext("attributes") or ""))
    return marks | {tag: element.findtext(tag) for tag in ("deleted", "iscrowd", "difficult") if element.findtext(tag)}


def _boxes(element: Element, where: str) -> list[Xyxy]:
    def numbers(parent: Element, tags: tuple[str, ...]) -> list[float]:
        return [as_number(parent.findtext(tag), where, f"<{tag}>") for tag in tags]

    # Only direct children count, since a <part> has a <bndbox> of its own.
    if boxes := [numbers(box, CORNERS) for box in element.findall("bndbox")]:
        return [(x0, y0, x1, y1) for x0, y0, x1, y1 in boxes]
    if (rotated := element.find("robndbox")) is not None:
        x, y, width, height, radians = numbers(rotated, ("cx", "cy", "w", "h", "angle"))
        return [rotated_box(around(x, y, abs(width) / 2, abs(height) / 2), radians)]
    if points := element.findall("polygon/pt"):
        return [extent([value for point in points for value in numbers(point, ("x", "y"))])]
    raise RareboxError(f"{where} has no <bndbox>. Give it one, or remove it.")


def write(path: Path, sample: Sample) -> None:
    """Write one image's boxes as a VOC file."""
    root = Element("annotation")
    add_children(root, folder=path.parent.name, filename=sample.name)
    add_children(SubElement(root, "size"), width=sample.size_wh[0], height=sample.size_wh[1], depth=3)
    for name, box, crowd, difficult in sample.objects():
        element = SubElement(root, "object")
        add_children(element, name=name, pose="Unspecified", truncated=0, difficult=int(difficult))
        if crowd:
            add_children(element, iscrowd=1)
        add_children(SubElement(element, "bndbox"), **dict(zip(CORNERS, map(decimal, box), strict=True)))
    for row in statements.as_text(statements.rows_of(sample)):
        SubElement(root, statements.KEY, row)
    path.write_text(xml_text(root), encoding="utf-8")
