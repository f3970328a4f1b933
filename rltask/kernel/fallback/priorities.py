"""Between steps' rows, their priorities' slots, and the items that start at them.

The functions take Slots, a tuple of: `bits`, since a page is 2 ** bits consecutive rows that get as
many consecutive slots; `pages`, the page of each such run of slots, or FREE; `slots`, of dtype
SLOT; and `cells`, a hash table with linear probing, in which an int32 is a page's index or -1.
Some then take `bounds`, a binary heap: node i is the greater of nodes 2i and 2i + 1, and the
second half has for each run of slots a number that none of its priorities exceeds.
"""

import math
from typing import Any

import numpy as np

from rltask.kernel.fallback import tree
from rltask.kernel.fallback.positions import starts_at
from rltask.kernel.layout import (
    FLAGS,
    GONE,
    ID,
    ROW,
    RUN_COUNT,
    RUN_ID,
    RUN_ROW,
    RUN_SEQ,
    STEPS,
    Rule,
)
from rltask.values.fields import Array, expand

FREE = -1
Slots = tuple[int, Array, Array, Array]


def _homes(cells: Array, pages: Array) -> Array:
    mixed = pages.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)
    return np.asarray(mixed.astype(np.int64) * len(cells) >> 32)


def insert(cells: Array, pages: Array, indexes: Array) -> None:
    """Enters into the hash table where some pages are, of which it has none yet."""
    at = _homes(cells, pages)
    while len(at):
        is_empty = cells[at] < 0
        cells[at[is_empty]] = indexes[is_empty]
        is_left = cells[at] != indexes
        at, indexes = (at[is_left] + 1) % len(cells), indexes[is_left]


def slots_of(bits: int, pages: Array, cells: Array, rows: Array) -> Array:
    """Returns each row's slot, or -1."""
    slots, left = np.full(len(rows), -1), np.flatnonzero(rows > 0)
    at = _homes(cells, rows[left] >> bits)
    while (is_used := cells[at] >= 0).any():
        left, at = left[is_used], at[is_used]
        is_own = pages[indexes := cells[at].astype(np.int64)] == rows[left] >> bits
        slots[left[is_own]] = (indexes[is_own] << bits) + rows[left[is_own]] % 2**bits
        left, at = left[~is_own], (at[~is_own] + 1) % len(cells)
    return slots


def power(values: Array, exponent: float) -> Array:
    """Returns values ** exponent to 11 digits, and 0 for 0. No other is less than 2 ** -1021.

    It only adds, multiplies and divides, so that every machine gets the same bits.
    """
    if exponent == 1:
        return values
    m, whole = np.frexp(values)
    m, whole = np.where(is_low := m < math.sqrt(0.5), 2 * m, m), whole - is_low
    s, ln2 = (m - 1) / (m + 1), 0.6931471805599453
    series = np.polyval([1 / j for j in range(13, 0, -2)], s * s)  # ln m = 2 atanh s
    log = np.maximum(exponent * (whole + series * (s * (2 / ln2))), -1021)
    series = np.polyval(
        [1 / math.factorial(j) for j in range(9, -1, -1)], (log - log.round()) * ln2
    )
    return np.asarray(np.ldexp(series, log.round().astype(np.int32)) * (values > 0))


def _set_bound(bounds: Array, at: int, value: float) -> None:
    bounds[at] = value
    while at := at // 2:
        bounds[at] = max(bounds[2 * at], bounds[2 * at + 1])


def _set_values(bits: int, slots: Array, bounds: Array, where: Array, values: Array) -> None:
    slots["value"][where] = values  # NumPy documents that the last value is the one kept.
    nodes = (len(slots) + where) >> bits
    while (rises := (nodes > 0) & (bounds[nodes] < values)).any():
        np.maximum.at(bounds, nodes[rises], values := values[rises])
        nodes = nodes[rises] // 2


def _is_held(entries: Array, rows: Array) -> Array:
    offsets = rows - entries[:, ROW]
    return np.asarray(
        (offsets >= 0) & (offsets < entries[:, STEPS]) & (entries[:, FLAGS] & GONE == 0)
    )


def highest(own: Slots, bounds: Array, table: Array, /) -> float:
    """Returns the highest priority that a held step has, or 0. It lowers bounds until it knows."""
    bits, pages, slots, _ = own
    n = len(pages)
    for _ in range(n):
        at = 1
        while at < n:
            at = 2 * at + int(bounds[2 * at + 1] > bounds[2 * at])
        page = slots[(at - n) << bits :][: 2**bits]
        rows = (pages[at - n] << bits) + np.arange(2**bits)
        best = page["value"].max(initial=0, where=_is_held(table[page["owner"]], rows))
        if best >= bounds[at]:
            break
        _set_bound(bounds, at, best)
    return float(bounds[1]) if n else 0.0


def enrol(
    own: Slots,
    bounds: Array,
    table: Array,
    runs: Array,
    since: int,
    value: float,
    taken: int,
    /,
) -> int | None:
    """Gives the slots of the runs' steps from a seq on their owners, and a value unless it is -1.

    A step with no slot takes the first free page, of which there is none before the index `taken`.
    Returns that index anew, or None if the pages have run out.
    """
    bits, pages, slots, cells = own
    late = np.clip(since - runs[:, RUN_SEQ], 0, runs[:, RUN_COUNT])
    counts = runs[:, RUN_COUNT] - late
    at = slots_of(bits, pages, cells, rows := expand(runs[:, RUN_ROW] + late, counts))
    if (at < 0).any():
        new = rows[at < 0] >> bits
        new = new[np.sort(np.unique(new, return_index=True)[1])]
        free = np.flatnonzero(pages == FREE)[: len(new)]
        insert(cells, new[: len(free)], free)
        pages[free] = new[: len(free)]
        if len(free) < len(new):
            return None
        at, taken = slots_of(bits, pages, cells, rows), int(free[-1])
    slots["owner"][at] = np.repeat(table[:, ID].searchsorted(runs[:, RUN_ID]), counts)
    if value >= 0:
        _set_values(bits, slots, bounds, at, np.full(len(at), value))
    return taken


def prioritize(
    own: Slots,
    bounds: Array,
    table: Array,
    keys: Array,
    given: Array,
    watchers: dict[Any, Any],
    threads: int,
    /,
) -> bool:
    """Gives the steps that have slots their priorities, or returns False if one is not valid.

    A repeated key takes its last value. The watchers are the odds whose trees lie over the slots.
    """
    rows, given = keys.reshape(-1).view("<i8"), given.reshape(-1)
    if not ((given >= 0) & (given <= np.finfo(np.float32).max)).all():
        return False
    bits, pages, slots, cells = own
    found = np.flatnonzero((at := slots_of(bits, pages, cells, rows)) >= 0)
    _set_values(bits, slots, bounds, at := at[found], given[found])
    for odds in watchers.copy().values():  # The collector may remove one.
        owners, stride = slots["owner"][at], Rule(*odds.rule.tolist()).stride
        where = at[starts_at(stride, table[owners], odds.spans[owners], rows[found])]
        tree.assign(odds.nodes, odds.leaves, where, power(slots["value"][where], odds.alpha))
    return True


def are_plain(keys: Any, given: Any, /) -> bool:
    """Says whether they are contiguous arrays: uint32[..., 2], and float32 or float64[...]."""
    return (
        all(type(own) is np.ndarray and own.flags.c_contiguous for own in (keys, given))
        and (keys.dtype, keys.shape) == (np.uint32, (*given.shape, 2))
        and given.dtype in (np.float32, np.float64)
    )
