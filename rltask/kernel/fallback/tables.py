"""Writing steps and whole trajectories, and evicting the oldest steps.

Each takes `tables`: the table, the runs, the journal, the lanes, the store's Count and an epoch's
Tally, as int64 arrays. It changes those all at once or not at all. A write then evicts down to its
Limit, if it has one. It takes the columns both as a handle, for the C, and as their blocks.
"""

import bisect
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rltask.episodes.stacks import MAX_FRAMES
from rltask.episodes.trajectory import TERMINATED, TRUNCATED
from rltask.kernel import layout
from rltask.kernel.fallback import values
from rltask.kernel.fallback.returns import discount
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
    Form,
    Limit,
    Mode,
    Owned,
    Role,
    State,
    Status,
    Step,
    Tally,
    Whole,
)
from rltask.system.atomic import at_once, putting
from rltask.values.fields import FLOAT32_MAX, Array


class _Tables:
    """The tables, as copies of lines that `close` writes back, so that no change is half done."""

    def __init__(self, tables: Sequence[Any]) -> None:
        self._table, self._runs, self.journal, self._lanes, counts, tally = map(np.asarray, tables)
        self._copies: dict[tuple[int, int], tuple[Array, int, list[int]]] = {}
        self.c, self.epoch = self._line(counts[None], 0), self._line(tally[None], 0)
        self._tallies = {id(tables[-1]): self.epoch}
        self._ids, self._first_new = self._table[:, ID], self.c[Count.TABLE_HI]

    def has_room(self, n: int, touched: int) -> bool:
        return (
            self.c[Count.TABLE_HI] + n <= len(self._table)
            and self.c[Count.RUNS_HI] + n <= len(self._runs)
            and self.c[Count.JOURNAL_SIZE] + touched <= len(self.journal)
        )

    def turn_to(self, epoch: Any) -> None:
        if id(epoch) not in self._tallies:
            self._tallies[id(epoch)] = self._line(np.asarray(epoch)[None], 0)
        self.epoch = self._tallies[id(epoch)]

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

    def add(self, *entry: int) -> int:
        """Adds an entry to the table and to the epoch, and returns its index."""
        self.epoch[Tally.FIRST_ID] = self.epoch[Tally.FIRST_ID] or entry[ID]
        self.epoch[Tally.LAST_ID], self.c[Count.NEXT_ID] = entry[ID], entry[ID] + 1
        self.count(1, entry[STEPS])
        self.entry(at := self.take(Count.TABLE_HI))[:] = *entry, 0, 0
        return at

    def close(self, *along: Any) -> None:
        self.take(Count.VERSION)
        at_once(putting(*copy) for copy in [*self._copies.values(), *along])


def _pieces(blocks: Sequence[Any], start: int, stop: int) -> Iterator[tuple[Any, int, int]]:
    """Yields the blocks that hold a range of rows up to its first gap, each with its part."""
    at = bisect.bisect_right(blocks, start, key=lambda block: block.end)
    while start < stop and at < len(blocks) and (block := blocks[at]).first <= start:
        yield block, start, (start := min(block.end, stop))
        at += 1


def _holds(blocks: Sequence[Any], start: int, stop: int) -> bool:
    return any(end == stop for _, _, end in _pieces(blocks, start, stop))


def _read_step(form: Form, mode: int, step: Step, owned: Owned) -> tuple[Any, ...] | None:
    """Returns the sources, the rewards and the two flags, or None if a value does not fit."""
    n, sources = len(owned.lanes), values.Sources()
    lead, marks = (n,) * owned.is_vector, {2: Role.HAS_DIST_INPUTS, 3: Role.HAS_EXTRAS}
    for i, node in enumerate(form.nests[: None if mode >= Mode.STEP else mode == Mode.RESET]):
        if i > 1 and (step[i] is None or (type(step[i]) is dict and not step[i])):
            continue
        if node is None or (own := values.nest_rows(form, node, step[i], lead)) is None:
            return None
        marked = np.flatnonzero(form.roles == marks[i]).tolist() if i in marks else []
        sources |= own | {column: np.ones(n, bool) for column in marked}
    rewards = values.each(step.reward, lead, float) if mode >= Mode.STEP else np.zeros(n)
    flags = [values.each(flag, lead, bool) for flag in (step.terminated, step.truncated)]
    return None if any(each is None for each in [rewards, *flags]) else (sources, rewards, *flags)


