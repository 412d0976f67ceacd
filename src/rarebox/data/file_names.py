"""Names for files made from the user's images."""

import re
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

from rarebox.data.walk import fold, is_image, stem_and_suffix

MAX_STEM_BYTES = 200
_UNSAFE = re.compile('[<>:"|?*\x00-\x1f\x7f\ud800-\udfff\ufffe\uffff]')


def _safe_stem(name: str, suffix: str) -> str:
    base = name.replace("\\", "/").rpartition("/")[2]
    stem, own_suffix = stem_and_suffix(base)
    stem = _UNSAFE.sub("_", stem if is_image(base) or own_suffix == suffix.lower() else base)
    return re.sub(r"^[\s.]+|[\s.]+$", "", stem.encode()[:MAX_STEM_BYTES].decode(errors="ignore")) or "image"


class FreeNames:
    """Gives paths in one flat folder, so that no name can leave it and no two can meet on any system."""

    def __init__(self, folder: Path, reserved_stems: Iterable[str] = ()) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._taken = folder, set(map(fold, reserved_stems))
        self._numbers: dict[str, Iterator[int]] = {}

    def path_for(self, name: str, suffix: str) -> Path:
        """Return an unused path with this suffix, named after the image `name`."""
        stem = wanted = _safe_stem(name, suffix)
        # A label file finds its image by stem or by whole name, so neither may be used twice.
        while not self._taken.isdisjoint((fold(stem), fold(stem + suffix))):
            stem = f"{wanted}-{next(self._numbers.setdefault(fold(wanted), count(2)))}"
        self._taken.update((fold(stem), fold(stem + suffix)))
        return self._folder / (stem + suffix)
