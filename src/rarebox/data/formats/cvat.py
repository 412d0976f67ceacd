"""CVAT XML 1.1, for images and for video frames."""

import json
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement

from rarebox.data.dataset import Sample
from rarebox.data.formats import statements
from rarebox.data.formats.raw import AnnotationBuilder, RawAnnotations
from rarebox.data.formats.shapes import Shape, add_shapes, extent, rotated_box, rotated_ellipse
from rarebox.errors import RareboxError
from rarebox.files.parsing import add_children, as_flag, as_name, as_number, as_size, decimal, xml_text

CORNERS = ("xtl", "ytl", "xbr", "ybr")
OPEN_SHAPES = ("polyline", "points", "skeleton", "cuboid")
LABELS_FILE = "cvat-labels.json"
TAG_ATTRIBUTES = {"class": ("text", ""), "complete": ("checkbox", "false"), "proposed": ("text", "")}  # type, default


def recognises(root: Element) -> bool:
    """Return whether an XML document is CVAT's."""
    return root.tag == "annotations" and any(child.tag in ("image", "track", "meta") for child in root)


def subsets(root: Element) -> set[str]:
    """Return the names of a project's subsets, such as Train and Test."""
    return {element.get("subset", "") for element in root if element.tag in ("image", "track")}


def read(path: Path, root: Element, chosen_subsets: Collection[str] | None = None) -> RawAnnotations:
    """Read the images and tracks of the chosen subsets, or of all."""
    builder = AnnotationBuilder("cvat", path)
    for image in [*root.findall("image"), *_frames(path, root)]:
        name, subset = image.get("name"), image.get("subset", "")
        if chosen_subsets is not None and subset not in chosen_subsets:
            continue
        if not name:
            raise RareboxError(f"{path}: an <image> has no `name`. Give it its file's name.")
        where = f"{path}: {name}"
        size = as_size(image.get("width"), image.get("height"), where)
        tags = [_attributes(tag) for tag in image.findall("tag") if tag.get("label") == statements.TAG_LABEL]
        builder.add_image(path, [f"{subset}/{name}" if subset else "", name], size, statements.parse(tags, where))
        add_shapes(builder, _shapes(builder, image, where))
    raw = builder.finish()
    # The export for video has tracks and no tags.
    if root.find("image") is None and statements.TAG_LABEL in (name.text for name in root.iterfind("meta//label/name")):
        raw.mark_statements_lost()
    return raw


def _attributes(element: Element) -> dict[str | None, str | None]:
    return {attribute.get("name"): attribute.text for attribute in element.findall("attribute")}


def _frames(path: Path, root: Element) -> list[Element]:
    """Regroup the shapes of tracks by frame, under the names that CVAT gives exported frames."""

    def size_in(holder: Element) -> dict[str, str]:
        return {side: holder.findtext(f".//original_size/{side}") or "" for side in ("width", "height")}

    sizes = {task.findtext("id"): size_in(task) for task in root.iterfind("meta//task")}
    only_size = size_in(root) if len(sizes) < 2 else {}
    frames: dict[tuple[str, str, int], Element] = {}
    for track in root.findall("track"):
        subset, task = track.get("subset", ""), track.get("task_id", "")
        for shape in track:
            if not as_flag(shape.get("outside")):
                number = int(as_number(shape.get("frame"), path, "a track's `frame`"))
                frame = Element("image", sizes.get(task, only_size), name=f"frame_{number:06d}", subset=subset)
                shape.set("label", track.get("label", ""))
                frames.setdefault((subset, task, number), frame).append(shape)
    return [frames[key] for key in sorted(frames)]


def _shapes(builder: AnnotationBuilder, image: Element, where: str) -> Iterator[Shape]:
    for element in image:
        if as_flag(element.get("outside")):
            continue
        if element.tag in OPEN_SHAPES:
            builder.skip_shape(as_name(element.get("label"), where), element.tag)
        elif element.tag != "tag":
            flags = {name: as_flag(text) for name, text in _attributes(element).items()}
            group = element.get("group_id") if element.tag != "box" and element.get("group_id") != "0" else None
            name, xyxy = as_name(element.get("label"), where), _box(element, where)
            yield Shape(name, xyxy, flags.get("iscrowd", False), flags.get("difficult", False), group)


def _box(element: Element, where: str) -> tuple[float, ...]:
    def numbers(*keys: str) -> list[float]:
        return [as_number(element.get(key), where, f"`{key}` of a <{element.tag}>") for key in keys]

    angle = math.radians(as_number(element.get("rotation") or 0, where, "`rotation`"))
    if element.tag == "box":
        return rotated_box(numbers(*CORNERS), angle)
    if element.tag == "ellipse":
        x, y, rx, ry = numbers("cx", "cy", "rx", "ry")
        return rotated_ellipse(x, y, rx, ry, angle)
    if element.tag == "mask":
        left, top, width, height = numbers("left", "top", "width", "height")
        return left, top, left + width, top + height
    points = [point.split(",") for point in element.get("points", "").split(";")]
    if element.tag != "polygon" or any(len(point) != 2 for point in points):
        raise RareboxError(f"{where}: a <{element.tag}> is not a box, ellipse, mask or polygon of `x,y;x,y;...`.")
    return extent([as_number(value, where, "a polygon's coordinate") for point in points for value in point])


def _label_specs(classes: Sequence[str]) -> list[dict[str, Any]]:
    """Return the labels in the form that CVAT's "Raw" label editor takes."""
    attributes = [
        {"name": name, "mutable": False, "input_type": kind, "default_value": default, "values": [default]}
        for name, (kind, default) in TAG_ATTRIBUTES.items()
    ]
    tag = {"name": statements.TAG_LABEL, "type": "tag", "attributes": attributes}
    return [*({"name": name, "type": "any", "attributes": []} for name in classes), tag]


def _meta(label_specs: list[dict[str, Any]]) -> Element:
    meta = Element("meta")
    labels = SubElement(SubElement(meta, "task"), "labels")
    for spec in label_specs:
        label = SubElement(labels, "label")
        add_children(label, name=spec["name"], type=spec["type"])
        attributes = SubElement(label, "attributes")
        for attribute in spec["attributes"]:
            add_children(SubElement(attributes, "attribute"), **attribute | {"values": attribute["default_value"]})
    return meta


def write(path: Path, samples: Iterable[Sample], classes: Sequence[str]) -> None:
    """Write samples as CVAT for images 1.1, and beside it the labels that a task needs in order to import them."""
    specs = _label_specs(classes)
    meta = _meta(specs)
    path.with_name(LABELS_FILE).write_text(json.dumps(specs, indent=2), encoding="utf-8")
    with path.open("w", encoding="utf-8") as stream:
        stream.write(f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n{xml_text(meta)}')
        for number, sample in enumerate(samples):
            width, height = map(str, sample.size_wh)
            image = Element("image", id=str(number), name=sample.name, width=width, height=height)
            for name, box, crowd, difficult in sample.objects():
                corners = dict(zip(CORNERS, map(decimal, box), strict=True))
                element = SubElement(image, "box", {"label": name, "occluded": "0", **corners, "z_order": "0"})
                for flag in ["iscrowd"] * crowd + ["difficult"] * difficult:
                    SubElement(element, "attribute", name=flag).text = "true"
            for row in statements.as_text(statements.rows_of(sample)):
                tag = SubElement(image, "tag", label=statements.TAG_LABEL)
                for key, text in row.items():
                    SubElement(tag, "attribute", name=key).text = text
            stream.write(xml_text(image))
        stream.write("</annotations>\n")
