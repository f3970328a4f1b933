"""Asking the system for memory, and asking how much it has."""

import contextlib
import mmap
import os
import re
import sys
from pathlib import Path

import numpy as np

from rltask.fields import Array
from rltask.store.layout import ALIGNMENT

HUGE_PAGE = 2 << 20
_MAPPED_FROM = 32 << 10


def zeros(size: int) -> Array:
    """Returns aligned zero bytes. Large ones are mapped, so that freeing them frees memory."""
    if size < _MAPPED_FROM or not hasattr(mmap, "MAP_PRIVATE"):
        buffer = np.zeros(size + ALIGNMENT, np.uint8)
        return buffer[-buffer.ctypes.data % ALIGNMENT :][:size]
    slack = HUGE_PAGE if size >= HUGE_PAGE else 0
    try:
        mapping = mmap.mmap(-1, size + slack, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"Cannot allocate {size:,} bytes: {error}") from error
    buffer = np.frombuffer(mapping, np.uint8)
    start = -buffer.ctypes.data % HUGE_PAGE if slack else 0
    if slack and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # Only a hint: random reads then miss the TLB less.
            mapping.madvise(mmap.MADV_HUGEPAGE, start, size - size % HUGE_PAGE)
    return buffer[start : start + size]


def available() -> int:
    """Returns at most how many more bytes this process can fill."""
    limits = [sys.maxsize]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path, pattern, unit in (
        ("/proc/meminfo", r"MemAvailable:\s+(\d+)", 1024),
        ("/sys/fs/cgroup/memory.max", r"(\d+)", 1),
        ("/sys/fs/cgroup/memory/memory.limit_in_bytes", r"(\d+)", 1),
    ):
        with contextlib.suppress(OSError):
            if found := re.search(pattern, Path(path).read_text()):
                limits.append(int(found[1]) * unit)
    return min(limits)
