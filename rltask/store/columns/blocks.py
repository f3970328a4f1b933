"""Blocks: memory for some rows of every column, which many lanes may share."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from rltask.store.columns.schema import Schema
from rltask.system import memory
from rltask.system.memory import ALIGNMENT, HUGE_PAGE, aligned
from rltask.values.fields import Array

# An extent is a fixed share of its lane, which bounds both their number and the memory that
# the part-filled newest one and the part-pruned oldest one hold beyond the data.
_EXTENTS_PER_LANE = 20
SMALLEST_BLOCK = 64 << 10
_SHORTEST_EXTENT = 13  # In rows, unless fewer fill the smallest block.
_LARGEST_EXTENT = 64 << 20
_HUGE_FROM = HUGE_PAGE // 6  # A block of this size grows to a whole huge page.

Allocate = Callable[[int], Array]


class MappedFile(Protocol):
    def check(self, view: Array) -> None:
        """Raises unless those of a contiguous array's bytes that lie in the file are as saved."""


class Block:
    """One contiguous array for each column, all of `size` rows."""

    __slots__ = ("columns", "file", "size")

    def __init__(self, columns: Sequence[Array], file: MappedFile | None = None) -> None:
        self.columns, self.size = tuple(columns), len(columns[0]) if columns else 0
        self.file = file  # Of which some columns are views. Read those through `rows` alone.

    def rows(self, column: int, start: int = 0, stop: int | None = None) -> Array:
        """Returns a view of a column, from one offset up to another. By default, of all."""
        view = self.columns[column][start:stop]
        if self.file:
            self.file.check(view)
        return view

    def with_columns(self, columns: Sequence[Array]) -> "Block":
        return Block(columns, self.file)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle has it as a plain tuple, for `unpickled`."""
        return tuple, (tuple(map(self.rows, range(len(self.columns)))),)


def unpickled(given: Block | Sequence[Array]) -> Block:
    """Takes a Block too, as which a mapped one comes to a worker process."""
    if isinstance(given, Block):
        return given
    return Block([np.require(column, requirements=["C", "W"]) for column in given])


def rows_in(schema: Schema, size: int) -> int:
    """Returns how many rows fill so many bytes."""
    return -(-size // max(schema.row_bytes, 1))


def longest_extent(schema: Schema) -> int:
    return rows_in(schema, _LARGEST_EXTENT)


def extent_rows(schema: Schema, lane_rows: int, n_lanes: int) -> int:
    row_bytes = max(schema.row_bytes, 1)
    size = max(min(lane_rows * row_bytes // _EXTENTS_PER_LANE, _LARGEST_EXTENT) * n_lanes, 1)
    size = max(size - size % (1 << max(size.bit_length() - 3, 0)), SMALLEST_BLOCK)  # Few sizes.
    if size >= _HUGE_FROM:
        size = max(size - size % HUGE_PAGE, HUGE_PAGE) - ALIGNMENT * len(schema.columns)
    rows = size // row_bytes // n_lanes
    rows -= n_lanes > 1 and rows % 2 == 0  # Or lanes that fill in step would share few cache sets.
    return max(rows, min(_SHORTEST_EXTENT, rows_in(schema, SMALLEST_BLOCK)))


def sparse(held: Sequence[Block], used: Sequence[int]) -> list[bool]:
    """Says of each block, given how many of its rows are needed, whether to copy those away."""
    sizes = [n if block.file else block.size for block, n in zip(held, used, strict=True)]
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
