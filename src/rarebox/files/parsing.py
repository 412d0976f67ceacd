"""Files as text, JSON, XML or YAML, and the values in them. Every failure is an error that names the file."""

import gzip
import json
import math
import re
import reprlib
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, SubElement, indent, tostring

import yaml
from defusedxml import DefusedXmlException, ElementTree

from rarebox.errors import RareboxError
from rarebox.files.limits import MAX_JSON_BYTES, MAX_TEXT_BYTES, MAX_XML_BYTES, MAX_YAML_BYTES, MEGABYTE


def require_within(path: Path, size: int, limit: int) -> None:
    """Refuse a file whose size in bytes is over the limit."""
    if size > limit:
        raise RareboxError(f"{path}: is over the limit of {limit // MEGABYTE:,} MB for a file of its kind.")


def read_bytes(path: Path, limit: int) -> bytes:
    """Return a file's content, unpacked if it is a .gz file."""
    try:
        require_within(path, path.stat().st_size, limit)
        if path.suffix.lower() != ".gz":
            return path.read_bytes()
        with gzip.open(path) as stream:
            content = stream.read(limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise RareboxError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}.") from error
    require_within(path, len(content), limit)
    return content


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """Return a UTF-8 file's text, without a byte order mark."""
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RareboxError(f"{path}: is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error


def read_lines(path: Path) -> list[str]:
    """Return every line without the white space around it, blank ones too, so that line numbers hold."""
    return [line.strip() for line in read_text(path).splitlines()]


def _too_deep(path: Path) -> RareboxError:
    return RareboxError(f"{path}: is nested too deeply. The limit is under {sys.getrecursionlimit():,} levels.")


def read_json(path: Path, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Parse a JSON file. `object_hook` is as in `json.loads`."""
    try:
        return json.loads(read_bytes(path, MAX_JSON_BYTES), object_hook=object_hook)
    except RecursionError as error:
        raise _too_deep(path) from error
    except UnicodeDecodeError as error:
        raise RareboxError(f"{path}: is not JSON in UTF-8 (byte {error.start}). Save it as UTF-8.") from error
    except ValueError as error:
        raise RareboxError(f"{path}: is not valid JSON: {error}.") from error


def read_xml(path: Path) -> Element:
    """Parse an XML file, refusing entities and dropping namespaces."""
    try:
        root = ElementTree.fromstring(read_bytes(path, MAX_XML_BYTES).lstrip())
    except DefusedXmlException as error:
        raise RareboxError(f"{path}: declares XML entities, and the limit is none. Write their text out.") from error
    except (ParseError, ValueError, LookupError) as error:
        raise RareboxError(f"{path}: is not valid XML in UTF-8 or its declared encoding: {error}.") from error
    if root.tag.startswith("{"):
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2]
    return root


def read_yaml(path: Path) -> Any:
    """Parse a YAML file into strings, lists and dictionaries."""
    try:
        # BaseLoader builds only strings, lists and mappings, so that a class called `no` or `007` stays text.
        return yaml.load(read_text(path, MAX_YAML_BYTES), yaml.BaseLoader)
    except RecursionError as error:
        raise _too_deep(path) from error
    except (yaml.YAMLError, ValueError) as error:
        raise RareboxError(f"{path}: is not valid YAML: {' '.join(str(error).split())}") from error


def brief(value: object) -> str:
    """Return a value from a file in a form short enough for a message."""
    return reprlib.repr(value)


def as_number(value: Any, where: object, what: str) -> float:
    """Return a finite number, or raise an error that says `where` and `what`."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        found = "missing" if value is None else brief(value)
        raise RareboxError(f"{where}: {what} is {found}, where a number such as 12.5 is expected.")
    return number


def as_size(width: Any, height: Any, where: object) -> tuple[int, int] | None:
    """Return a declared image size, or None where it is zero or missing."""
    if type(width) is not int or type(height) is not int:
        width, height = (
            round(as_number(side.strip() or 0 if isinstance(side, str) else side or 0, where, "the image's size"))
            for side in (width, height)
        )
    if max(width, height) > sys.maxsize:
        raise RareboxError(f"{where}: the image's size is {brief((width, height))}, which no image has.")
    return (width, height) if width > 0 and height > 0 else None


def as_flag(value: object) -> bool:
    """Return whether a value is 1, true or yes."""
    return str(value).strip().lower() in {"1", "1.0", "true", "yes"}


def as_name(value: object, where: object) -> str:
    """Return a class name. A number is a fair name, and nothing else but text is."""
    if not isinstance(value, str | int | float) or not str(value).strip():
        raise RareboxError(f"{where}: a class's name is {'missing' if value is None else brief(value)}. Give it one.")
    return str(value)


def as_records(value: object, where: object, what: str) -> list[dict[str, Any]]:
    """Return a value that must be a list of JSON objects."""
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise RareboxError(f"{where}: `{what}` should be a list of objects, but is {brief(value)}.")
    return value


def decimal(value: float) -> str:
    """Return a coordinate to a ten-thousandth of a pixel, and a whole number without a point."""
    return f"{value:.4f}".rstrip("0").rstrip(".")


def add_children(parent: Element, **values: object) -> None:
    """Give an XML element one child for each keyword, with the value as its text."""
    for tag, value in values.items():
        SubElement(parent, tag).text = str(value)


def xml_text(element: Element) -> str:
    """Return an element as indented XML, refusing characters that XML cannot hold."""
    indent(element)
    text = tostring(element, encoding="unicode")
    if forbidden := re.search('[^<>"]*[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff][^<>"]*', text):
        raise RareboxError(f"{forbidden[0]!r} has a character that XML cannot hold. Choose another format.")
    return text + "\n"
