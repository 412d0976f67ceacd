"""The feature cache's folder and its size limit, which can be seen and cleared without torch."""

import os
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from platformdirs import user_cache_path

from rarebox.errors import RareboxError

DEFAULT_LIMIT_GB = 20.0
ENTRY_SUFFIX = ".rarebox-features"
FEATURES = f"*{ENTRY_SUFFIX}"
UNPACKED_IMAGES = f"labelme/{'[0-9a-f]' * 32}.[jp][pn]g"  # from inside LabelMe files


@dataclass(frozen=True)
class CacheUsage:
    """Where the cache is and how full."""

    folder: Path
    entries: int
    bytes: int
    limit_bytes: int


def cache_folder() -> Path:
    """Return RAREBOX_CACHE, or else the platform's cache folder for Rarebox."""
    return Path(os.environ.get("RAREBOX_CACHE") or user_cache_path("rarebox"))


def limit_bytes() -> int:
    """Return the size limit, which RAREBOX_CACHE_GB sets."""
    text = os.environ.get("RAREBOX_CACHE_GB") or DEFAULT_LIMIT_GB
    try:
        return max(0, int(float(text) * 1e9))
    except (ValueError, OverflowError) as error:
        raise RareboxError(f"RAREBOX_CACHE_GB={text}: expected a number of gigabytes.") from error


def _entries(*patterns: str) -> list[tuple[float, int, Path]]:
    """Return when each entry was last used, its size and its path, oldest first. Other files are never touched."""
    found = []
    for path in chain.from_iterable(map(cache_folder().glob, patterns)):
        with suppress(FileNotFoundError):  # another run is trimming too
            facts = path.stat()
            found.append((facts.st_mtime, facts.st_size, path))
    return sorted(found)


def usage() -> CacheUsage:
    """Count the cache's entries and bytes."""
    entries = _entries(FEATURES, UNPACKED_IMAGES)
    return CacheUsage(cache_folder(), len(entries), sum(size for _, size, _ in entries), limit_bytes())


def _delete(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise RareboxError(f"{path}: cannot be deleted: {error.strerror}.") from error


def clear_cache() -> None:
    """Delete all that Rarebox has put in the cache, and the temporary files of killed runs."""
    for _, _, path in _entries(FEATURES, UNPACKED_IMAGES, "labelme/.*.partial.*"):
        _delete(path)


def trim(to_bytes: int, used_before: float = float("inf")) -> int:
    """Delete the features longest unused until the rest fit, but none used since that time. Return the bytes left."""
    entries = _entries(FEATURES)  # not the images, which a run may be reading
    total = sum(size for _, size, _ in entries)
    for used, size, path in entries:
        if (total <= to_bytes and size) or used >= used_before:
            break
        _delete(path)
        total -= size
    return total
