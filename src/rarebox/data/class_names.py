"""One spelling for each class, across sources."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from rarebox.data.dataset import Problem
from rarebox.data.formats.raw import RawAnnotations


def tidy(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split()))


def class_key(name: str) -> str:
    """Return what two spellings of one class have in common. Single letters keep their case: K is not k."""
    name = tidy("".join(c for c in name if c.isprintable() or c.isspace()))
    return name.casefold() if len(name) > 1 else name


def resolve_names(names: Collection[str], classes: Collection[str]) -> dict[str, str]:
    """Map each name to its spelling in `classes`, ignoring case and spacing. A name that fits none maps to itself."""
    exact = set(names).intersection(classes)
    unclaimed = {class_key(name): name for name in classes if name not in exact}
    return {name: name if name in exact else unclaimed.get(class_key(name), name) for name in names}


def unify_names(readings: Sequence[RawAnnotations], known: Sequence[str]) -> list[Problem]:
    """Respell the readings' classes. A known spelling wins, and otherwise the first that has a box."""
    problems = []
    # Where one list numbers both `Pawn` and `pawn`, it tells them apart on purpose.
    apart = _told_apart(known)
    for reading in readings:
        if reading.format in ("coco", "yolo") and (keys := _told_apart(reading.names_in_use())):
            apart |= keys
            alike = ", ".join(repr(name) for name in reading.names_in_use() if class_key(name) in keys)
            message = f"{alike} differ only in case, and stay separate classes because they are numbered separately."
            problems.append(Problem("similar-classes", str(reading.file), message))

    def key(name: str) -> str:
        return tidy(name) if class_key(name) in apart else class_key(name)

    spellings = {key(name): name for name in known}
    first_written = dict(spellings)
    for reading in readings:
        for name, numbers in Counter(reading.names_in_use()).items():
            spelling = spellings.setdefault(key(name), tidy(name))
            if name != first_written.setdefault(key(name), name) or numbers > 1:
                message = f"{name!r} and {first_written[key(name)]!r} are read as one class, {spelling!r}."
                problems.append(Problem("merged-class", str(reading.file), message))
    for reading in readings:
        lost = [name for problem in reading.problems for name in problem.lost]
        _respell(reading, {name: spellings.setdefault(key(name), tidy(name)) for name in [*reading.names, *lost]})
    return problems


def _told_apart(names: Sequence[str]) -> set[str]:
    return {key for key, count in Counter(map(class_key, set(map(tidy, names)))).items() if count > 1}


def _respell(reading: RawAnnotations, new: dict[str, str]) -> None:
    names = list(dict.fromkeys(new[name] for name in reading.names))
    if names == reading.names and all(old == name for old, name in new.items()):
        return
    index_of = {name: index for index, name in enumerate(names)}
    indexes = np.array([index_of[new[name]] for name in reading.names], dtype=np.intp)
    reading.names, reading.boxes = names, replace(reading.boxes, label=indexes[reading.boxes.label])
    ids, reading.category_ids = reading.category_ids, {}
    for name, category_id in ids.items():
        reading.category_ids.setdefault(new[name], category_id)
    reading.frequencies = {new[name]: frequency for name, frequency in reading.frequencies.items()}
    reading.problems = [replace(p, lost=tuple(new[name] for name in p.lost)) for p in reading.problems]
    for entry in reading.entries:
        if entry.absent is not None:
            entry.absent = frozenset(new[name] for name in entry.absent)
            entry.not_exhaustive = frozenset(new[name] for name in entry.not_exhaustive)
