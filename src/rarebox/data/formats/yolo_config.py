"""The files that name YOLO's classes and splits: data.yaml, classes.txt, obj.names, obj.data and notes.json."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path
from typing import Any

import yaml

from rarebox.data.class_names import class_key
from rarebox.data.splits import SPLIT_WORDS, split_of_folder
from rarebox.data.walk import listing
from rarebox.errors import RareboxError
from rarebox.files.limits import MAX_TEXT_BYTES
from rarebox.files.parsing import as_name, as_number, as_records, brief, read_bytes, read_json, read_lines, read_yaml

NAME_LISTS = ("classes.txt", "_classes.txt", "_darknet.labels", "labels.txt", "names.txt")
LABEL_STUDIO_NOTES = "notes.json"
MAX_CLASSES = 100_000


@dataclass(frozen=True)
class YoloConfig:
    """The class names and splits that one configuration file gives."""

    file: Path
    names: dict[int, str]
    places: list[tuple[str, Path]] = field(default_factory=list)  # a split, and its folder or list
    missing: list[str] = field(default_factory=list)  # the entries, as `key: path`, whose path is not found
    keypoint_values: int = 0
    is_named: bool = True  # false where only `nc` is given, and the classes are called by their numbers


def may_be_config(name: str) -> bool:
    """Return whether a file's name is one that YOLO configurations and class lists have."""
    name = name.lower()
    return name in (*NAME_LISTS, LABEL_STUDIO_NOTES) or name.endswith((".yaml", ".yml", ".names", ".data"))


def read_config(path: Path) -> YoloConfig | None:
    """Return what a file says, or None if it names no classes."""
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml", ".data"):
        content = read_bytes(path, MAX_TEXT_BYTES) if path.stat().st_size <= MAX_TEXT_BYTES else b""
        if not re.search(rb"names|\bnc\b", content.replace(b"\0", b"")):
            return None
        if suffix != ".data":
            return _from_settings(path, read_yaml(path))
        pairs = (line.partition("=") for line in read_lines(path))
        return _from_settings(path, {key.strip(): value.strip() for key, _, value in pairs})
    names = _noted_names(path) if suffix == ".json" else _listed_names(path)
    return YoloConfig(path, names) if names else None


def config_in(folder: Path) -> YoloConfig | None:
    """Return what the configurations in one folder say together."""
    paths = [folder / name for name in sorted(listing(str(folder)).files) if may_be_config(name)]
    configs = [config for path in paths if path.is_file() and (config := read_config(path))]
    # Label Studio's rows use the ids in notes.json. Its classes.txt has the same names, but may have another order.
    noted = [set(config.names.values()) for config in configs if config.file.name.lower() == LABEL_STUDIO_NOTES]
    return combine([c for c in configs if c.file.name != "classes.txt" or set(c.names.values()) not in noted])


def combine(configs: Sequence[YoloConfig]) -> YoloConfig | None:
    """Return one configuration from several for the same labels, which must give each number the same name."""
    named = [config for config in configs if config.is_named] or configs
    for first, second in combinations(named, 2):
        for index in sorted(first.names.keys() & second.names.keys()):
            if class_key(first.names[index]) != class_key(second.names[index]):
                raise RareboxError(
                    f"{first.file} and {second.file} number the classes differently: {index} is "
                    f"{first.names[index]!r} in one and {second.names[index]!r} in the other. "
                    "Remove the wrong one, or give the right one as the data."
                )
    if not configs:
        return None
    names = {index: name for config in reversed(named) for index, name in config.names.items()}
    fullest = max(configs, key=lambda config: (len(config.places) + len(config.missing), config.keypoint_values))
    return replace(fullest, names=names, is_named=named[0].is_named)


def _noted_names(path: Path) -> dict[int, str]:
    notes = read_json(path)
    if not isinstance(notes, dict) or "images" in notes:
        return {}
    categories = as_records(notes.get("categories") or [], path, "categories")
    return {int(as_number(c.get("id"), path, "a category's `id`")): as_name(c.get("name"), path) for c in categories}


