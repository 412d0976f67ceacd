"""`rarebox cache`."""

from rarebox.files.cache_dir import CacheUsage, trim, usage


def cache(*, clear: bool = False) -> CacheUsage:
    """Return where the feature cache is and how full, after emptying it if `clear` is set."""
    if clear:
        trim(0)
    return usage()
