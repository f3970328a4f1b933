"""Adding whole trajectories, reading the insertion log, and evicting the oldest steps.

Each takes `tables`: the table, its hints, the log's lines and notes, the journal, the lanes, the
store's Count and an epoch's Tally. It changes those all at once or not at all. A write then evicts
down to its Limit, if it has one. It takes the columns both as a handle and as their blocks.
"""

import bisect
from collections.abc import Sequence
from types import SimpleNamespace as Line
from typing import Any

import numpy as np

from rltask.episodes.stacks import MAX_FRAMES
from rltask.kernel import layout
from rltask.kernel.fallback import values
from rltask.kernel.fallback.gathering import pieces
from rltask.kernel.fallback.returns import discount
from rltask.kernel.layout import (
    GONE,
    LANE_ROWS,
    NOTE_BITS,
    NOTE_REACH,
    Count,
    Form,
    Limit,
    Role,
    State,
    Status,
)
from rltask.system.atomic import at_once, putting
from rltask.values.fields import FLOAT32_MAX, Array, expand

# The members of each kind of line, as in `layout`.
_ENTRY, _RUN = "row steps epoch flags id episode start floor fresh next", "id row count seq"
_LANE = "end state origin floor episode entry spent"
_COUNT, _TALLY = (" ".join(kind.__members__).lower() for kind in (layout.Count, layout.Tally))


class Tables:
    """The tables, as copies of lines that `close` writes back, so that no change is half done."""

    def __init__(self, tables: Sequence[Any]) -> None:
        self._table, _, self._runs, self.notes, self._journal, self._lanes, counts, tally = tables
        self._copies: dict[tuple[int, Any], tuple[Array, Any, Line]] = {}
        self.c, self.epoch = self._line(counts, ..., _COUNT), self.tally(tally)
        self._ids, self.n_lanes = self._table[:, layout.ID], len(self._lanes)

    def has_room(self, n: int, lines: int, touched: int) -> bool:
        return bool(
            self.c.table_hi + n <= len(self._table)
            and self.c.runs_hi + lines <= len(self._runs)
            and self.c.journal_size + touched <= len(self._journal)
        )

    def _line(self, given: Any, at: Any, names: str) -> Line:
        if (key := (id(given), at)) not in self._copies:
            members = zip(names.split(), (array := np.asarray(given))[at].tolist(), strict=True)
            self._copies[key] = array, at, Line(**dict(members))
        return self._copies[key][-1]

    def tally(self, epoch: Any) -> Line:
        return self._line(epoch, ..., _TALLY)

    def entry(self, at: int) -> Line:
        return self._line(self._table, at, _ENTRY)

    def run(self, at: int) -> Line:
        return self._line(self._runs, at, _RUN)

    def lane(self, at: int) -> Line:
        return self._line(self._lanes, at, _LANE)

    def find(self, entry_id: int) -> int:
        """Returns an entry's index, or -1 if it has left."""
        at = bisect.bisect_left(self._ids, entry_id, self.c.table_lo, self.c.table_hi)
        is_there = at < self.c.table_hi and self._ids[at] == entry_id
        return at if is_there and not self.entry(at).flags & GONE else -1

    def touch(self, at: int) -> None:
        self._journal[self.c.journal_size] = at
        self.c.journal_size += 1

    def count(self, trajectories: int, steps: int) -> None:
        self.c.trajectories += trajectories
        self.epoch.trajectories += trajectories
        self.c.steps += steps
        self.epoch.steps += steps

    def add(self, *members: int) -> int:
        """Adds an entry to the table and to the epoch, and returns its index."""
        self._table[at := int(self.c.table_hi)] = *members, 0, 0  # Nothing reads that far yet.
        entry = self.entry(at)
        self.epoch.first_id, self.epoch.last_id = self.epoch.first_id or entry.id, entry.id
        self.c.next_id, self.c.table_hi = entry.id + 1, at + 1
        self.count(1, entry.steps)
        return at

    def log(self, entry_id: int, row: int, count: int) -> None:
        """Adds a line to the insertion log, or to its last line if it follows on from that."""
        last = self.run(self.c.runs_hi - 1) if self.c.runs_hi > self.c.runs_lo else None
        if last and (last.id, last.row + last.count, last.seq + last.count) == (
            entry_id,
            row,
            self.c.clock,
        ):
            last.count += count
        else:
            self._runs[self.c.runs_hi] = entry_id, row, count, self.c.clock
            self.c.runs_hi += 1
        self.c.clock += max(count, 1)
        self.epoch.last_seq = self.c.clock - 1

    def close(self, *along: Any) -> None:
        self.c.version += 1
        # As arrays, since NumPy handles signals while it reads a list.
        lines = [(a, at, np.array([*vars(line).values()])) for a, at, line in self._copies.values()]
        at_once(putting(*each) for each in [*lines, *along])


