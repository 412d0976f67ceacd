"""One spelling for each class, across sources."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from rarebox.data.dataset import Problem
from rarebox.data.formats.raw import RawAnnotations

MIN_TYPO_LETTERS = 5  # shorter words that differ by a letter are mostly different words: cat, car
_PLURALS = (("s", ""), ("es", ""), ("ies", "y"))
# Separators beside a letter, and the step from lower to upper case. 1.5 is not 15, and A- is not A.
_WORD_BREAK = re.compile(r"(?<=\w)[ _./-]+(?=[^\W\d])|(?<=[^\W\d])[ _./-]+(?=\w)|(?<=[a-z])(?=[A-Z])")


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


def near_duplicate_names(names: Iterable[str], known: Iterable[str] = ()) -> list[tuple[str, str]]:
    """Return pairs of a name and an earlier or `known` one that probably means the same class.

    The two differ by a plural, by accents, by separators or stray punctuation, or by one typing error in a long word.
    """
    known = dict.fromkeys(known)
    first_with: dict[str, str] = {}
    pairs: dict[tuple[str, str], None] = {}
    for name in dict.fromkeys([*known, *names]):
        for variant in _variants(name):
            other = first_with.setdefault(variant, name)
            if name not in known and name.casefold() != other.casefold():
                pairs[name, other] = None
    return list(pairs)


def _variants(name: str) -> Iterator[str]:
    """Yield forms of a name, of which near duplicates share at least one."""
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name)).strip(".,;:_ ")
    words = [word.casefold() for word in _WORD_BREAK.split(plain)]
    for index, word in enumerate(words):
        forms = [word, *(word.removesuffix(end) + new for end, new in _PLURALS if word.endswith(end))]
        forms = [form for form in forms if form == word or len(form) > 2]
        if word.isascii() and word.isalpha() and len(word) >= MIN_TYPO_LETTERS:
            forms += _typo_patterns(word)
        yield from ("".join([*words[:index], form, *words[index + 1 :]]) for form in forms)


def _typo_patterns(word: str) -> Iterator[str]:
    """Yield patterns for a letter that is missing, wrong or swapped with the next. `?` stands for any letter."""
    # The first letter is seldom mistyped (carrot, parrot), and a last one may be a serial (classa, classb).
    for at in range(1, len(word) + 1):
        head, tail = word[:at], word[at:]
        yield f"{head}({''.join(sorted(tail[:2]))}){tail[2:]}"
        for rest in (tail, tail[1:]):
            if len(head + rest) >= MIN_TYPO_LETTERS + (0 if rest else 2):
                yield f"{head}?{rest}"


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
        stated = [statement for record in raw.records for statement in record.statements]
        names = dict.fromkeys([*raw.names, *lost, *(statement.name for statement in stated)])
        new = {name: spellings.setdefault(key(name), normalise_name(name)) for name in names}
        _respell(raw, new)
        for statement in stated:
            statement.name = new[statement.name]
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