def write(
    tables: Sequence[Any] | None,
    limit: Limit | None,
    handle: Any,
    blocks: Sequence[Any],
    form: Form,
    owned: Owned,
    mode: int,
    largest_reward: float,
    step: Step,
    /,
) -> tuple[int, int, int, Sequence[float]]:
    """Does what the Mode says in some lanes, with any values that their columns hold exactly.

    Returns a Status, the lane that caused it, the number of steps stored, and the total returns
    of the episodes that ended. `tables` is None while an epoch must first begin or leave.
    """
    if (given := _read_step(form, mode, Step(*step), owned)) is None:
        return Status.MISFIT, 0, 0, ()
    if tables is None or not (b := _Tables(tables)).has_room(n := len(owned.lanes), 2 * n):
        return Status.NEEDS_ROOM, 0, 0, ()
    sources, rewards, terminated, truncated = given
    lanes, totals, returns = [b.lane(at) for at in owned.lanes.tolist()], owned.totals.copy(), []
    steps = [mode >= Mode.STEP and lane[LANE_STATE] != State.CLOSED for lane in lanes]
    begins = [not s for s in steps] if mode >= Mode.STEP else terminated & (mode == Mode.RESET)
    for env, lane in enumerate(lanes):
        end, is_restart = lane[LANE_END], begins[env] and mode >= Mode.STEP
        if steps[env] and not abs(rewards[env]) <= largest_reward:
            return Status.BAD_REWARD, env, 0, ()
        if is_restart and (mode == Mode.STEP or not lane[LANE_ORIGIN]):
            return Status.NO_EPISODE, env, 0, ()
        if is_restart and (rewards[env] or terminated[env] or truncated[env]):
            return Status.NOT_BLANK, env, 0, ()
        if (steps[env] or begins[env]) and (end + 1) % LANE_ROWS == 0:
            return Status.NO_KEYS, env, 0, ()
        if (steps[env] or begins[env]) and not _holds(blocks, end - steps[env], end + 1):
            return Status.NEEDS_ROOM, env, 0, ()
    rewards, roles = rewards.astype(np.float32), form.roles.tolist()
    for env, lane in enumerate(lanes):
        for column, role in enumerate(roles):
            is_observation = role == Role.OBSERVATION
            if (steps[env] and role != Role.RETURN) or (begins[env] and is_observation):
                source = rewards if role == Role.REWARD else sources.get(column)
                [(block, row, _)] = _pieces(
                    blocks, row := lane[LANE_END] - 1 + is_observation, row + 1
                )
                block.columns[column][row - block.first] = 0 if source is None else source[env]
        if steps[env]:
            ending = TERMINATED if terminated[env] else TRUNCATED if truncated[env] else 0
            _record_step(b, lane, ending)
            totals[env] += rewards[env]
            returns += [float(totals[env])] if ending else []
        elif begins[env] or (mode == Mode.CLOSE and terminated[env]):
            if lane[LANE_STATE] >= State.OPEN and (at := b.find(lane[LANE_ENTRY])) >= 0:
                b.entry(at)[FLAGS] = b.entry(at)[FLAGS] & ~LIVE | TRUNCATED
                b.touch(at)
            lane[LANE_STATE], lane[LANE_EPISODE] = State.READY if begins[env] else State.CLOSED, 0
            lane[LANE_ORIGIN] = lane[LANE_FLOOR] = lane[LANE_END] if begins[env] else 0
            lane[LANE_END] += bool(begins[env])
            totals[env] = 0
    b.close((owned.totals, ..., totals))
    return _keep_to(limit, tables), 0, sum(steps), returns or ()


