"""The kernel's handle on a store with a tier. Drawn rows are unpacked here, above the gather."""

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from rltask.kernel import threads
from rltask.kernel.layout import POSITION_COUNT, POSITION_NUMBER, POSITION_ROW, POSITION_STEPS
from rltask.store.columns import chunks, extents
from rltask.store.columns.chunks import Chunks
from rltask.store.columns.columns import Columns
from rltask.store.columns.extents import BLOCK, FIRST, OFFSET
from rltask.store.tables.table import merged
from rltask.system import memory
from rltask.values.fields import Array

_NOTHING = np.zeros(0, np.uint8)
_AT_ONCE = 16 << 20  # About so many bytes of chunks are unpacked together, ...
_SHARED_FROM = 2 << 20  # ... and by two threads from so many on.
_spare: list[Array] = []  # The last draw's scratch. Fresh pages would cost more than unpacking.


class Reads(NamedTuple):
    """What a gather reads at each position."""

    columns: frozenset[int]
    throughout: frozenset[int]  # Those of which it reads more than the two ends of a window.
    history: int  # How many rows a stack reads before each.


class _Known:
    """What is worked out once for some Columns."""

    def __init__(self, columns: Columns) -> None:
        self.sizes = [column.gathered_bytes for column in columns.schema.columns]
        self.compressed = {
            at
            for at in range(len(self.sizes))
            if Chunks in [type(block.columns[at]) for block in columns.blocks]
        }
        self.plain: Any = None

    @classmethod
    def of(cls, columns: Columns) -> "_Known":
        own: _Known = columns.unpacker or cls(columns)
        columns.unpacker = own
        return own

    def sizes_of(self, chosen: Any) -> Array:
        """Returns the row sizes for a handle on which only some columns are read."""
        return np.array([size * (at in chosen) for at, size in enumerate(self.sizes)], np.int64)


def plain_handle(kernel: ModuleType, columns: Columns) -> Any:
    """Returns a handle on all rows of the columns that have no chunks."""
    if (own := _Known.of(columns)).plain is None:
        sizes = own.sizes_of({*range(len(own.sizes))} - own.compressed)
        arrays = chunks.left_out(column for block in columns.blocks for column in block.columns)
        own.plain = kernel.attach(columns.extents, sizes, arrays)
    return own.plain


@contextlib.contextmanager
def handle(kernel: ModuleType, columns: Columns, positions: Array, reads: Reads) -> Iterator[Any]:
    """Lends a handle that has at least what is read at these positions, int64[B, 8].

    Each extent of the drawn rows becomes a block of it: with views of arrays or of a scratch.
    """
    own = _Known.of(columns)
    if not (wide := reads.columns & own.compressed):
        yield plain_handle(kernel, columns)
        return
    lines, is_read = _drawn(columns, positions, reads.history, reads.throughout.isdisjoint(wide))
    listed, width = lines.tolist(), len(own.sizes)
    arrays, wanted = [_NOTHING] * (len(listed) * width), list[tuple[int, Chunks, int, int]]()
    for at in reads.columns:
        for i, (_, n, block, offset) in enumerate(listed):
            if type(held := columns.blocks[block].columns[at]) is not Chunks:
                arrays[i * width + at] = held[offset : offset + n]
            elif is_read[i]:
                wanted.append((i * width + at, held, offset, offset + n))
            else:
                arrays[i * width + at] = np.empty(n * own.sizes[at], np.uint8)  # Never touched.
    scratch = _unpack(wanted, arrays)
    lines[:, BLOCK], lines[:, OFFSET] = np.arange(len(lines)), 0
    yield kernel.attach(lines, own.sizes_of(reads.columns), tuple(arrays))
    _spare[:] = [scratch] * (len(scratch) <= 2 * _AT_ONCE)


def _unpack(wanted: list[tuple[int, Chunks, int, int]], arrays: list[Array]) -> Array:
    """Puts some ranges' rows in their places among the arrays. Returns the scratch that it used.

    The last to be unpacked stay there. Those of a larger batch are copied out to make room.
    """
    try:
        scratch = _spare.pop()
    except IndexError:
        scratch = _NOTHING
    reading, done = chunks.Reading(), 0
    for i, (_, held, start, stop) in enumerate(wanted, 1):
        reading.add(held, start, stop)
        if (is_last := i == len(wanted)) or reading.size >= _AT_ONCE:
            if len(scratch) < reading.size:
                scratch = memory.zeros(reading.size * 9 // 8)
            is_shared = reading.size >= _SHARED_FROM and threads() > 1
            unpacked = reading.unpacked(scratch, is_shared)
            for (at, *_), rows in zip(wanted[done:i], unpacked, strict=True):
                arrays[at] = rows if is_last else rows.copy()
            reading, done = chunks.Reading(), i
    return scratch


def _drawn(
    columns: Columns, positions: Array, history: int, has_ends: bool
) -> tuple[Array, list[bool]]:
    """Returns the extents of some positions' rows, and whether each is to be unpacked.

    If a gather `has_ends` alone of the wide columns, those between a long window's are not.
    """
    drawn = positions.compress(positions[:, POSITION_COUNT], 0)
    rows, steps = drawn[:, POSITION_ROW], drawn[:, POSITION_STEPS]
    firsts, stops = rows - np.minimum(drawn[:, POSITION_NUMBER], history), rows + steps + 1
    lines = extents.within(columns.extents, merged(firsts, stops))
    if not has_ends or steps.max(initial=0) <= chunks.MOST_ROWS:
        return lines, [True] * len(lines)
    ends = merged(np.append(firsts, stops - 1 - history), np.append(rows + 1, stops))
    wanted = extents.within(lines, ends)
    lines = extents.in_order(wanted, extents.outside(lines, ends))
    return lines, np.isin(lines[:, FIRST], wanted[:, FIRST]).tolist()
