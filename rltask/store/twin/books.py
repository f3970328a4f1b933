"""Writing one step of each of several environments, and evicting the oldest steps.

Both take `books`: the table, the runs, the journal, the lanes and the Counters, as int64 arrays.
They change those all at once, or not at all, and set `done` if they did.
"""

import bisect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rltask.fields import Array
from rltask.stacks import MAX_FRAMES
from rltask.store import layout
from rltask.store.atomic import atomically
from rltask.store.layout import (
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
    RUN_STAMP,
    START,
    STEPS,
    Counters,
    Mode,
    Role,
    State,
    Status,
)
from rltask.trajectory import TERMINATED, TRUNCATED


class _Books:
    """Works on copies of lines, which `close` writes back. So a Ctrl-C leaves no half change."""

    def __init__(self, books: Sequence[Array]) -> None:
        self._table, self._runs, self._journal, self._lanes, self._counters = books
        self.c: dict[str, int] = dict(zip(Counters._fields, self._counters.tolist(), strict=True))
        self._copies: dict[tuple[int, int], tuple[Array, int, list[int]]] = {}
        self._ids = self._table[:, ID]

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
        lo, hi = self.c["table_lo"], Counters(*self._counters).table_hi
        at = bisect.bisect_left(self._ids, entry_id, lo, hi)
        return (
            at if at < hi and self._ids[at] == entry_id and not self.entry(at)[FLAGS] & GONE else -1
        )

    def touch(self, at: int) -> None:
        self._journal[self.count("journal_size")] = at

    def count(self, name: str) -> int:
        """Returns a counter, and raises it by one."""
        self.c[name] += 1
        return self.c[name] - 1

    def close(self, done: bool) -> None:
        def commit() -> None:
            for array, at, line in self._copies.values():
                array[at] = line
            self._counters[:] = list((self.c | {"done": done}).values())

        atomically(commit)


def write(
    books: Sequence[Array],
    tape: Any,
    own: Array,
    mode: int,
    sources: list[Array | None],
    roles: Array,
    rewards: Array,
    terminated: Array,
    truncated: Array,
    epoch: int,
    has_dist: bool,
    /,
) -> None:
    """Does what the Mode says in the lanes `own`, or sets a Status and the `env` that caused it.

    sources: For each column, one row for each lane, or None for zeros.
    roles: Each column's Role.
    terminated: For CLOSE and RESET, which of the lanes are meant.
    """
    b, (firsts, row_bytes, blocks) = _Books(books), tape

    def cell(row: int, column: int) -> Array | None:
        at = int(np.searchsorted(firsts, row, side="right")) - 1
        is_held = at >= 0 and row - firsts[at] < len(blocks[at][column])
        return blocks[at][column][row - firsts[at]] if is_held else None

    steps, begins = [], []
    for env, lane in enumerate(map(b.lane, own.tolist())):
        steps.append(mode >= Mode.STEP and lane[LANE_STATE] != State.CLOSED)
        begins.append(
            terminated[env] if mode == Mode.RESET else mode >= Mode.STEP and not steps[-1]
        )
        is_blank = not (rewards[env] or terminated[env] or truncated[env])
        status = _status(lane, mode, steps[-1], begins[-1], rewards[env], is_blank, cell)
        b.c |= {"env": env, "status": status}
        if status:
            return b.close(done=False)
    kept_rewards = np.where(steps, rewards, 0).astype(np.float32)
    for env, lane in enumerate(map(b.lane, own.tolist())):
        for column, (source, role) in enumerate(zip(sources, roles, strict=True)):
            is_observation = role == Role.OBSERVATION
            if steps[env] or (begins[env] and is_observation):
                source = kept_rewards if role == Role.REWARD else source
                target = cell(lane[LANE_END] - 1 + is_observation, column)
                assert target is not None
                start = env * row_bytes[column]
                target[:] = 0 if source is None else _bytes(source)[start : start + len(target)]
        if steps[env]:
            ending = TERMINATED if terminated[env] else TRUNCATED if truncated[env] else 0
            _record_step(b, lane, ending, epoch, has_dist)
        elif begins[env] or (mode == Mode.CLOSE and terminated[env]):
            if lane[LANE_STATE] == State.OPEN and (at := b.find(lane[LANE_ENTRY])) >= 0:
                b.entry(at)[FLAGS] = b.entry(at)[FLAGS] & ~LIVE | TRUNCATED
                b.touch(at)
            lane[LANE_STATE], lane[LANE_EPISODE] = State.READY if begins[env] else State.CLOSED, 0
            lane[LANE_ORIGIN] = lane[LANE_FLOOR] = lane[LANE_END] if begins[env] else 0
            lane[LANE_END] += bool(begins[env])
    return b.close(done=True)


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
    return Status.NEEDS_ROWS if any(cell(row, 0) is None for row in rows) else Status.WRITTEN


