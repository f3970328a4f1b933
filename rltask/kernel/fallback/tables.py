"""Writing one step of each of several environments, and evicting the oldest steps.

Both take `books`: the table, the runs, the journal, the lanes, the store's Count and an epoch's
Tally, as int64 arrays. They change those all at once or not at all.
"""

import bisect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rltask.episodes.stacks import MAX_FRAMES
from rltask.episodes.trajectory import TERMINATED, TRUNCATED
from rltask.kernel import layout
from rltask.kernel.layout import (
    EPISODE,
    EPOCH,
    FLAGS,
    FLOOR,
    GONE,
    ID,
    LANE_END,
    LANE_ENTRY,
    LANE_EPISODE,
    LANE_FLOOR,
    LANE_ORIGIN,
    LANE_ROWS,
    LANE_STATE,
    LIVE,
    NEXT,
    ROW,
    RUN_COUNT,
    RUN_ID,
    RUN_ROW,
    RUN_SEQ,
    START,
    STEPS,
    Count,
    Mode,
    Role,
    State,
    Status,
    Tally,
)
from rltask.system.atomic import at_once, putting
from rltask.values.fields import Array


class _Tables:
    """Works on copies of lines, which `close` writes back. So a Ctrl-C leaves no half change."""

    def __init__(self, tables: Sequence[Any]) -> None:
        self._table, self._runs, self.journal, self._lanes, counts, tally = map(np.asarray, tables)
        self._copies: dict[tuple[int, int], tuple[Array, int, list[int]]] = {}
        self.c, self.epoch = self._line(counts[None], 0), self._line(tally[None], 0)
        self._ids, self._first_new = self._table[:, ID], self.c[Count.TABLE_HI]

    def has_room(self, n: int) -> bool:
        ends = (
            self.c[Count.TABLE_HI] + n,
            self.c[Count.RUNS_HI] + n,
            self.c[Count.JOURNAL_SIZE] + 2 * n,
        )
        return all(
            end <= len(a)
            for end, a in zip(ends, (self._table, self._runs, self.journal), strict=True)
        )

    def _line(self, array: Array, at: int) -> list[int]:
        return self._copies.setdefault((id(array), at), (array, at, array[at].tolist()))[2]

    def entry(self, at: int) -> list[int]:
        return self._line(self._table, at)

    def run(self, at: int) -> list[int]:
        return self._line(self._runs, at)

    def lane(self, at: int) -> list[int]:
        return self._line(self._lanes, at)

    def find(self, entry_id: int) -> int:
        """Returns the index of an entry that was there at the start, or -1 if it has left."""
        lo, hi = self.c[Count.TABLE_LO], self._first_new
        at = bisect.bisect_left(self._ids, entry_id, lo, hi)
        return (
            at if at < hi and self._ids[at] == entry_id and not self.entry(at)[FLAGS] & GONE else -1
        )

    def touch(self, at: int) -> None:
        self.journal[self.take(Count.JOURNAL_SIZE)] = at

    def take(self, counter: Count) -> int:
        """Returns a counter, and raises it by one."""
        self.c[counter] += 1
        return self.c[counter] - 1

    def count(self, trajectories: int, steps: int) -> None:
        self.c[Count.TRAJECTORIES] += trajectories
        self.epoch[Tally.TRAJECTORIES] += trajectories
        self.c[Count.STEPS] += steps
        self.epoch[Tally.STEPS] += steps

    def close(self) -> None:
        self.take(Count.VERSION)
        at_once(putting(*copy) for copy in self._copies.values())


