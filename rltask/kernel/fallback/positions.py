"""Which items each trajectory has, and the positions of those that are drawn."""

import numpy as np

from rltask.episodes.trajectory import OPEN
from rltask.kernel import layout
from rltask.kernel.layout import EPOCH, FLAGS, FLOOR, ROW, START, STEPS, Rule
from rltask.values.fields import Array


def weigh(
    table: Array, where: Array, rule: Array, epochs: Array, spans: Array, counts: Array, /
) -> None:
    """Updates `spans[where]` by a Rule, and writes their counts to the float64 `counts`.

    If `epochs`, which is sorted, has any ids, then other epochs' trajectories have no item.
    """
    wants, entries = Rule(*rule.tolist()), table[where]
    rows, flags = entries[:, ROW], entries[:, FLAGS]
    first = np.maximum(rows, spans[where, layout.SPAN_SINCE])
    has_lost_frames = entries[:, FLOOR] > rows - entries[:, START]
    first = np.maximum(first, np.where(has_lost_frames, entries[:, FLOOR] + wants.history, 0))
    steps = rows + entries[:, STEPS] - first
    count = np.maximum(steps + wants.margin - wants.length + 1, 1)
    if wants.live_length:
        count = np.where(flags & layout.LIVE, np.maximum(steps - wants.live_length + 1, 0), count)
    count[(flags & layout.GONE > 0) | (steps + wants.margin < wants.min_length)] = 0
    if wants.whole:
        count[(flags & layout.HEADLESS > 0) | (first > rows)] = 0
    if len(epochs):
        count[~np.isin(entries[:, EPOCH], epochs)] = 0
    spans[where, layout.SPAN_FIRST], spans[where, layout.SPAN_COUNT] = first, count
    counts[:] = count


def place(
    table: Array, spans: Array, found: Array, length: int, margin: int, positions: Array, /
) -> tuple[int, int]:
    """Writes the position of item `found[1, i]` of entry `found[0, i]`, or padding for entry -1.

    Returns their least and greatest width, which includes the blank part of a margin.
    """
    entries, rows = table[found[0]], spans[found[0], layout.SPAN_FIRST] + found[1]
    left = entries[:, ROW] + entries[:, STEPS] - rows
    widths = np.minimum(left + margin, length) * (found[0] != -1)
    count = np.clip(left + 1, 0, widths)
    ending = np.where(left <= widths, entries[:, FLAGS] & layout.ENDING, OPEN)
    number = entries[:, START] + rows - entries[:, ROW]
    columns = [rows, count, np.clip(left, 0, count), ending, number, left, found[0]]
    positions[:] = np.stack(columns, axis=1)
    positions[found[0] == -1, : layout.POSITION_ENTRY] = 0
    return int(widths.min()), int(widths.max())
