"""Extents: which rows lie where in which block, as int64[n, 4] in the order of their rows.

An extent is `ROWS` consecutive rows of one lane from `FIRST` on, which lie in `BLOCK` from its row
`OFFSET` on. Ranges are int64[n, 2]: a first row, and the one after the last. They are in order too.
"""

from collections.abc import Sequence

import numpy as np

from rltask.kernel.layout import LANE_ROWS
from rltask.values.fields import Array, expand

FIRST, ROWS, BLOCK, OFFSET = range(4)
NONE = np.zeros((0, 4), np.int64)
_LANE_BITS = LANE_ROWS.bit_length() - 1

Range = tuple[int, int]
Ranges = Array | Sequence[Range]


def bounds_of(ranges: Ranges) -> tuple[Array, Array]:
    """Returns the starts and the stops."""
    both = np.asarray(ranges, np.int64).reshape(-1, 2)
    return both[:, 0], both[:, 1]


def lanes_of(rows: Array) -> Array:
    return rows >> _LANE_BITS


def count_lanes(rows: Array) -> int:
    """Returns how many lanes some sorted rows lie in, and at least 1."""
    lanes = lanes_of(rows)
    return 1 + int(np.count_nonzero(lanes[1:] != lanes[:-1]))


def lines(firsts: Array, rows: Array, blocks: Array | int, offsets: Array | int) -> Array:
    made = np.empty((len(firsts), 4), np.int64)
    made[:, FIRST], made[:, ROWS], made[:, BLOCK], made[:, OFFSET] = firsts, rows, blocks, offsets
    return made


def holders(extents: Array, rows: Array) -> Array:
    """Returns the index of the last extent that begins at or before each row, or -1."""
    return extents[:, FIRST].searchsorted(rows, "right") - 1


def _spanned(extents: Array, starts: Array, stops: Array) -> tuple[Array, Array]:
    """Pairs the index of each range with its start's holder, and with each later extent in it."""
    lowest = holders(extents, starts)
    counts = np.maximum(holders(extents, stops - 1) - lowest, 0) + 1
    return np.arange(len(starts)).repeat(counts), expand(lowest, counts)


def within(extents: Array, starts: Array, stops: Array) -> Array:
    """Returns what the extents have of some ranges."""
    if not len(extents):
        return NONE
    own, at = _spanned(extents, starts, stops)
    parts = extents.take(at, 0)
    firsts = np.maximum(parts[:, FIRST], starts[own])
    parts[:, ROWS] = np.minimum(parts[:, FIRST] + parts[:, ROWS], stops[own]) - firsts
    parts[:, OFFSET] += firsts - parts[:, FIRST]
    parts[:, FIRST] = firsts
    return parts.compress((parts[:, ROWS] > 0) & (at >= 0), 0)


def gaps(extents: Array, starts: Array, stops: Array) -> tuple[Array, Array, Array]:
    """Returns what they lack of some ranges: each gap's range, its first row, and its stop.

    That stop is where the next extent begins, which may be beyond the range.
    """
    own, at = _spanned(extents, starts, stops)
    firsts, ends = starts[own], np.full(len(own), 2**62)
    if len(extents):
        before, after = extents.take(at, 0), extents.take(at + 1, 0, mode="clip")
        firsts = np.maximum(firsts, (before[:, FIRST] + before[:, ROWS]) * (at >= 0))
        ends = np.where(at + 1 < len(extents), after[:, FIRST], ends)
    is_gap = firsts < np.minimum(ends, stops[own])
    return own[is_gap], firsts[is_gap], ends[is_gap]


def laid_out(firsts: Array, rows: Array, longest: Array) -> tuple[Array, list[int]]:
    """Returns extents for some ranges, and the sizes of their blocks.

    Block k has about the kth `longest` rows of each lane, so that its extents go at one time.
    """
    counts = -(-rows // longest)
    own = np.arange(len(rows)).repeat(counts)
    done = expand(0 * counts, counts) * (longest := longest[own])
    before, lanes = rows.cumsum() - rows, lanes_of(firsts)
    blocks = ((before - before[lanes.searchsorted(lanes)])[own] + done) // longest
    made = lines(firsts[own] + done, np.minimum(rows[own] - done, longest), blocks, 0)
    order, sizes = blocks.argsort(kind="stable"), rows_by_block(made, 0)
    lengths = made[order, ROWS]
    made[order, OFFSET] = lengths.cumsum() - lengths - (sizes.cumsum() - sizes)[blocks[order]]
    return made, sizes.tolist()


def rows_by_block(extents: Array, n_blocks: int) -> Array:
    return np.bincount(extents[:, BLOCK], extents[:, ROWS], n_blocks).astype(np.int64)


def rows_by_lane(extents: Array, stops: Array) -> Array:
    """Returns about how many rows each of some lanes has before a row of its own."""
    totals, firsts = np.append(0, extents[:, ROWS].cumsum()), extents[:, FIRST]
    lowest = firsts.searchsorted(lanes_of(stops) * LANE_ROWS)
    return np.asarray(totals[firsts.searchsorted(stops)] - totals[lowest])


def joined(old: Array, new: Array) -> Array:
    """Returns both in order."""
    places = old[:, FIRST].searchsorted(new[:, FIRST]) + np.arange(len(new))
    is_old, both = np.ones(len(old) + len(new), bool), np.empty((len(old) + len(new), 4), np.int64)
    is_old[places] = False
    whole = both.view("V32").ravel()
    whole[is_old], whole[places] = old.view("V32").ravel(), new.view("V32").ravel()
    return both
