"""One spelling for each class, across sources."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from rarebox.data.dataset import Problem
from rarebox.data.formats.raw import RawAnnotations


def normalise_name(name: str) -> str:
    """Return a name in Unicode's composed form, with single spaces."""
    return unicodedata.normalize("NFC", " ".join(name.split()))


def class_key(name: str) -> str:
    """Return what two spellings of one class have in common. Single letters keep their case: K is not k."""
    name = normalise_name("".join(c for c in name if c.isprintable() or c.isspace()))
    return name.casefold() if len(name) > 1 else name


def resolve_names(names: Collection[str], classes: Collection[str]) -> dict[str, str]:
    """Map each name to its spelling in `classes`, ignoring case and spacing. A name that fits none maps to itself."""
    exact = set(names).intersection(classes)
    unclaimed = {class_key(name): name for name in classes if name not in exact}
    return {name: name if name in exact else unclaimed.get(class_key(name), name) for name in names}


def unify_names(raws: Sequence[RawAnnotations], known: Sequence[str]) -> list[Problem]:
    """Give each class one spelling, in place. A known spelling wins, and otherwise the first that has a box."""
    problems = []
    # Where one list numbers both `Pawn` and `pawn`, it tells them apart on purpose.
    apart = _case_collisions(known)
    for raw in raws:
        if raw.format in ("coco", "yolo") and (keys := _case_collisions(raw.names_in_use())):
            apart |= keys
            alike = ", ".join(repr(name) for name in raw.names_in_use() if class_key(name) in keys)
            message = f"{alike} differ only in case, and stay separate classes because they are numbered separately."
            problems.append(Problem("similar-classes", str(raw.file), message))

    def key(name: str) -> str:
        return normalise_name(name) if class_key(name) in apart else class_key(name)

    spellings = {key(name): name for name in known}
    first_written = dict(spellings)
    for raw in raws:
        for name, numbers in Counter(raw.names_in_use()).items():
            spelling = spellings.setdefault(key(name), normalise_name(name))
            if name != first_written.setdefault(key(name), name) or numbers > 1:
                message = f"{name!r} and {first_written[key(name)]!r} are read as one class, {spelling!r}."
                problems.append(Problem("merged-class", str(raw.file), message))
    for raw in raws:
        lost = [name for problem in raw.problems for name in problem.lost]
        _respell(raw, {name: spellings.setdefault(key(name), normalise_name(name)) for name in [*raw.names, *lost]})
    return problems


def _case_collisions(names: Sequence[str]) -> set[str]:
    return {key for key, count in Counter(map(class_key, set(map(normalise_name, names)))).items() if count > 1}


def _respell(raw: RawAnnotations, new: dict[str, str]) -> None:
    names = list(dict.fromkeys(new[name] for name in raw.names))
    if names == raw.names and all(old == name for old, name in new.items()):
        return
    index_of = {name: index for index, name in enumerate(names)}
    indexes = np.array([index_of[new[name]] for name in raw.names], dtype=np.intp)
    raw.names, raw.boxes = names, replace(raw.boxes, label=indexes[raw.boxes.label])
    ids, raw.category_ids = raw.category_ids, {}
    for name, category_id in ids.items():
        raw.category_ids.setdefault(new[name], category_id)
    raw.frequencies = {new[name]: frequency for name, frequency in raw.frequencies.items()}
    raw.problems = [replace(p, lost=tuple(new[name] for name in p.lost)) for p in raw.problems]
    for record in raw.records:
        if record.absent is not None:
            record.absent = frozenset(new[name] for name in record.absent)
            record.not_exhaustive = frozenset(new[name] for name in record.not_exhaustive)
