"""Which items each trajectory has, and the positions of those that are drawn.

Each function begins with an index: the `table`, its `spans` and a Rule. `spans` is empty if the
index keeps none, and every SINCE is then 0. A draw goes on with the items' greatest `length` and
the `positions` to write. It returns their least and greatest width, which includes the blank part
of a margin, and whether the stored returns of any of their trajectories are stale.
"""

import numpy as np

from rltask.episodes.trajectory import OPEN
from rltask.kernel import layout
from rltask.kernel.fallback import tree
from rltask.kernel.layout import EPOCH, FLAGS, FLOOR, FRESH, ROW, START, STEPS, Rule
from rltask.values.fields import Array

Placed = tuple[int, int, bool]


def spans_of(table: Array, spans: Array, rule: Array, where: Array) -> tuple[Array, Array]:
    """Returns the row of some entries' first items, and how many they have."""
    wants, entries = Rule(*rule.tolist()), table[where]
    rows, flags = entries[:, ROW], entries[:, FLAGS]
    first = np.maximum(rows, spans[where, layout.SPAN_SINCE] if len(spans) else 0)
    has_lost_frames = entries[:, FLOOR] > rows - entries[:, START]
    first = np.maximum(first, np.where(has_lost_frames, entries[:, FLOOR] + wants.history, 0))
    steps = rows + entries[:, STEPS] - first
    count = np.maximum(steps + wants.margin - wants.length + 1, 1)
    if wants.live_length:
        count = np.where(flags & layout.LIVE, np.maximum(steps - wants.live_length + 1, 0), count)
    count[(flags & layout.GONE > 0) | (steps + wants.margin < wants.min_length)] = 0
    if wants.whole:
        count[(flags & layout.HEADLESS > 0) | (first > rows)] = 0
    return first, count


def weigh(
    table: Array, spans: Array, rule: Array, epochs: Array, where: Array, counts: Array, /
) -> None:
    """Updates `spans[where]`, and writes their counts to the float64 `counts`.

    If `epochs`, which is sorted, has any ids, then other epochs' trajectories have no item.
    """
    first, count = spans_of(table, spans, rule, where)
    if len(epochs):
        count[~np.isin(table[where, EPOCH], epochs)] = 0
    if len(spans):
        spans[where, layout.SPAN_FIRST], spans[where, layout.SPAN_COUNT] = first, count
    counts[:] = count


def place(
    table: Array, spans: Array, rule: Array, length: int, positions: Array, found: Array, /
) -> Placed:
    """Draws item `found[1, i]` of entry `found[0, i]`, or padding for entry -1."""
    entries, rows = table[found[0]], spans_of(table, spans, rule, found[0])[0] + found[1]
    left = entries[:, ROW] + entries[:, STEPS] - rows
    widths = np.minimum(left + Rule(*rule.tolist()).margin, length) * (found[0] != -1)
    count = np.clip(left + 1, 0, widths)
    ending = np.where(left <= widths, entries[:, FLAGS] & layout.ENDING, OPEN)
    number = entries[:, START] + rows - entries[:, ROW]
    columns = [rows, count, np.clip(left, 0, count), ending, number, left, found[0]]
    positions[:] = np.stack(columns, axis=1)
    positions[found[0] == -1, : layout.POSITION_ENTRY] = 0
    is_stale = (entries[:, FLAGS] & layout.LAZY > 0) & (entries[:, FRESH] != rows + left)
    return int(widths.min()), int(widths.max()), bool(is_stale[found[0] != -1].any())


def choose(
    table: Array,
    spans: Array,
    rule: Array,
    length: int,
    positions: Array,
    generator: np.random.Generator,
    nodes: Array,
    leaves: int,
    guide: Array,
    by_trajectory: bool,
    /,
) -> Placed | None:
    """Draws units of a sum tree whose leaves are the entries' counts, or returns None if all are 0.

    If it is `by_trajectory`, a second number chooses among the entry's items. `guide` is int64
    memory for the C extension. Its first number is set to 0 whenever the tree changes.
    """
    if not (total := tree.total_of(nodes, leaves)):
        return None
    uniforms = generator.random((len(positions), 1 + by_trajectory)).T
    entries, items = tree.descend(nodes, leaves, _below(uniforms[0], total))
    if by_trajectory:
        items = _below(uniforms[1], spans_of(table, spans, rule, entries)[1])
    return place(table, spans, rule, length, positions, np.array([entries, items], np.int64))


def _below(uniforms: Array, n: Array | float) -> Array:
    return np.asarray(np.minimum(np.floor(uniforms * n), n - 1))
