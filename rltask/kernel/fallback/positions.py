"""Which items each trajectory has, and the positions of those that are drawn.

`weigh` and `place` begin with an index: its `spans`, a Rule and the `table`. `spans` is empty if it
keeps none, and every SINCE is then 0. `place` goes on with the items' greatest `length` and the
`positions` to write. It returns their least and greatest width, which includes the blank part of a
margin, and whether the stored returns of any of their trajectories are stale.
"""

import numpy as np

from rltask.episodes.trajectory import OPEN
from rltask.kernel import layout
from rltask.kernel.layout import EPOCH, FLAGS, FLOOR, FRESH, ROW, START, STEPS, Rule
from rltask.values.fields import Array

Placed = tuple[int, int, bool]


def _earliest(wants: Rule, entries: Array) -> Array:
    """Returns each one's first row that has the frames for its stack."""
    has_lost_frames = entries[:, FLOOR] > entries[:, ROW] - entries[:, START]
    stacked = (entries[:, FLOOR] + wants.history) * has_lost_frames
    return np.asarray(np.maximum(entries[:, ROW], stacked))


def _lowest(wants: Rule, numbers: Array) -> Array:
    """Returns which multiple of the stride a first item stands for, given its step's number."""
    stride = max(wants.stride, 1)
    return -((wants.lead - numbers) // stride) if wants.lead else numbers // stride


def starts_of(wants: Rule, entries: Array, first: Array, k: Array) -> Array:
    """Returns the row at which each one's k-th item starts. With a lead, it may be before first."""
    origin = entries[:, ROW] - entries[:, START]
    rows = origin + (_lowest(wants, first - origin) + k) * max(wants.stride, 1)
    return np.asarray(rows if wants.lead else np.maximum(rows, first))


def starts_at(stride: int, entries: Array, spans: Array, rows: Array) -> Array:
    """Says whether each span has an item at a row, under a rule with no lead."""
    origin, first = entries[:, ROW] - entries[:, START], spans[:, layout.SPAN_FIRST]
    stride = max(stride, 1)
    is_start = (rows == first) | ((rows > first) & ((rows - origin) % stride == 0))
    k = (rows - origin) // stride - (first - origin) // stride
    return np.asarray(is_start & (k < spans[:, layout.SPAN_COUNT]))


def spans_of(table: Array, spans: Array, rule: Array, where: Array) -> tuple[Array, Array]:
    """Returns the row of some entries' first items, and how many they have."""
    wants, entries = Rule(*rule.tolist()), table[where]
    rows, flags, stride = entries[:, ROW], entries[:, FLAGS], max(wants.stride, 1)
    since = spans[where, layout.SPAN_SINCE] if len(spans) else np.zeros_like(rows)
    first, end = np.maximum(_earliest(wants, entries), since), entries[:, START] + entries[:, STEPS]
    number = first - rows + entries[:, START]
    last = end + wants.margin - wants.length  # The first slice that reaches the end is the last.
    reaching = np.clip(end + wants.margin - wants.min_length, last, -(-last // stride) * stride)
    last = np.where(last > number, reaching, number)
    if wants.live_length:
        last = np.where(flags & layout.LIVE, end - wants.live_length, last)
    count = (last // stride - _lowest(wants, number) + 1) * (last >= number - wants.lead)
    count[(flags & layout.GONE > 0) | (end - number + wants.margin < wants.min_length)] = 0
    count[(since > 0) & (end <= number)] = 0
    if wants.whole:
        count[(flags & layout.HEADLESS > 0) | (first > rows)] = 0
    return first, count


def weigh(spans: Array, rule: Array, table: Array, epochs: Array, where: Array, /) -> None:
    """Updates `spans[where]`."""
    counted(spans, rule, table, epochs, where)


def counted(spans: Array, rule: Array, table: Array, epochs: Array, where: Array) -> Array:
    """As `weigh`, and returns their counts.

    If `epochs`, which is sorted, has any ids, then other epochs' trajectories have no item.
    """
    first, count = spans_of(table, spans, rule, where)
    if len(epochs):
        count[~np.isin(table[where, EPOCH], epochs)] = 0
    if len(spans):
        spans[where, layout.SPAN_FIRST], spans[where, layout.SPAN_COUNT] = first, count
    return count


def place(
    spans: Array, rule: Array, table: Array, length: int, positions: Array, found: Array, /
) -> Placed:
    """Draws item `found[1, i]` of entry `found[0, i]`, or padding for entry -1."""
    wants, entries = Rule(*rule.tolist()), table[found[0]]
    first = spans_of(table, spans, rule, found[0])[0]
    starts = starts_of(wants, entries, first, found[1])
    rows = np.maximum(starts, first)
    left = entries[:, ROW] + entries[:, STEPS] - rows
    widths = np.minimum(left + wants.margin, length - (rows - starts)) * (found[0] != -1)
    count = np.clip(left + 1, 0, widths)
    ending = np.where(left <= widths, entries[:, FLAGS] & layout.ENDING, OPEN)
    number = entries[:, START] + rows - entries[:, ROW]
    steps, shift = np.clip(left, 0, count), np.full_like(rows, wants.burn_in)
    columns = [rows, count, steps, ending, number, left, found[0], shift]
    before = np.minimum(rows - _earliest(wants, entries), wants.burn_in)
    positions[:] = np.stack(columns, axis=1) + before[:, None] * [-1, 1, 1, 0, -1, 1, 0, -1]
    positions[found[0] == -1] = 0, 0, 0, 0, 0, 0, -1, 0
    is_stale = (entries[:, FLAGS] & layout.LAZY > 0) & (entries[:, FRESH] != rows + left)
    return int(widths.min()), int(widths.max()), bool(is_stale[found[0] != -1].any())


def pack(given: Array, n: int, width: int, is_whole: bool, out: Array, /) -> int:
    """Lays positions end to end in n rows. Returns how many it writes, or 0 if it needs more.

    Row r begins with the r-th, and goes on with the later ones in turn, of which its last is cut
    short. With `is_whole`, each goes to an early row with room, until one finds none. Padding
    takes a row to itself.
    """
    counts, used, lowest, laid = given[:, layout.POSITION_COUNT].tolist(), [0] * n, 0, []
    for i, count in enumerate(counts):
        if is_whole:
            row = next((r for r in range(lowest, n) if used[r] + (count or width) <= width), n)
        else:
            row = i if i < n else next((r for r in range(lowest, n) if used[r] < width), n)
        if row == n:
            break
        laid.append((row * width + used[row], i, min(count, width - used[row])))
        used[row] += count or width
        lowest = max(lowest, row - 16) if is_whole else row * (i >= n)
    else:
        if is_whole or min(used) < width:
            return 0
    ats, chosen, rooms = np.array(sorted(laid)).T
    out[: len(laid)] = clipped(given[chosen], rooms, rooms, ats, width)
    return len(laid)


def clipped(positions: Array, steps: Array, counts: Array, ats: Array, width: int) -> Array:
    """Gives positions at most so many steps, so many rows, and flat indexes to begin at."""
    steps = np.minimum(positions[:, layout.POSITION_STEPS], steps)
    positions[:, layout.POSITION_STEPS], positions[:, layout.POSITION_COUNT] = steps, counts
    positions[:, layout.POSITION_ENDING] *= steps == positions[:, layout.POSITION_LEFT]
    positions[:, layout.POSITION_SHIFT] = ats - width * np.arange(len(ats))
    return positions