def holds(handle: Any, start: int, stop: int) -> bool:
    return sum(rows for _, _, rows in pieces(handle, start, stop)) == stop - start


def append(
    tables: Sequence[Any],
    limit: Limit | None,
    handle: Any,
    blocks: Sequence[Any],
    form: Form,
    at: int,
    gamma: float,
    wholes: Sequence[layout.Whole],
    /,
) -> int:
    """Adds trajectories, end to end in the lane `at`, all or none. Returns a Status."""
    b, roles = Tables(tables), form.roles.tolist()
    if not b.has_room(*[len(wholes)] * 3):
        return Status.NEEDS_ROOM
    lane = b.lane(at)
    for t in map(layout.Whole._make, wholes):
        floor, n, sources = lane.end, t.lead + t.steps, values.Sources()
        for column, source in enumerate(t.sources):
            if source is not None:
                if (rows := values.leaf_rows(form, column, source, source.shape[:1])) is None:
                    return Status.MISFIT
                sources[column] = rows[: n + (roles[column] == Role.OBSERVATION)]
        by_role = {roles[column]: rows for column, rows in sources.items()}
        if Role.RETURN in roles and Role.RETURN not in by_role and Role.REWARD in by_role:
            returns = sources[roles.index(Role.RETURN)] = np.empty(n, np.float32)
            discount(by_role[Role.REWARD], returns, gamma, by_role.get(Role.GAP))
            if not (abs(returns) <= FLOAT32_MAX).all():
                return Status.BAD_REWARD
        if not holds(handle, floor, end := floor + n + 1):
            return Status.NEEDS_ROOM
        done = 0
        for block, offset, size in pieces(handle, floor, end):
            for column, target in enumerate(blocks[block].columns):
                rows = sources.get(column, target[:0])[done : done + size]
                part = target[offset : offset + size]
                part[: len(rows)], part[len(rows) :] = rows, 0
            done += size
        b.epoch = b.tally(t.epoch)
        own, row = t.id or b.c.next_id, floor + t.lead
        b.touch(b.add(row, t.steps, b.epoch.id, t.flags, own, t.episode or own, t.start, floor))
        b.log(own, row, t.steps)
        lane.end = end
    b.close()
    return keep_to(limit, tables)


def keep_to(limit: Limit | None, tables: Sequence[Any]) -> Status:
    if limit is None or (before := Tables(tables).c).steps <= (limit := Limit(*limit)).max_steps:
        return Status.WRITTEN
    *others, counts, _ = tables
    lowest = max(limit.max_steps, before.steps - limit.oldest[layout.Tally.STEPS] + 1)
    evict((*others, counts, limit.oldest), lowest, limit.kept)
    left = counts[layout.Count.STEPS]
    counts[layout.Count.UNRELEASED] = unreleased = before.unreleased + before.steps - left
    is_over = left > limit.max_steps or unreleased >= limit.release_at
    return Status.OVER_LIMIT if is_over else Status.WRITTEN


def runs(tables: Sequence[Any], start: int, stop: int, steps: int, /) -> Array:
    """Returns the runs of the held steps with seqs in a range, cut to at most so many steps."""
    _, _, lines, _, _, _, c, _ = tables
    start = max(start, *lines[c[Count.RUNS_LO] : c[Count.RUNS_HI]][:1, layout.RUN_SEQ].tolist(), 0)
    stop, reach = min(stop, c[Count.CLOCK]), steps
    while True:
        found = _runs(tables, start, min(start + reach, stop), steps)
        if start + reach >= stop or found[:, layout.RUN_COUNT].sum() == steps:
            return found
        reach *= 2


