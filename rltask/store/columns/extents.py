"""Extents: which rows lie where in which block, as int64[n, 4] in the order of their rows.

An extent is `ROWS` consecutive rows of one lane from `FIRST` on, which lie in `BLOCK` from its row
`OFFSET` on. Ranges are int64[n, 2]: a first row, and the one after the last. They are in order too.
"""

from collections.abc import Sequence

import numpy as np

from rltask.store.tables.table import merged
from rltask.values.fields import Array, expand

FIRST, ROWS, BLOCK, OFFSET = range(4)
NONE = np.zeros((0, 4), np.int64)

Ranges = Array | Sequence[tuple[int, int]]


def as_array(ranges: Ranges) -> Array:
    return np.ascontiguousarray(ranges, np.int64).reshape(-1, 2)


def lines(firsts: Array, rows: Array, blocks: Array | int, offsets: Array | int) -> Array:
    made = np.empty((len(firsts), 4), np.int64)
    made[:, FIRST], made[:, ROWS], made[:, BLOCK], made[:, OFFSET] = firsts, rows, blocks, offsets
    return made


def end_to_end(ranges: Array) -> Array:
    """Returns the extents of a block 0 that has just these ranges."""
    rows = ranges[:, 1] - ranges[:, 0]
    return lines(ranges[:, 0], rows, 0, rows.cumsum() - rows)


def ranges_of(extents: Array) -> Array:
    return merged(extents[:, FIRST], extents[:, FIRST] + extents[:, ROWS])


def cut(extents: Array, step: int) -> Array:
    """Returns the same rows in extents of which none goes on past a multiple of `step`."""
    lowest = extents[:, FIRST] // step
    counts = (extents[:, FIRST] + extents[:, ROWS] - 1) // step + 1 - lowest
    starts = expand(lowest, counts) * step
    return _clipped(extents.repeat(counts, 0), starts, starts + step)


def holders(extents: Array, rows: Array) -> Array:
    """Returns the index of the last extent that begins at or before each row, or -1."""
    return extents[:, FIRST].searchsorted(rows, "right") - 1


def in_order(*parts: Array) -> Array:
    whole = np.concatenate([NONE, *parts])
    return whole.take(whole[:, FIRST].argsort(kind="stable"), 0)


def within(extents: Array, ranges: Array) -> Array:
    """Returns what the extents have of some ranges."""
    if not len(extents):
        return NONE
    starts, stops = ranges.T
    lowest = np.maximum(holders(extents, starts), 0)
    counts = np.maximum(holders(extents, stops - 1) + 1 - lowest, 0)
    parts = extents.take(expand(lowest, counts), 0)
    return _clipped(parts, starts.repeat(counts), stops.repeat(counts))


def outside(extents: Array, ranges: Array) -> Array:
    """Returns what the extents have of all other rows."""
    return within(extents, np.concatenate([[0], ranges.ravel(), [2**62]]).reshape(-1, 2))


def _clipped(parts: Array, starts: Array, stops: Array) -> Array:
    firsts = np.maximum(parts[:, FIRST], starts)
    parts[:, ROWS] = np.minimum(parts[:, FIRST] + parts[:, ROWS], stops) - firsts
    parts[:, OFFSET] += firsts - parts[:, FIRST]
    parts[:, FIRST] = firsts
    return parts.compress(parts[:, ROWS] > 0, 0)


def padded(parts: Array, ranges: Array) -> Array:
    """Returns what is `within` some ranges, with extents in a block of -1 for the rest of them."""
    if parts[:, ROWS].sum() == np.diff(ranges).sum():
        return parts
    firsts = np.sort(np.append(ranges[:, 0], parts[:, FIRST] + parts[:, ROWS]))
    rows = np.sort(np.append(ranges[:, 1], parts[:, FIRST])) - firsts
    return in_order(parts, lines(firsts, rows, -1, 0)[rows > 0])
