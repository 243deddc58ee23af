"""When the C library hands freed memory back to the system. Only glibc can be told."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # As in malloc.h.
# Left alone, glibc has these once it has freed a large block.
USUAL = {M_TRIM_THRESHOLD: 64 << 20, M_MMAP_THRESHOLD: 32 << 20, M_MMAP_MAX: 65536}

_reusing = threading.Lock()


def tune_malloc(options: dict[int, int]) -> None:
    """It also hands back all that is free now."""
    if platform.libc_ver()[0] == "glibc":
        glibc = ctypes.CDLL(None)
        for option, value in options.items():
            glibc.mallopt(option, value)
        glibc.malloc_trim(0)


@contextmanager
def reusing_freed_memory(has_fixed_sizes: bool = False) -> Iterator[None]:
    """For steps that make large arrays over and over.

    Each would otherwise get fresh pages, which can take as long as the arithmetic on them. If
    their sizes vary, the largest are still handed back, or the gaps between them would grow.
    """
    if not _reusing.acquire(blocking=False):  # As for the validation within a training.
        yield
        return
    try:
        tune_malloc(USUAL | {M_TRIM_THRESHOLD: -1} | ({M_MMAP_MAX: 0} if has_fixed_sizes else {}))
        yield
    finally:
        tune_malloc(USUAL)
        _reusing.release()