def _runs(tables: Sequence[Any], start: int, stop: int, steps: int) -> Array:
    table, _, lines, notes, _, _, c, _ = tables
    table, lines = (
        table[c[Count.TABLE_LO] : c[Count.TABLE_HI]],
        lines[c[Count.RUNS_LO] : c[Count.RUNS_HI]],
    )
    seqs = lines[:, layout.RUN_SEQ]
    lines = lines[max(bisect.bisect_right(seqs, start) - 1, 0) : bisect.bisect_left(seqs, stop)]
    if not len(table) or not len(lines) or not steps:
        return np.zeros((0, 4), np.int64)
    ids, rows, counts, seqs = lines.T
    late = np.maximum(start - seqs, 0)
    sizes = np.maximum(np.minimum(np.maximum(counts, 1), stop - seqs) - late, 0)  # In seqs.
    each = np.where(ids == layout.MIXED, sizes, sizes > 0)
    rows, seqs = expand(rows + late, each), expand(seqs + late, each)
    ids, counts = np.repeat(ids, each), np.repeat(np.minimum(counts, sizes), each)
    noted = notes[rows[is_note := ids == layout.MIXED]]
    ids[is_note], counts[is_note] = noted >> NOTE_BITS, 1
    entries = table[table[:, layout.ID].searchsorted(ids).clip(max=len(table) - 1)]
    ahead = (noted - entries[is_note, layout.ROW]) % (2 * NOTE_REACH)
    is_ahead = ahead < entries[is_note, layout.STEPS].clip(max=NOTE_REACH)
    rows[is_note] = entries[is_note, layout.ROW] + np.where(is_ahead, ahead, -1)
    lost = np.maximum(entries[:, layout.ROW] - rows, 0)
    is_held = (entries[:, layout.ID] == ids) & (entries[:, layout.FLAGS] & GONE == 0)
    found = np.stack([ids, rows + lost, counts - lost, seqs + lost], axis=1)
    found = found[is_held & (lost < np.maximum(counts, 1))]
    ids, _, counts, seqs = found.T
    firsts = np.flatnonzero((np.diff(ids, prepend=0) != 0) | (seqs != np.roll(seqs + counts, 1)))
    totals = np.minimum(np.add.reduceat(counts, firsts).cumsum(), steps)
    found = found[firsts]
    found[:, layout.RUN_COUNT] = np.diff(totals, prepend=0)
    return np.asarray(found[: totals.searchsorted(steps) + 1])


def evict(tables: Sequence[Any], max_steps: int, kept: int, /) -> None:
    """Evicts the oldest steps down to `max_steps`, for as long as they are of the tables' epoch.

    A lane's rows are oldest first, so all before an evicted one are spent, but for the frames
    `kept` from a removed epoch.
    """
    b = Tables(tables)
    c, touched = b.c, set()
    while c.runs_lo < c.runs_hi:
        line = b.run(c.runs_lo)
        entry_id, row, n = line.id, line.row, line.count
        if is_mixed := line.id == layout.MIXED:
            entry_id, row, n = int(b.notes[row]) >> NOTE_BITS, int(b.notes[row]), 1
        if entry := (at := b.find(entry_id)) >= 0 and b.entry(at):
            ahead = (
                (row - entry.row + NOTE_REACH) % (2 * NOTE_REACH) - NOTE_REACH
                if is_mixed
                else row - entry.row
            )
            if ahead < 0:
                n = min(n, -ahead)
            elif (
                c.steps <= max_steps
                or entry.epoch != b.epoch.id
                or not b.has_room(0, 0, MAX_FRAMES + 1)
            ):
                break
            else:
                if at not in touched:
                    touched.add(at)
                    b.touch(at)
                _take_steps(b, at, n := min(n, c.steps - max_steps), kept)
        line.row, line.count, line.seq = line.row + n, line.count - n, line.seq + n
        c.runs_lo += not line.count
    while c.table_lo < c.table_hi and b.entry(c.table_lo).flags & GONE:
        c.table_lo += 1
    b.close()


def _take_steps(b: Tables, at: int, n: int, kept: int) -> None:
    entry = b.entry(at)
    row = entry.floor = entry.row = entry.row + n
    entry.start, entry.steps = entry.start + n, entry.steps - n
    entry.flags |= layout.HEADLESS if entry.steps else GONE
    while (at := b.find(b.entry(at).next)) >= 0 and b.entry(at).floor <= row:
        b.entry(at).floor = row
        b.touch(at)
    lane = b.lane(row // LANE_ROWS)
    if lane.episode == entry.episode:
        lane.floor = max(lane.floor, row)
    is_last = lane.state == State.CLOSED and not entry.steps and row + 1 == lane.end
    lane.spent = row + 1 if is_last else row - kept
    b.count(-(not entry.steps), -n)
