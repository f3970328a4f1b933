"""Blocks: some consecutive rows of every column, in contiguous memory."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from rltask.store.columns.schema import Schema
from rltask.system import memory
from rltask.system.memory import ALIGNMENT, aligned
from rltask.values.fields import Array

# Blocks are a fixed share of their lane, which bounds both their number and the memory that
# the part-filled newest one and the part-pruned oldest one hold beyond the data.
_BLOCKS_PER_LANE = 20
SMALLEST_BLOCK = 64 << 10
_LARGEST_BLOCK = 64 << 20

Allocate = Callable[[int], Array]


class MappedFile(Protocol):
    def check(self, view: Array) -> None:
        """Raises unless those of a contiguous array's bytes that lie in the file are as saved."""


class Block:
    __slots__ = ("attached", "columns", "end", "file", "first")

    def __init__(
        self, first: int, end: int, columns: Sequence[Array], file: MappedFile | None = None
    ) -> None:
        self.first, self.end, self.columns = first, end, tuple(columns)
        self.file = file  # Of which some columns are views. Read those through `rows` alone.
        self.attached: Any = None  # The handle, once it is made.

    def rows(self, column: int, start: int | None = None, stop: int | None = None) -> Array:
        """Returns a view of a column, from one row number up to another. By default, of all."""
        view = self.columns[column]
        if start is not None and stop is not None:
            view = view[start - self.first : stop - self.first]
        if self.file:
            self.file.check(view)
        return view

    def with_columns(self, columns: Sequence[Array]) -> "Block":
        return Block(self.first, self.end, columns, self.file)

    def handle(self, kernel: ModuleType, row_bytes: Array) -> Any:
        """Cells are not the gather's business."""
        buffers = [bytearray() if c.dtype.hasobject else as_bytes(c) for c in self.columns]
        extent = np.array([[self.first, self.end - self.first]], np.int64)
        self.attached = kernel.attach(extent, row_bytes, tuple(buffers))
        return self.attached

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle has it as a plain tuple, for `unpickled`."""
        return tuple, ((self.first, self.end, tuple(map(self.rows, range(len(self.columns))))),)


def unpickled(given: Block | tuple[int, int, Sequence[Array]]) -> Block:
    """Takes a Block too, as which a mapped one comes to a worker process."""
    if isinstance(given, Block):
        return given
    first, end, columns = given
    return Block(first, end, [c if c.flags.writeable else c.copy() for c in columns])


def as_bytes(array: Array) -> Array:
    """Returns a view of a contiguous array's bytes."""
    return array.reshape(-1).view(np.uint8)


def rows_for(schema: Schema, lane_rows: int) -> int:
    """Returns how many rows a new block has, in a lane that holds so many."""
    row_bytes = max(schema.row_bytes, 1)
    size = min(max(lane_rows * row_bytes // _BLOCKS_PER_LANE, SMALLEST_BLOCK), _LARGEST_BLOCK)
    size -= size % (1 << max(size.bit_length() - 3, 0))  # So that freed ones fit the next.
    if size >= memory.HUGE_PAGE:  # Just past a whole number of them, so that all are used.
        size += ALIGNMENT * len(schema.columns) - size % memory.HUGE_PAGE
    return -(-size // row_bytes)


def zeros(schema: Schema, first: int, end: int, allocate: Allocate = memory.zeros) -> Block:
    """Returns a block of zeros. Its numbers share one allocation, which gets them huge pages."""
    sizes = [aligned((end - first) * column.gathered_bytes) for column in schema.columns]
    shared, columns, offset = allocate(sum(sizes)), [], 0
    for column, size in zip(schema.columns, sizes, strict=True):
        shape = (end - first, *column.shape)
        if column.dtype.hasobject:
            columns.append(np.zeros(shape, column.dtype))
        else:
            columns.append(np.ndarray(shape, column.dtype, shared[offset : offset + size]))
        offset += size
    return Block(first, end, columns)
