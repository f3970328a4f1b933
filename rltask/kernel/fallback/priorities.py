"""Between steps' rows, their priorities' slots, and the items that start at them.

The functions take the same four: `bits`, since a page is 2 ** bits consecutive rows that get as
many consecutive slots; `pages`, the page of each such run of slots, or FREE; `slots`, of dtype
SLOT; and `cells`, a hash table with linear probing, in which an int32 is a page's index or -1.
Some then take `bounds`, a binary heap: node i is the greater of nodes 2i and 2i + 1, and the
second half has for each run of slots a number that none of its priorities exceeds.
"""

import math
from typing import Any

import numpy as np

from rltask.kernel.fallback import tree
from rltask.kernel.fallback.positions import Placed, place, starts_at, starts_of, weigh
from rltask.kernel.layout import (
    FLAGS,
    GONE,
    ID,
    ROW,
    RUN_COUNT,
    RUN_ID,
    RUN_ROW,
    RUN_SEQ,
    SPAN_COUNT,
    SPAN_FIRST,
    START,
    STEPS,
    Rule,
)
from rltask.values.fields import Array, expand

FREE = -1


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


def highest(
    bits: int, pages: Array, slots: Array, cells: Array, bounds: Array, table: Array, /
) -> float:
    """Returns the highest priority that a held step has, or 0. It lowers bounds until it knows."""
    n = len(pages)
    for _ in range(n):
        at = 1
        while at < n:
            at = 2 * at + int(bounds[2 * at + 1] > bounds[2 * at])
        own, rows = (
            slots[(at - n) << bits :][: 2**bits],
            (pages[at - n] << bits) + np.arange(2**bits),
        )
        best = own["value"].max(initial=0, where=_is_held(table[own["owner"]], rows))
        if best >= bounds[at]:
            break
        _set_bound(bounds, at, best)
    return float(bounds[1]) if n else 0.0


def enrol(
    bits: int,
    pages: Array,
    slots: Array,
    cells: Array,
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


def reweigh(
    table: Array,
    spans: Array,
    rule: Array,
    epochs: Array,
    where: Array,
    bits: int,
    pages: Array,
    slots: Array,
    cells: Array,
    nodes: Array,
    alpha: float,
    /,
) -> None:
    """As `weigh`, and updates a sum tree: priority ** alpha where an item starts, or else 0."""
    old = spans[where := np.unique(where)]
    weigh(table, spans, rule, epochs, where, np.empty(len(where)))
    new, entries, wants = spans[where], table[where], Rule(*rule.tolist())
    firsts, counts = (np.array([old[:, at], new[:, at]]) for at in (SPAN_FIRST, SPAN_COUNT))
    ends = np.where(counts, starts_of(wants, entries, firsts, counts - 1) + 1, firsts)
    # The rows that only one of the two spans has, and the first, which a stride may make an item.
    starts = np.concatenate([*firsts, *np.maximum(firsts, ends[::-1])])
    stops = np.concatenate([*np.minimum(ends, np.maximum(firsts[::-1], firsts + 1)), *ends])
    rows = expand(starts, sizes := np.maximum(stops - starts, 0))
    if len(at := slots_of(bits, pages, cells, rows)):
        own = np.repeat(np.arange(len(starts)) % len(where), sizes)
        are_items = starts_at(wants.stride, entries[own], new[own], rows)
        tree.assign(nodes, len(slots), at, power(slots["value"][at], alpha) * are_items)


def prioritize(
    bits: int,
    pages: Array,
    slots: Array,
    cells: Array,
    bounds: Array,
    table: Array,
    keys: Array,
    given: Array,
    watchers: dict[Any, Any],
    threads: int,
    /,
) -> bool:
    """Gives the steps that are held their priorities, or returns False if one is not valid.

    A repeated key takes its last value. A watcher is such a tree's (spans, stride, nodes, alpha).
    """
    rows, given = keys.reshape(-1).view("<i8"), given.reshape(-1)
    if not ((given >= 0) & (given <= np.finfo(np.float32).max)).all():
        return False
    held = np.flatnonzero((at := slots_of(bits, pages, cells, rows)) >= 0)
    held = held[_is_held(table[slots["owner"][at[held]]], rows[held])]
    _set_values(bits, slots, bounds, at := at[held], given[held])
    for spans, stride, nodes, alpha in watchers.copy().values():  # The collector may remove one.
        owners = slots["owner"][at]
        where = at[starts_at(stride, table[owners], spans[owners], rows[held])]
        tree.assign(nodes, max(len(slots), 1), where, power(slots["value"][where], alpha))
    return True


def pick(
    table: Array,
    spans: Array,
    rule: Array,
    length: int,
    positions: Array,
    generator: np.random.Generator,
    bits: int,
    pages: Array,
    slots: Array,
    cells: Array,
    nodes: Array,
    beta: float,
    weights: Array,
    threads: int,
    /,
) -> Placed | None:
    """Draws from such a tree, or returns None if all its masses are 0.

    Writes to the float32 `weights` (the least mass / the item's own) ** beta.
    """
    if not (total := tree.total_of(nodes, max(len(slots), 1))):
        return None
    at, _ = tree.descend(nodes, len(slots), generator.random(len(positions)) * total)
    weights[:] = power(np.maximum(nodes[-1] / nodes[at], np.finfo(float).tiny), beta)
    entries, rows = slots["owner"][at], (pages[at >> bits] << bits) + at % 2**bits
    origin, stride = table[entries, ROW] - table[entries, START], Rule(*rule.tolist()).stride or 1
    items = (rows - origin) // stride - (spans[entries, SPAN_FIRST] - origin) // stride
    found = np.stack([entries, items])
    return place(table, spans, rule, length, positions, found)
