"""Blocks: memory for some rows of every column, which many lanes may share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rltask.store.columns.chunks import Chunks, MappedFile
from rltask.store.columns.schema import Schema
from rltask.system import memory
from rltask.system.memory import ALIGNMENT, HUGE_PAGE, aligned
from rltask.values.fields import Array

# An extent is a fixed share of its lane, which bounds both their number and the memory that
# the part-filled newest one and the part-pruned oldest one hold beyond the data.
_EXTENTS_PER_LANE = 20
SMALLEST_BLOCK = 64 << 10
_SHORTEST_EXTENT = 13  # In rows, unless fewer fill the smallest block.
_FIRST_EXTENT = 64  # In rows, of a lane that may grow long.
_LARGEST_EXTENT = 64 << 20
_HUGE_FROM = HUGE_PAGE // 6  # A block of this size grows to a whole huge page.

Allocate = Callable[[int], Array]


class Block:
    """For each column `size` rows: one contiguous array, or in a cold block perhaps Chunks."""

    __slots__ = ("columns", "file", "is_cold", "size")

    def __init__(
        self, columns: Sequence[Any], file: MappedFile | None = None, is_cold: bool = False
    ) -> None:
        self.columns, self.size = tuple(columns), len(columns[0]) if columns else 0
        self.file = file  # Of which some columns are views. Read those through `rows` alone.
        self.is_cold = is_cold or bool(file)  # No writer adds to it.

    def rows(self, column: int, start: int = 0, stop: int | None = None) -> Array:
        """Returns a column from one offset up to another, by default all. A view, if it can."""
        view: Array = self.columns[column][start:stop]
        if self.file:
            self.file.check(view)
        return view

    def writable(self, column: int) -> Array:
        """Returns a column's array. Chunks make way for one, which no reader can tell."""
        if type(self.columns[column]) is Chunks:
            self.columns = (*self.columns[:column], self.rows(column), *self.columns[column + 1 :])
        array: Array = self.columns[column]
        return array

    def with_columns(self, columns: Sequence[Any]) -> "Block":
        return Block(columns, self.file, self.is_cold)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle has it as a plain tuple, for `unpickled`."""
        for own in self.columns if self.file else ():
            self.file.check(own.data if type(own) is Chunks else own)  # type: ignore[union-attr]
        return tuple, (tuple(c.to_plain() if type(c) is Chunks else c for c in self.columns),)


def unpickled(given: Sequence[Any]) -> list[Any]:
    """Returns the columns of a pickled block."""
    return [
        Chunks(**own) if isinstance(own, dict) else np.require(own, requirements=["C", "W"])
        for own in given
    ]


def rows_in(schema: Schema, size: int) -> int:
    """Returns how many rows fill so many bytes."""
    return -(-size // max(schema.row_bytes, 1))


def longest_extent(schema: Schema) -> int:
    return rows_in(schema, _LARGEST_EXTENT)


def smallest_block(n_lanes: int) -> int:
    """Many lanes fill one in fewer steps, and each new block costs as much as a hundred of them."""
    return SMALLEST_BLOCK * min(n_lanes, 8)


def extent_rows(schema: Schema, lane_rows: int, n_lanes: int, final_rows: int = 0) -> int:
    """Returns the length of new extents, in lanes that hold so many rows and may grow to more.

    Slices straddle short extents, and many of them miss the cache. So a lane that is still filling
    grows by a quarter, as long as that is little memory and no more than its final share.
    """
    row_bytes = max(schema.row_bytes, 1)
    held, final = (rows * row_bytes * n_lanes for rows in (lane_rows, final_rows))
    first = min(_FIRST_EXTENT * row_bytes, SMALLEST_BLOCK // 8) * min(n_lanes, 1024)
    little = SMALLEST_BLOCK * max(2 * n_lanes, 32)
    early = min(max(held // 4, first), little, final // _EXTENTS_PER_LANE)
    size = max(min(held // _EXTENTS_PER_LANE, _LARGEST_EXTENT * n_lanes), early, 1)
    size -= size % (1 << max(size.bit_length() - 3, 0))  # Few sizes, so that blocks can be reused.
    if size >= _HUGE_FROM:
        size = max(size - size % HUGE_PAGE, HUGE_PAGE) - ALIGNMENT * len(schema.columns)
    rows = max(size, smallest_block(n_lanes)) // row_bytes // n_lanes
    rows -= n_lanes > 1 and rows % 2 == 0  # Or lanes that fill in step would share few cache sets.
    return max(rows, min(_SHORTEST_EXTENT, rows_in(schema, SMALLEST_BLOCK)))


def sparse(held: Sequence[Block], used: Sequence[int]) -> list[bool]:
    """Says of each block, given how many of its rows are needed, whether to copy those away."""
    sizes = [n if block.is_cold else block.size for block, n in zip(held, used, strict=True)]
    total = sum(used)
    # A block's worth is spared: the oldest is always being emptied, and soon goes by itself.
    if sum(sizes) - total <= min(max([*sizes, total // 16]), total):
        return [False] * len(held)
    return [2 * n <= size for n, size in zip(used, sizes, strict=True)]


def zeros(schema: Schema, rows: int, allocate: Allocate = memory.zeros) -> Block:
    """Returns a block of zeros. Its numbers share one allocation, which gets them huge pages."""
    sizes = [aligned(rows * column.gathered_bytes) for column in schema.columns]
    shared, columns, offset = allocate(sum(sizes)), [], 0
    for column, size in zip(schema.columns, sizes, strict=True):
        if column.dtype.hasobject:
            columns.append(np.zeros((rows, *column.shape), column.dtype))
        else:
            columns.append(np.ndarray((rows, *column.shape), column.dtype, shared, offset))
        offset += size
    return Block(columns)
