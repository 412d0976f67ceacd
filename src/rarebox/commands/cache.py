"""`rarebox cache`."""

from rarebox.files.cache_dir import CacheUsage, clear_cache, usage


def cache(*, clear: bool = False) -> CacheUsage:
    """Return where the cache of features and unpacked images is and how full. `clear` empties it first."""
    if clear:
        clear_cache()
    return usage()
