"""A tape whose blocks are the part files themselves, mapped into memory."""

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from rltask.checkpoint import manifest, part_reading, parts
from rltask.checkpoint.compression import CHUNK
from rltask.checkpoint.local import LocalFile
from rltask.checkpoint.part_reading import Part
from rltask.fields import Array
from rltask.store import blocks, memory
from rltask.store.blocks import Block
from rltask.store.layout import ALIGNMENT
from rltask.store.schema import Schema
from rltask.store.tape import Range, Tape

MAPPED_FROM = 64 << 10  # A smaller part is read, since a process can have only so many mappings.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # Or no file could exceed the memory.

Stretch = tuple[int, int, int]  # Its first row, its end, and how many rows of the part precede it.


def can_map(part: Part) -> bool:
    is_local = isinstance(part.path, LocalFile) and sys.platform != "win32"
    return is_local and not part.entry.get("compression")


def _map(descriptor: int, size: int, is_random: bool, owner: object) -> int:
    """Maps a file for as long as the owner lives. Writes go to private copies of its pages.

    Python's mmap would keep a descriptor open for each file, and run out at a thousand parts.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype, length = ctypes.c_void_p, ctypes.c_size_t(size)
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _NO_RESERVE
    address = ctypes.c_void_p(libc.mmap(None, length, access, flags, descriptor, ctypes.c_int64()))
    if address.value in (None, ctypes.c_void_p(-1).value):
        raise OSError(ctypes.get_errno(), f"mmap failed: {os.strerror(ctypes.get_errno())}")
    weakref.finalize(owner, libc.munmap, address, length).atexit = False
    if is_random:  # Reading ahead would only push other rows out of memory.
        libc.madvise(address, length, mmap.MADV_RANDOM)
    return int(address.value or 0)


class Mapped:
    """One part's bytes, for NumPy. They stay mapped while anything refers to it."""

    def __init__(self, part: Part, descriptor: int, is_random: bool) -> None:
        self._path, self._entry, size = part.path, part.entry, part.entry["size"]
        self.epoch, self._is_sound = part.epoch, False
        self.last_stamp = part.entry.get("stamps", (0, sys.maxsize))[1]
        data = _map(descriptor, size, is_random, self), False
        self.__array_interface__ = {"data": data, "shape": (size,), "typestr": "|u1", "version": 3}
        # Lazy returns are written to the first mapping, and the file may be deleted.
        self._as_saved = (ctypes.c_char * size).from_address(_map(descriptor, size, False, self))

    def check(self) -> None:
        if self._is_sound:
            return
        data = memoryview(self._as_saved)
        try:
            chunks = (data[start : start + CHUNK] for start in range(0, len(data), CHUNK))
            parts.check_chunks(chunks, self._entry["checksum"])
            self._is_sound = True
        except ValueError as error:
            raise manifest.damaged(self._path, error) from None


def tape_of(in_order: Sequence[Part], schema: Schema) -> tuple[Tape, list[Mapped]]:
    """Returns the tape, and the parts that are still unchecked. It reads what it cannot map."""
    is_random = sum(part.entry["size"] for part in in_order) > memory.available() // 2
    held: list[Block] = []
    unchecked = []
    for part, own in zip(in_order, _stretches(in_order), strict=True):
        if part.entry["size"] < MAPPED_FROM or not can_map(part):
            memory.check_room(part.rows * schema.row_bytes)
            tape = Tape(schema, [blocks.zeros(schema, start, stop) for start, stop, _ in own])
            part_reading.read_columns(part, tape)
        else:
            with parts.opened(part.path, part.entry) as file:
                unchecked.append(Mapped(part, file.fileno(), is_random))
                tape = _over(np.asarray(unchecked[-1]), part, own, schema)
        held += tape.blocks
    return Tape(schema, sorted(held, key=lambda block: block.first)), unchecked


def _over(data: Array, part: Part, own: list[Stretch], schema: Schema) -> Tape:
    """Text, and columns that have widened or appeared since, take memory of their own."""
    views, copied, rows = {}, [], part.rows
    for index, dtype, offset in part.columns(schema):
        column = schema.columns[index]
        if offset < 0 or offset % ALIGNMENT:
            raise ValueError(f"its {column.path} is out of place")
        if dtype == column.dtype and not dtype.hasobject:
            own_bytes = data[offset : offset + rows * column.row_bytes]
            views[index] = own_bytes.view(dtype).reshape(rows, *column.shape)
        else:
            copied.append((index, dtype, offset))
    rest = [(i, column) for i, column in enumerate(schema.columns) if i not in views]
    memory.check_room(rows * sum(column.row_bytes for _, column in rest))
    views |= {i: np.zeros((rows, *column.shape), column.dtype) for i, column in rest}
    columns = [views[i] for i in range(len(schema.columns))]
    tape = Tape(schema, [Block(a, b, [c[n : n + b - a] for c in columns]) for a, b, n in own])
    for index, dtype, offset in copied:
        part_reading.read_column(_reader(data[offset:]), part, part.ranges, tape, index, dtype)
    return tape


def _reader(data: Array) -> part_reading.ReadInto:
    def read_into(target: Any) -> None:
        nonlocal data
        target[:], data = data[: len(target)].data, data[len(target) :]

    return read_into


def _stretches(in_order: Sequence[Part]) -> list[list[Stretch]]:
    """Shares the rows out among the parts. Of two that have a row, the later one gets it."""
    ranges: list[tuple[int, Range, int]] = []
    for number, part in enumerate(in_order):
        before = 0
        for start, stop in part.ranges:
            ranges.append((number, (start, stop), before))
            before += stop - start
    bounds = np.array([own for _, own, _ in ranges], np.int64).reshape(-1, 2)
    edges = np.unique(bounds)
    owners = np.full(len(edges), -1)
    for at, (first, end) in enumerate(np.searchsorted(edges, bounds).tolist()):
        owners[first:end] = at
    changes = np.flatnonzero(np.diff(owners, prepend=-1))
    starts, result = edges[changes].tolist(), [list[Stretch]() for _ in in_order]
    for at, start, stop in zip(owners[changes].tolist(), starts, starts[1:], strict=False):
        if at >= 0:
            number, (first, _), before = ranges[at]
            result[number].append((start, stop, before + start - first))
    return result
