"""An index with a sum tree, and the draws from it. `layout.By` says what its leaves are."""

from typing import Any, NamedTuple

import numpy as np

from rltask.kernel.fallback import tree
from rltask.kernel.fallback.gathering import weighed
from rltask.kernel.fallback.positions import (
    Placed,
    counted,
    place,
    spans_of,
    starts_at,
    starts_of,
    weigh,
)
from rltask.kernel.fallback.priorities import power, slots_of
from rltask.kernel.layout import POSITION_SIZE, ROW, SPAN_COUNT, SPAN_FIRST, START, By, Rule
from rltask.values.fields import Array, expand


class Odds(NamedTuple):
    spans: Array
    rule: Array
    length: int  # An item's greatest.
    nodes: Array
    leaves: int
    by: By
    threads: int  # Among so many, the C extension shares a large draw.
    slots: Any = None  # By.MASS, as in `fallback.priorities`.
    alpha: float = 1


def odds(*given: Any) -> Any:
    """Returns a handle on the fields of Odds."""
    return Odds(*given)


def reweigh(odds: Odds, table: Array, epochs: Array, where: Array, /) -> None:
    """As `weigh`, and updates the tree."""
    if odds.by == By.MASS:
        _reweigh_slots(odds, table, epochs, where)
    else:
        counts = counted(odds.spans, odds.rule, table, epochs, where)
        tree.assign(odds.nodes, odds.leaves, where, counts if odds.by == By.ITEM else counts > 0)


def _reweigh_slots(odds: Odds, table: Array, epochs: Array, where: Array) -> None:
    spans, rule, (bits, pages, slots, cells) = odds.spans, odds.rule, odds.slots
    old = spans[where := np.unique(where)]
    weigh(spans, rule, table, epochs, where)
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
        tree.assign(odds.nodes, odds.leaves, at, power(slots["value"][at], odds.alpha) * are_items)


def uniforms(generator: np.random.Generator, n: int) -> Array:
    """Returns n numbers in [0, 1): those of SplitMix64, seeded by one of the generator's."""
    x = np.arange(1, n + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x += np.uint64(generator.bit_generator.random_raw())
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    return np.asarray((x >> np.uint64(11)) * 2.0**-53)


def choose(
    odds: Odds,
    table: Array,
    generator: np.random.Generator,
    beta: float,
    positions: Array,
    weights: Any = None,
    /,
) -> Placed | None:
    """As `place`, for random items. Returns None, and leaves the generator, if all leaves are 0.

    By.MASS, it writes to the float32 `weights` (the least mass / the item's own) ** beta.
    """
    spans, rule, nodes = odds.spans, odds.rule, odds.nodes
    if not nodes[-1]:
        return None
    at, items = tree.descend(nodes, odds.leaves, uniforms(generator, len(positions)))
    if odds.by == By.TRAJECTORY:
        items = items * spans_of(table, spans, rule, at)[1]
    elif odds.by == By.MASS:
        weights[:] = power(np.maximum(nodes[-1] / nodes[at], np.finfo(float).tiny), beta)
        bits, pages, slots, _ = odds.slots
        at, rows = slots["owner"][at], (pages[at >> bits] << bits) + at % 2**bits
        origin, stride = table[at, ROW] - table[at, START], Rule(*rule.tolist()).stride or 1
        items = (rows - origin) // stride - (spans[at, SPAN_FIRST] - origin) // stride
    return place(spans, rule, table, odds.length, positions, np.array([at, items], np.int64))


def draw(
    odds: Odds,
    table: Array,
    generator: np.random.Generator,
    beta: float,
    plan: Any,
    columns: Any,
    gamma: float,
    spares: list[Any],
    /,
) -> Any:
    """As `choose` and then `gather`, for items with no burn-in. It does not look for stale returns.

    If it fails, the generator is as it was.
    """
    positions, weights = np.empty((plan[2], POSITION_SIZE), np.int64), np.ones(plan[2], np.float32)
    before = generator.bit_generator.state
    try:
        placed = choose(odds, table, generator, beta, positions, weights)
        return placed and weighed(positions, plan, columns, gamma, weights)
    except BaseException:
        generator.bit_generator.state = before
        raise
