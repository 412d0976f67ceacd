"""Makes the C allocator reuse the memory of a network's activations.

By default glibc gives large freed blocks back to the system, and the next layer faults them in again, page by page.
That is up to a fifth of the backbone's time on a CPU.
"""

import ctypes
import os
import platform

MAX_REUSED_BYTES = 32 * 2**20  # of one block, which is the most that glibc allows
MAX_KEPT_BYTES = 256 * 2**20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_OWN_TUNING = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES")


def reuse_freed_memory() -> None:
    """Raise glibc's thresholds for the whole process, unless the environment tunes the allocator itself."""
    if platform.libc_ver()[0] == "glibc" and os.environ.keys().isdisjoint(_OWN_TUNING):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, MAX_REUSED_BYTES)
        mallopt(_M_TRIM_THRESHOLD, MAX_KEPT_BYTES)