def _record_step(b: _Books, lane: list[int], ending: int, epoch: int, has_dist: bool) -> None:
    row = lane[LANE_END] - 1
    at = b.find(lane[LANE_ENTRY]) if lane[LANE_STATE] == State.OPEN else -1
    lane[LANE_FLOOR] = max(lane[LANE_FLOOR], row - (MAX_FRAMES - 1))
    if at < 0 or b.entry(at)[EPOCH] != epoch:
        entry_id = lane[LANE_ENTRY] = b.count("next_id")
        if lane[LANE_STATE] == State.READY:
            lane[LANE_EPISODE] = entry_id
        if at >= 0:  # A cut.
            b.entry(at)[FLAGS] &= ~LIVE
            b.entry(at)[NEXT] = entry_id
            b.touch(at)
        at, identity = b.count("table_hi"), (entry_id, lane[LANE_EPISODE], row - lane[LANE_ORIGIN])
        flags = layout.LAZY | layout.NO_DIST_INPUTS
        b.entry(at)[:] = row, 0, epoch, flags, *identity, lane[LANE_FLOOR], 0, 0
    entry = b.entry(at)
    entry[STEPS] += 1
    entry[FLAGS] = entry[FLAGS] & ~(LIVE | layout.NO_DIST_INPUTS * has_dist) | (ending or LIVE)
    b.touch(at)
    stamp = b.count("clock")
    last = b.run(b.c["runs_hi"] - 1) if b.c["runs_hi"] > b.c["runs_lo"] else [0, 0, 0, 0]
    if last[RUN_ID] == entry[ID] and last[RUN_STAMP] + last[RUN_COUNT] == stamp:
        last[RUN_COUNT] += 1
    else:
        b.run(b.count("runs_hi"))[:] = entry[ID], row, 1, stamp
    lane[LANE_END] += 1
    lane[LANE_STATE] = State.CLOSED if ending else State.OPEN


def evict(books: Sequence[Array], wanted: int, kept: int, /) -> None:
    """Evicts up to so many of the oldest steps, as long as they are of one epoch.

    Sets `epoch`, and how many `steps` and `trajectories` it has lost. A lane's rows are in order of
    arrival, so all before an evicted one are spent, but for the frames `kept` from a removed epoch.
    """
    b = _Books(books)
    c, first_run = b.c, b.c["runs_lo"]
    c["steps"] = c["trajectories"] = 0
    while c["steps"] < wanted and c["runs_lo"] < c["runs_hi"]:
        run = b.run(c["runs_lo"])
        entry = b.entry(at := b.find(run[RUN_ID]))
        is_other = c["runs_lo"] > first_run and entry[EPOCH] != c["epoch"]
        if is_other or c["journal_size"] + MAX_FRAMES >= len(books[2]):
            break
        n = min(run[RUN_COUNT], wanted - c["steps"])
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
        run[:] = run[RUN_ID], run[RUN_ROW] + n, run[RUN_COUNT] - n, run[RUN_STAMP] + n
        c["runs_lo"] += not run[RUN_COUNT]
        c["epoch"], c["steps"] = entry[EPOCH], c["steps"] + n
        c["trajectories"] += not entry[STEPS]
    while c["table_lo"] < c["table_hi"] and b.entry(c["table_lo"])[FLAGS] & GONE:
        c["table_lo"] += 1
    b.close(done=True)
