"""One part, mapped into memory. Each chunk of it is checked when it is first read."""

import contextlib
import operator
import os
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import xxhash

from rltask.checkpoint.files.file import File
from rltask.checkpoint.format import manifest, parts
from rltask.checkpoint.format.parts import Entry
from rltask.store import Block, Chunks
from rltask.system.mapping import Mapping
from rltask.values.fields import Array

alive: "weakref.WeakSet[MappedFile]" = weakref.WeakSet()


class MappedFile(Mapping):
    """A part's bytes."""

    def __init__(self, path: File, entry: Entry, is_random: bool) -> None:
        self._path, self._entry, self._is_random, size = path, entry, is_random, entry["size"]
        with parts.opened(path, entry) as file:
            super().__init__(file.fileno(), size, is_random)
            self._opened = os.fstat(file.fileno())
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
        offset = int(view.__array_interface__["data"][0]) - self.start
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

    def placed(array: Array) -> Array | _Place:
        offset = file.offset_of(array)
        return array if offset is None else _Place(array.shape, array.dtype, offset)

    columns = [
        c.to_plain() | {"data": placed(c.data)} if type(c) is Chunks else placed(c)
        for c in block.columns
    ]
    return _received, (columns, file)


def _received(columns: list[Any], file: MappedFile) -> Block:
    def made(c: Any) -> Any:
        if isinstance(c, dict):
            return Chunks(**c | {"data": made(c["data"])}, file=file)
        is_placed = type(c) is _Place
        return np.ndarray(c.shape, c.dtype, np.asarray(file), c.offset) if is_placed else c.copy()

    return Block(list(map(made, columns)), file)


ForkingPickler.register(Block, _sent_to_worker)
