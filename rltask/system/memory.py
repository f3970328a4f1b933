"""Asking the system for memory, and asking how much it has."""

import contextlib
import mmap
import os
import re
import sys
import weakref
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 64  # JAX on CPU takes an array so aligned without a copy.
HUGE_PAGE = 2 << 20
SURELY_FITS = 256 << 20
_MAPPED_FROM = 32 << 10
_HOLD_LESS = (
    ". Give the store a lower max_replay_steps or n_replay_epochs, compression='zstd' for images, "
    "or a directory to keep its steps on a disk"
)
# For versions 2 and 1: the mount, the files of the limit and of the use, and the stats' prefix.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def zeros(size: int) -> NDArray[np.uint8]:
    """Returns aligned zero bytes. Large ones are mapped, so that freeing them frees memory."""
    if size < _MAPPED_FROM or not hasattr(mmap, "MAP_PRIVATE"):
        buffer = np.zeros(size + ALIGNMENT, np.uint8)
        return buffer[-buffer.ctypes.data % ALIGNMENT :][:size]
    return _bytes_of(_mapped(_rounded(size)))[:size]


def _rounded(size: int) -> int:
    """Returns a size in whole huge pages if that adds at most a quarter, or else in small ones."""
    return size + (rest if 4 * (rest := -size % HUGE_PAGE) <= size else -size % mmap.PAGESIZE)


def _mapped(size: int, remedy: str = "") -> mmap.mmap:
    slack = HUGE_PAGE if size >= HUGE_PAGE else 0
    try:
        mapping = mmap.mmap(-1, size + slack, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"Cannot allocate {size:,} bytes: {error.strerror}{remedy}") from error
    if slack and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # Only a hint: random reads then miss the TLB less.
            start = -np.frombuffer(mapping, np.uint8).ctypes.data % HUGE_PAGE
            mapping.madvise(mmap.MADV_HUGEPAGE, start, size - size % HUGE_PAGE)
    return mapping


def _size_of(mapping: mmap.mmap) -> int:
    return len(mapping) - HUGE_PAGE * (len(mapping) >= HUGE_PAGE)


def _bytes_of(mapping: mmap.mmap) -> NDArray[np.uint8]:
    buffer = np.frombuffer(mapping, np.uint8)
    return buffer[-buffer.ctypes.data % HUGE_PAGE if len(mapping) >= HUGE_PAGE else 0 :]


class Recycler:
    """Gives zero bytes out of those that it gave before, once nothing refers to them.

    Under a step cap each block that is freed so becomes the next. A new one would fault on each of
    its pages, which for small pages costs more than writing the steps does.
    """

    def __init__(self) -> None:
        self.spare_blocks: list[mmap.mmap] = []
        self.room = 0  # How many bytes may wait. If any may, so may one block of any size.
        self._size = 0  # Of the last block that it gave.
        self._next: tuple[mmap.mmap, int] | None = None  # With how many of its bytes are prepared.

    @property
    def spare_bytes(self) -> int:
        return sum(map(_size_of, [*self.spare_blocks, *(self._next or ())[:1]]))

    @property
    def has_large_blocks(self) -> bool:
        return self._size > HUGE_PAGE

    def clear(self) -> None:
        self.room, self._next = 0, None
        self.spare_blocks.clear()

    def zeros(self, size: int) -> NDArray[np.uint8]:
        if size < _MAPPED_FROM or not hasattr(mmap, "MAP_PRIVATE"):
            return zeros(size)
        (mapping, done), self._size = self._taken(size), size
        buffer = _bytes_of(mapping)[:size]
        if done is not None:
            buffer[done:].fill(0)
        weakref.finalize(buffer.base, _give_back, weakref.ref(self), mapping).atexit = False
        return buffer

    def prepare(self) -> bool:
        """Clears one more huge page for another block like the last. Says whether any is left."""
        try:
            mapping, done = self._taken(self._size)
        except MemoryError:  # That is for the write which needs the block to say.
            return False
        stop = 0 if done is None else min(done + HUGE_PAGE, _size_of(mapping))
        _bytes_of(mapping)[done:stop].fill(0)
        self._next = mapping, stop
        return stop < _size_of(mapping)

    def _taken(self, size: int) -> tuple[mmap.mmap, int | None]:
        """Returns a mapping, and how many of its bytes are cleared, or None if it is new."""
        wanted, found, self._next = _rounded(size), self._next, None
        while found or self.spare_blocks:  # One of another size is of no more use.
            mapping, done = found or (self.spare_blocks.pop(), 0)
            if size <= _size_of(mapping) <= wanted + wanted // 8:
                return mapping, done
            found = None
        return _mapped(wanted, _HOLD_LESS), None


def _give_back(owner: "weakref.ref[Recycler]", mapping: mmap.mmap) -> None:
    if (recycler := owner()) and recycler.room:
        waiting = len(recycler.spare_blocks)
        if not waiting or _size_of(mapping) * (waiting + 1) <= recycler.room:
            recycler.spare_blocks.append(mapping)


def check_room(size: int) -> None:
    """Raises MemoryError in time: too large an allocation often succeeds, and kills when filled."""
    if size > SURELY_FITS:
        swap = _read_number("/proc/meminfo", r"SwapFree:\s+(\d+)", 1024, 0)
        room = min(available() + swap, _below_ulimit())
        if size > room:
            raise MemoryError(f"it needs {size / 2**30:,.1f} GiB, and {room / 2**30:,.1f} are free")


def _read_number(path: str, pattern: str, unit: int, default: int) -> int:
    with contextlib.suppress(OSError):
        if found := re.search(pattern, Path(path).read_text()):
            return int(found[1]) * unit
    return default


def _below_ulimit() -> int:
    """Returns how many more bytes `ulimit -v` and `ulimit -d` let this process map."""
    rooms = (
        _read_number("/proc/self/limits", rf"Max {limit}\s+(\d+)", 1, sys.maxsize)
        - _read_number("/proc/self/status", rf"{used}:\s+(\d+)", 1024, 0)
        for limit, used in (("address space", "VmSize"), ("data size", "VmData"))
    )
    return max(min(rooms), 0)


def _below_cgroups(root: str = "/") -> int:
    """Returns how many more bytes this process's cgroup, and each one above it, allows.

    Cached files count as free, since the system drops them before it kills a process.
    """
    rooms = [sys.maxsize]
    with contextlib.suppress(OSError):
        for line in Path(root, "proc/self/cgroup").read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            if kind := _CGROUPS.get(
                "memory" if "memory" in controllers.split(",") else controllers
            ):
                mount, *names, prefix = kind
                for group in (Path(own), *Path(own).parents):  # A container may see only the last.
                    folder = f"{root}{mount}{group}"
                    limit, used = (_read_number(f"{folder}/{n}", r"(\d+)", 1, -1) for n in names)
                    if limit >= 0:
                        cached = (rf"(?m)^{prefix}{n}_file (\d+)" for n in ("active", "inactive"))
                        used -= sum(_read_number(f"{folder}/memory.stat", n, 1, 0) for n in cached)
                        rooms.append(max(limit - max(used, 0), 0))
    return min(rooms)


def available() -> int:
    """Returns at most how many more bytes this process can fill."""
    limits = [_below_ulimit(), _below_cgroups()]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(*limits, _read_number("/proc/meminfo", r"MemAvailable:\s+(\d+)", 1024, sys.maxsize))
