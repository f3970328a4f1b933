"""The kernel's handle on a compressed store: the drawn rows are unpacked above the gather."""

from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from rltask.kernel.layout import POSITION_COUNT, POSITION_NUMBER, POSITION_ROW, POSITION_STEPS
from rltask.store.columns import chunks, extents
from rltask.store.columns.chunks import Chunks
from rltask.store.columns.columns import Columns
from rltask.store.columns.extents import BLOCK, FIRST, OFFSET, ROWS
from rltask.store.tables.table import merged
from rltask.values.fields import Array

_NOTHING = np.zeros(0, np.uint8)


class Reads(NamedTuple):
    """What a call of the kernel reads at each position."""

    columns: frozenset[int]
    throughout: frozenset[int]  # Those of which it reads more than the two ends of a window.
    history: int = 0  # How many rows a stack reads before each.


class _Unpacker:
    """What is worked out once for some Columns."""

    def __init__(self, columns: Columns) -> None:
        self.sizes = np.array([c.gathered_bytes for c in columns.schema.columns], np.int64)
        self.compressed = [
            at
            for at in range(len(self.sizes))
            if Chunks in [type(block.columns[at]) for block in columns.blocks]
        ]
        self.plain: Any = None

    @classmethod
    def of(cls, columns: Columns) -> "_Unpacker":
        own: _Unpacker = columns.unpacker or cls(columns)
        columns.unpacker = own
        return own


def handle(kernel: ModuleType, columns: Columns, positions: Array, reads: Reads) -> Any:
    """Returns a handle that has at least what is read at these positions, int64[B, 8]."""
    if reads.columns.isdisjoint(_Unpacker.of(columns).compressed):
        return plain_handle(kernel, columns)
    return _on_drawn_rows(kernel, columns, positions, reads)


def plain_handle(kernel: ModuleType, columns: Columns) -> Any:
    """Returns a handle on all rows of the columns that have no chunks."""
    if (own := _Unpacker.of(columns)).plain is None:
        (sizes := own.sizes.copy())[own.compressed] = 0
        arrays = chunks.left_out(column for block in columns.blocks for column in block.columns)
        own.plain = kernel.attach(columns.extents, sizes, arrays)
    return own.plain


def _on_drawn_rows(kernel: ModuleType, columns: Columns, positions: Array, reads: Reads) -> Any:
    """Each extent of the drawn rows becomes a block: views of arrays, and copies out of chunks."""
    own, drawn = columns.unpacker, positions[positions[:, POSITION_COUNT] > 0]
    rows, lasts = drawn[:, POSITION_ROW], drawn[:, POSITION_ROW] + drawn[:, POSITION_STEPS]
    firsts = rows - np.minimum(drawn[:, POSITION_NUMBER], reads.history)
    lines = extents.within(columns.extents, merged(firsts, lasts + 1))
    is_skipped = [False] * len(lines)
    if reads.throughout.isdisjoint(own.compressed) and (lasts - rows > chunks.MOST_ROWS).any():
        ends = merged(np.append(firsts, lasts - reads.history), np.append(rows, lasts) + 1)
        between = extents.outside(lines, ends)
        lines = extents.in_order(extents.within(lines, ends), between)
        is_skipped = np.isin(lines[:, FIRST], between[:, FIRST]).tolist()
        blank = np.empty(between[:, ROWS].max(initial=0) * own.sizes.max(), np.uint8)
    width, arrays = len(own.sizes), [_NOTHING] * (len(lines) * len(own.sizes))
    for i, (_, n, block, offset) in enumerate(lines.tolist()):
        held, wanted = columns.blocks[block].columns, slice(offset, offset + n)
        for at in reads.columns:
            is_blank = is_skipped[i] and at in own.compressed
            arrays[i * width + at] = blank if is_blank else held[at][wanted]
    lines[:, BLOCK], lines[:, OFFSET] = np.arange(len(lines)), 0
    sizes = np.zeros_like(own.sizes)
    sizes[[*reads.columns]] = own.sizes[[*reads.columns]]
    return kernel.attach(lines, sizes, tuple(arrays))