def append(
    tables: Sequence[Any],
    limit: Limit | None,
    handle: Any,
    blocks: Sequence[Any],
    form: Form,
    at: int,
    gamma: float,
    wholes: Sequence[Whole],
    /,
) -> int:
    """Adds trajectories, end to end in the lane `at`, all or none. Returns a Status."""
    b, roles = _Tables(tables), form.roles.tolist()
    if not b.has_room(len(wholes), len(wholes)):
        return Status.NEEDS_ROOM
    lane = b.lane(at)
    for t in map(Whole._make, wholes):
        floor, n, sources = lane[LANE_END], t.lead + t.steps, values.Sources()
        for column, source in enumerate(t.sources):
            if source is not None:
                if (rows := values.leaf_rows(form, column, source, source.shape[:1])) is None:
                    return Status.MISFIT
                sources[column] = rows[: n + (roles[column] == Role.OBSERVATION)]
        by_role = {roles[column]: rows for column, rows in sources.items()}
        if Role.RETURN in roles and Role.RETURN not in by_role and Role.REWARD in by_role:
            returns = sources[roles.index(Role.RETURN)] = np.empty(n, np.float32)
            discount(by_role[Role.REWARD], returns, gamma, 0.0, math.nan, by_role.get(Role.GAP))
            if not (abs(returns) <= FLOAT32_MAX).all():
                return Status.BAD_REWARD
        if not _holds(blocks, floor, end := floor + n + 1):
            return Status.NEEDS_ROOM
        for block, start, stop in _pieces(blocks, floor, end):
            for column, target in enumerate(block.columns):
                rows = sources.get(column, target[:0])[start - floor : stop - floor]
                part = target[start - block.first : stop - block.first]
                part[: len(rows)], part[len(rows) :] = rows, 0
        b.turn_to(t.epoch)
        own, row = t.id or b.c[Count.NEXT_ID], floor + t.lead
        b.touch(
            b.add(row, t.steps, b.epoch[Tally.ID], t.flags, own, t.episode or own, t.start, floor)
        )
        b.run(b.take(Count.RUNS_HI))[:] = own, row, t.steps, b.c[Count.CLOCK]
        b.c[Count.CLOCK] += max(t.steps, 1)
        b.epoch[Tally.LAST_SEQ], lane[LANE_END] = b.c[Count.CLOCK] - 1, end
    b.close()
    return _keep_to(limit, tables)


def _keep_to(limit: Limit | None, tables: Sequence[Any]) -> Status:
    *others, counts, _ = tables
    if limit is None or (before := counts[Count.STEPS]) <= (limit := Limit(*limit)).max_steps:
        return Status.WRITTEN
    lowest = max(limit.max_steps, before - limit.oldest[Tally.STEPS] + 1)
    evict((*others, counts, limit.oldest), lowest, limit.kept)
    counts[Count.UNRELEASED] += before - counts[Count.STEPS]
    is_over = counts[Count.STEPS] > limit.max_steps or counts[Count.UNRELEASED] >= limit.release_at
    return Status.OVER_LIMIT if is_over else Status.WRITTEN


def _record_step(b: _Tables, lane: list[int], ending: int) -> None:
    row, epoch = lane[LANE_END] - 1, b.epoch[Tally.ID]
    at = b.find(lane[LANE_ENTRY]) if lane[LANE_STATE] >= State.OPEN else -1
    lane[LANE_FLOOR] = max(lane[LANE_FLOOR], row - (MAX_FRAMES - 1))
    if at < 0 or b.entry(at)[EPOCH] != epoch or lane[LANE_STATE] == State.CUT:
        entry_id = lane[LANE_ENTRY] = b.c[Count.NEXT_ID]
        if lane[LANE_STATE] == State.READY:
            lane[LANE_EPISODE] = entry_id
        if at >= 0:  # A cut.
            b.entry(at)[FLAGS] &= ~LIVE
            b.entry(at)[NEXT] = entry_id
            b.touch(at)
        identity = entry_id, lane[LANE_EPISODE], row - lane[LANE_ORIGIN]
        at = b.add(row, 0, epoch, layout.LAZY, *identity, lane[LANE_FLOOR])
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
    """Evicts the oldest steps down to `max_steps`, for as long as they are of the tables' epoch.

    A lane's rows are in order of arrival, so all before an evicted one are spent, but for the
    frames `kept` from a removed epoch.
    """
    b = _Tables(tables)
    c = b.c
    while c[Count.STEPS] > max_steps and c[Count.RUNS_LO] < c[Count.RUNS_HI]:
        run = b.run(c[Count.RUNS_LO])
        entry = b.entry(at := b.find(run[RUN_ID]))
        if entry[EPOCH] != b.epoch[Tally.ID] or not b.has_room(0, MAX_FRAMES + 1):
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
