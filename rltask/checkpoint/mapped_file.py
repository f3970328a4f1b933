"""One part, mapped into memory. Each chunk of it is checked when it is first read."""

import contextlib
import ctypes
import functools
import mmap
import operator
import os
import sys
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import xxhash

from rltask.checkpoint.files.file import File
from rltask.checkpoint.format import manifest, parts
from rltask.checkpoint.format.parts import Entry
from rltask.store import Block
from rltask.values.fields import Array

_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # Or no file could exceed the memory.

alive: "weakref.WeakSet[MappedFile]" = weakref.WeakSet()


def _map(descriptor: int, size: int, is_random: bool, owner: object) -> int:
    """Maps a file for as long as the owner lives. Writes go to private copies of its pages.

    Python's mmap would keep a descriptor open for each file, and run out at a thousand parts.
    """
    length = ctypes.c_size_t(size)
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _NO_RESERVE
    libc = _libc()
    address = ctypes.c_void_p(libc.mmap(None, length, access, flags, descriptor, ctypes.c_int64()))
    if address.value in (None, ctypes.c_void_p(-1).value):
        raise OSError(ctypes.get_errno(), f"mmap failed: {os.strerror(ctypes.get_errno())}")
    weakref.finalize(owner, libc.munmap, address, length).atexit = False
    if is_random:  # Reading ahead would only push other rows out of memory.
        libc.madvise(address, length, mmap.MADV_RANDOM)
    return int(address.value or 0)


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    return libc


class MappedFile:
    """A part's bytes, for NumPy. They stay mapped while anything refers to it."""

    def __init__(self, path: File, entry: Entry, is_random: bool) -> None:
        self._path, self._entry, self._is_random, size = path, entry, is_random, entry["size"]
        with parts.opened(path, entry) as file:
            self._start = _map(file.fileno(), size, is_random, self)
            self._opened = os.fstat(file.fileno())
        data = self._start, False
        self.__array_interface__ = {"data": data, "shape": (size,), "typestr": "|u1", "version": 3}
        self._sums: Array | None = None  # They are read when first needed.
        if entry["chunks"] is None:  # It is all one chunk.
            self._chunk = self._end = size
            self._sums = np.array([int(entry["checksum"], 16)], np.uint64)
        else:
            *numbers, checksum = entry["chunks"]
            self._chunk, self._end, offset = map(operator.index, numbers)
            self._list = offset, checksum
            if not (0 < self._end <= offset <= size and 4096 <= self._chunk <= size):
                raise ValueError("its chunks are not valid")
        self._is_sound = bytearray(-(-self._end // self._chunk))
        alive.add(self)

    def offset_of(self, view: Array) -> int | None:
        """Returns where in the file an array begins, if it lies there."""
        offset = int(view.__array_interface__["data"][0]) - self._start
        return offset if 0 <= offset < self._entry["size"] else None

    def check(self, view: Array) -> None:
        """Raises unless a view's chunks are as saved. Nothing writes to one before it passes."""
        if (start := self.offset_of(view)) is None or not view.nbytes:
            return
        at, stop = start // self._chunk, -(-(start + view.nbytes) // self._chunk)
        while (at := self._is_sound.find(0, at, stop)) >= 0:
            chunk = np.asarray(self)[: self._end][at * self._chunk :][: self._chunk]
            is_right = xxhash.xxh3_64_intdigest(chunk.data) == int(self._checksums()[at])
            if not (is_right or self._is_sound[at]):  # Another thread may have been quicker.
                reason = "its checksum is wrong, so a store that maps it must remove that epoch"
                raise manifest.damaged(self._path, reason)
            self._is_sound[at] = 1

    def check_all(self) -> None:
        self.check(np.asarray(self))

    def span(self, offset: int, size: int) -> Array:
        """Returns a view of some bytes, not yet checked. Raises ValueError unless they can be."""
        if not 0 <= offset <= offset + size <= self._end:
            raise ValueError("a column of it is out of place")
        return np.asarray(self)[offset : offset + size]

    def _checksums(self) -> Array:
        if self._sums is None:
            offset, checksum = self._list
            data = np.asarray(self)[offset:][: 8 * len(self._is_sound)].tobytes()
            if (len(data), xxhash.xxh3_64_hexdigest(data)) != (8 * len(self._is_sound), checksum):
                raise manifest.damaged(self._path, "the checksum of its list of chunks is wrong")
            self._sums = np.frombuffer(data, "<u8")
        return self._sums

    def is_still_there(self) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samestat(os.stat(str(self._path)), self._opened)
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedFile, (self._path, self._entry, self._is_random)


class _Place(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int


def _sent_to_worker(block: Block) -> tuple[Any, ...]:
    """Pickles a block for a worker process, which maps the file too and so needs no copy."""
    file = block.file
    if not (isinstance(file, MappedFile) and file.is_still_there()):
        return block.__reduce__()
    places = [(c, file.offset_of(c)) for c in block.columns]
    columns = [c if at is None else _Place(c.shape, c.dtype, at) for c, at in places]
    return _received, (columns, file)


def _received(columns: list[Any], file: MappedFile) -> Block:
    data = np.asarray(file)
    own = [
        np.ndarray(c.shape, c.dtype, data, c.offset) if type(c) is _Place else c.copy()
        for c in columns
    ]
    return Block(own, file)


ForkingPickler.register(Block, _sent_to_worker)