def write(
    tables: Sequence[Any],
    columns: Any,
    owned: tuple[Array, Array],
    mode: int,
    roles: Array,
    sources: list[Array | None],
    rewards: Array,
    terminated: Array,
    truncated: Array,
    /,
) -> tuple[int, int, tuple[int, list[float]]]:
    """Does what the Mode says in some lanes, unless a Status forbids it.

    Returns the Status, the lane that caused it, the number of steps stored, and the total returns
    of the episodes that ended.

    owned: The lanes, and each one's return so far.
    roles: Each column's Role.
    sources: For each column, one row for each lane, or None for zeros.
    terminated: For CLOSE and RESET, which of the lanes are meant.
    """
    b, (firsts, row_bytes, blocks), (own, totals) = _Tables(tables), columns, owned

    def cell(row: int, column: int) -> Array | None:
        at = int(np.searchsorted(firsts, row, side="right")) - 1
        is_held = at >= 0 and row - firsts[at] < len(blocks[at][column])
        return blocks[at][column][row - firsts[at]] if is_held else None

    if not b.has_room(len(own)):
        return Status.NEEDS_ROOM, 0, (0, [])
    steps, begins, returns = [], [], []
    for env, lane in enumerate(map(b.lane, own.tolist())):
        steps.append(mode >= Mode.STEP and lane[LANE_STATE] != State.CLOSED)
        begins.append(
            terminated[env] if mode == Mode.RESET else mode >= Mode.STEP and not steps[-1]
        )
        is_blank = not (rewards[env] or terminated[env] or truncated[env])
        status = _status(lane, mode, steps[-1], begins[-1], rewards[env], is_blank, cell)
        if status:
            return status, env, (0, [])
    kept_rewards = np.where(steps, rewards, 0).astype(np.float32)
    for env, lane in enumerate(map(b.lane, own.tolist())):
        for column, (source, role) in enumerate(zip(sources, roles, strict=True)):
            is_observation = role == Role.OBSERVATION
            if (steps[env] and role != Role.RETURN) or (begins[env] and is_observation):
                source = kept_rewards if role == Role.REWARD else source
                target = cell(lane[LANE_END] - 1 + is_observation, column)
                assert target is not None
                start = env * row_bytes[column]
                target[:] = 0 if source is None else _bytes(source)[start : start + len(target)]
        if steps[env]:
            ending = TERMINATED if terminated[env] else TRUNCATED if truncated[env] else 0
            _record_step(b, lane, ending)
            totals[env] += kept_rewards[env]
            returns += [float(totals[env])] if ending else []
        elif begins[env] or (mode == Mode.CLOSE and terminated[env]):
            if lane[LANE_STATE] >= State.OPEN and (at := b.find(lane[LANE_ENTRY])) >= 0:
                b.entry(at)[FLAGS] = b.entry(at)[FLAGS] & ~LIVE | TRUNCATED
                b.touch(at)
            lane[LANE_STATE], lane[LANE_EPISODE] = State.READY if begins[env] else State.CLOSED, 0
            lane[LANE_ORIGIN] = lane[LANE_FLOOR] = lane[LANE_END] if begins[env] else 0
            lane[LANE_END] += bool(begins[env])
            totals[env] = 0
    b.close()
    return Status.WRITTEN, 0, (sum(steps), returns)


def _bytes(source: Array) -> Array:
    return source.reshape(-1).view(np.uint8)


def _status(
    lane: list[int],
    mode: int,
    steps: bool,
    begins: bool,
    reward: float,
    is_blank: bool,
    cell: Callable[[int, int], Array | None],
) -> Status:
    if steps and not abs(reward) <= np.finfo(np.float32).max:
        return Status.BAD_REWARD
    if begins and mode >= Mode.STEP and (mode == Mode.STEP or not lane[LANE_ORIGIN]):
        return Status.NO_EPISODE
    if begins and mode >= Mode.STEP and not is_blank:
        return Status.NOT_BLANK
    if (steps or begins) and (lane[LANE_END] + 1) % LANE_ROWS == 0:
        return Status.NO_KEYS
    rows = range(lane[LANE_END] - steps, lane[LANE_END] + 1) if steps or begins else []
    return Status.NEEDS_ROOM if any(cell(row, 0) is None for row in rows) else Status.WRITTEN


