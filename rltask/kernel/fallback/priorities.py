"""Between steps' rows, their priorities' slots, and the items that start at them.

Each function begins with the same three: `bits`, since a page is 2 ** bits consecutive rows that
get as many consecutive slots; `pages`, the page of each such run of slots; and `slots`, of dtype
SLOT. Some then take `bounds`, a binary heap: node i is the greater of nodes 2i and 2i + 1, and the
second half has for each run of slots a number that none of its priorities exceeds.
"""

import numpy as np

from rltask.kernel.fallback import tree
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
    STEPS,
)
from rltask.values.fields import Array, expand


def slots_of(bits: int, order: Array, rows: Array) -> Array:
    """Returns each row's slot, or -1.

    `order[0]` has the pages sorted, and then one beyond every row's. `order[1]` says where each is.
    """
    wanted = rows >> bits
    at = order[0].searchsorted(wanted).clip(max=order.shape[1] - 1)
    slots = rows + ((order[1, at] - wanted) << bits)
    return np.where((order[0, at] == wanted) & (rows > 0), slots, -1)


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


def highest(bits: int, pages: Array, slots: Array, bounds: Array, table: Array, /) -> float:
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
    bounds: Array,
    order: Array,
    table: Array,
    runs: Array,
    since: int,
    value: float,
    /,
) -> bool:
    """Gives the slots of the runs' steps from a seq on their owners, and a value unless it is -1.

    Returns False, perhaps after doing some, if a step has no slot.
    """
    late = np.clip(since - runs[:, RUN_SEQ], 0, runs[:, RUN_COUNT])
    counts = runs[:, RUN_COUNT] - late
    at = slots_of(bits, order, expand(runs[:, RUN_ROW] + late, counts))
    if (at < 0).any():
        return False
    slots["owner"][at] = np.repeat(table[:, ID].searchsorted(runs[:, RUN_ID]), counts)
    if value >= 0:
        _set_values(bits, slots, bounds, at, np.full(len(at), value))
    return True


def moved(bits: int, pages: Array, slots: Array, order: Array, old: Array, new: Array, /) -> Array:
    """Returns the slots of the rows that have joined some spans, or left them."""
    spans = np.stack([old, new])
    first = spans[:, :, SPAN_FIRST]
    end = first + spans[:, :, SPAN_COUNT]
    starts = np.concatenate([first, np.maximum(first, end[::-1])]).ravel()
    stops = np.concatenate([np.minimum(end, first[::-1]), end]).ravel()
    return slots_of(bits, order, expand(starts, np.maximum(stops - starts, 0)))


def prioritize(
    bits: int,
    pages: Array,
    slots: Array,
    bounds: Array,
    order: Array,
    table: Array,
    keys: Array,
    given: Array,
    where: Array,
    values: Array,
    /,
) -> int | None:
    """Gives the steps that are held their priorities, or returns None if one is not valid.

    Returns how many those are, and writes their slots and priorities to the start
    of `where` and `values`. A repeated key takes its last value.
    """
    rows, given = keys.reshape(-1).view("<i8"), given.reshape(-1)
    if not ((given >= 0) & (given <= np.finfo(np.float32).max)).all():
        return None
    if not len(slots):
        return 0
    at = slots_of(bits, order, rows)
    is_held = (at >= 0) & _is_held(table[slots["owner"][at]], rows)
    at, n = at[is_held], int(is_held.sum())
    _set_values(bits, slots, bounds, at, given[is_held])
    where[:n], values[:n] = at, slots["value"][at]
    return n


def _items_at(bits: int, pages: Array, slots: Array, spans: Array, where: Array) -> Array:
    """Returns the item that starts at each of some slots, or -1."""
    own = spans[slots["owner"][where]]
    items = (pages[where >> bits] << bits) + where % 2**bits - own[:, SPAN_FIRST]
    return np.where((items >= 0) & (items < own[:, SPAN_COUNT]), items, -1)


def reprice(
    bits: int,
    pages: Array,
    slots: Array,
    spans: Array,
    nodes: Array,
    where: Array,
    masses: Array,
    /,
) -> None:
    """Sets a sum tree's leaves for some slots to their masses, or to 0 where no item starts."""
    masses[_items_at(bits, pages, slots, spans, where) < 0] = 0
    tree.assign(nodes, max(len(slots), 1), where, masses)


def pick(
    bits: int,
    pages: Array,
    slots: Array,
    spans: Array,
    nodes: Array,
    numbers: Array,
    found: Array,
    /,
) -> None:
    """Takes uniform numbers down that tree, and writes to `found` the entries and their items.

    Each of the numbers becomes the least mass over the mass of its item.
    """
    tree.descend(nodes, len(slots), numbers, False, found)
    where = found[0].copy()
    numbers[:] = nodes[-1] / nodes[where]
    found[0], found[1] = slots["owner"][where], _items_at(bits, pages, slots, spans, where)