def _listed_names(path: Path) -> dict[int, str]:
    lines = read_lines(path)
    while lines and not lines[-1]:
        lines.pop()
    if "" in lines:
        raise RareboxError(f"{path}:{lines.index('') + 1}: a blank line leaves the class numbers in doubt. Remove it.")
    return dict(enumerate(lines))


def _from_settings(path: Path, settings: Any) -> YoloConfig | None:
    if not isinstance(settings, dict):
        return None
    if "names" in settings:
        names = _names(path, settings["names"])
    else:  # a network's configuration has `nc` too, but no splits
        count = as_number(settings.get("nc", 0), path, "`nc`") if settings.keys() & SPLIT_WORDS else 0
        names = {index: str(index) for index in range(min(int(count), MAX_CLASSES))}
    if not names:
        return None
    base = settings.get("path")
    bases = [found] if isinstance(base, str) and base and (found := _resolve([path.parent], base)) else []
    entries = [
        (key, place, _resolve([*bases, path.parent], place))
        for key, value in settings.items()
        if key in SPLIT_WORDS
        for place in (value if isinstance(value, list) else [value])
        if isinstance(place, str) and place not in ("", "null", "~")
    ]
    places = [(SPLIT_WORDS[key], found) for key, _, found in entries if found]
    missing = [f"{key}: {place}" for key, place, found in entries if not found]
    # Trainers insist on a `val`, so data that is not split gives its one folder twice.
    places = [(p, at) for p, at in places if p == "train" or ("train", at) not in places or _is_named_split(path, at)]
    shape = settings.get("kpt_shape")
    sides = [int(as_number(side, path, "`kpt_shape`")) for side in shape] if isinstance(shape, list) else [0]
    return YoloConfig(path, names, places, missing, math.prod(sides), "names" in settings)


def _is_named_split(config: Path, place: Path) -> bool:
    return bool(split_of_folder(place.as_posix().removeprefix(config.parent.as_posix())))


def _names(path: Path, names: Any) -> dict[int, str]:
    if not names and path.suffix.lower() != ".data":
        raise RareboxError(f"{path}: `names` is empty. Indent the lines of the classes under it, or write [cat, dog].")
    if isinstance(names, list):
        return {index: as_name(name, path) for index, name in enumerate(names)}
    if isinstance(names, dict):
        return {int(as_number(key, path, "a key of `names`")): as_name(name, path) for key, name in names.items()}
    if (file := _resolve([path.parent], names)) and file.is_file():
        return _listed_names(file)
    if path.suffix.lower() == ".data":  # its list may be beside it under another name
        return {}
    raise RareboxError(f"{path}: `names` is {brief(names)}, where a list such as [cat, dog] is expected.")


def _resolve(bases: list[Path], written: str) -> Path | None:
    """Find a path that may have been written on another computer, or from another folder."""
    written = written.replace("\\", "/")
    steps = [step for step in written.split("/") if step not in ("", ".", "..")]
    # A tail keeps the folder that names its split, or a missing test/images would be found as images.
    last = max((start for start, step in enumerate(steps) if split_of_folder(step)), default=len(steps) - 1)
    tails = ["/".join(steps[start:]) for start in range(last + 1)]
    # What is inside the folder goes first: Roboflow writes ../train/images for ./train/images.
    ahead = len(steps) - 1 if written.startswith("/") else 1
    order = [*tails[:ahead], written, *tails[ahead:]]
    for candidate in (base / tail for tail in order for base in bases):
        with suppress(OSError, ValueError):
            if candidate.exists():
                return candidate.parent.resolve() / candidate.name if candidate.name != ".." else candidate.resolve()
    return None


def write(folder: Path, names: Sequence[str]) -> None:
    """Write data.yaml for trainers and classes.txt for labelling tools."""
    settings = {"train": "images", "val": "images", "nc": len(names), "names": list(names)}
    (folder / "data.yaml").write_text(yaml.safe_dump(settings, allow_unicode=True, sort_keys=False), encoding="utf-8")
    (folder / "classes.txt").write_text("".join(f"{name}\n" for name in names), encoding="utf-8")