def _record_step(b: _Tables, lane: list[int], ending: int) -> None:
    row, epoch = lane[LANE_END] - 1, b.epoch[Tally.ID]
    at = b.find(lane[LANE_ENTRY]) if lane[LANE_STATE] >= State.OPEN else -1
    lane[LANE_FLOOR] = max(lane[LANE_FLOOR], row - (MAX_FRAMES - 1))
    if at < 0 or b.entry(at)[EPOCH] != epoch or lane[LANE_STATE] == State.CUT:
        entry_id = lane[LANE_ENTRY] = b.take(Count.NEXT_ID)
        if lane[LANE_STATE] == State.READY:
            lane[LANE_EPISODE] = entry_id
        if at >= 0:  # A cut.
            b.entry(at)[FLAGS] &= ~LIVE
            b.entry(at)[NEXT] = entry_id
            b.touch(at)
        at, identity = (
            b.take(Count.TABLE_HI),
            (entry_id, lane[LANE_EPISODE], row - lane[LANE_ORIGIN]),
        )
        b.epoch[Tally.FIRST_ID], b.epoch[Tally.LAST_ID] = (
            b.epoch[Tally.FIRST_ID] or entry_id,
            entry_id,
        )
        b.count(1, 0)
        b.entry(at)[:] = row, 0, epoch, layout.LAZY, *identity, lane[LANE_FLOOR], 0, 0
    entry = b.entry(at)
    entry[STEPS] += 1
    entry[FLAGS] = entry[FLAGS] & ~LIVE | (ending or LIVE)
    b.touch(at)
    b.count(0, 1)
    seq = b.epoch[Tally.LAST_SEQ] = b.take(Count.CLOCK)
    last = (
        b.run(b.c[Count.RUNS_HI] - 1) if b.c[Count.RUNS_HI] > b.c[Count.RUNS_LO] else [0, 0, 0, 0]
    )
    if last[RUN_ID] == entry[ID] and last[RUN_SEQ] + last[RUN_COUNT] == seq:
        last[RUN_COUNT] += 1
    else:
        b.run(b.take(Count.RUNS_HI))[:] = entry[ID], row, 1, seq
    lane[LANE_END] += 1
    lane[LANE_STATE] = State.CLOSED if ending else State.OPEN


def evict(tables: Sequence[Any], max_steps: int, kept: int, /) -> None:
    """Evicts the oldest steps down to `max_steps`, for as long as they are of the books' epoch.

    A lane's rows are in order of arrival, so all before an evicted one are spent, but for the
    frames `kept` from a removed epoch.
    """
    b = _Tables(tables)
    c = b.c
    while c[Count.STEPS] > max_steps and c[Count.RUNS_LO] < c[Count.RUNS_HI]:
        run = b.run(c[Count.RUNS_LO])
        entry = b.entry(at := b.find(run[RUN_ID]))
        if entry[EPOCH] != b.epoch[Tally.ID] or c[Count.JOURNAL_SIZE] + MAX_FRAMES >= len(
            tables[2]
        ):
            break
        n = min(run[RUN_COUNT], c[Count.STEPS] - max_steps)
        row = entry[FLOOR] = entry[ROW] = entry[ROW] + n
        entry[START], entry[STEPS] = entry[START] + n, entry[STEPS] - n
        entry[FLAGS] |= layout.HEADLESS if entry[STEPS] else GONE
        b.touch(at)
        while (at := b.find(b.entry(at)[NEXT])) >= 0 and b.entry(at)[FLOOR] <= row:
            b.entry(at)[FLOOR] = row
            b.touch(at)
        lane = b.lane(row // LANE_ROWS)
        if lane[LANE_EPISODE] == entry[EPISODE]:
            lane[LANE_FLOOR] = max(lane[LANE_FLOOR], row)
        is_last = (
            lane[LANE_STATE] == State.CLOSED and not entry[STEPS] and row + 1 == lane[LANE_END]
        )
        lane[layout.LANE_SPENT] = row + 1 if is_last else row - kept
        run[:] = run[RUN_ID], run[RUN_ROW] + n, run[RUN_COUNT] - n, run[RUN_SEQ] + n
        c[Count.RUNS_LO] += not run[RUN_COUNT]
        b.count(-(not entry[STEPS]), -n)
    while c[Count.TABLE_LO] < c[Count.TABLE_HI] and b.entry(c[Count.TABLE_LO])[FLAGS] & GONE:
        c[Count.TABLE_LO] += 1
    b.close()
