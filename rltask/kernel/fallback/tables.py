"""Writing steps and whole trajectories, and evicting the oldest steps.

Each takes `tables`: the table, the runs, the journal, the lanes, the store's Count and an epoch's
Tally, as int64 arrays. It changes those all at once or not at all. A write then evicts down to its
Limit, if it has one. It takes the columns both as a handle, for the C, and as their blocks.
"""

import bisect
from collections.abc import Sequence
from types import SimpleNamespace as Line
from typing import Any

import numpy as np

from rltask.episodes.stacks import MAX_FRAMES
from rltask.episodes.trajectory import TERMINATED, TRUNCATED
from rltask.kernel import layout
from rltask.kernel.fallback import values
from rltask.kernel.fallback.gathering import pieces
from rltask.kernel.fallback.returns import discount
from rltask.kernel.layout import GONE, LANE_ROWS, LIVE, Form, Limit, Mode, Role, State, Status
from rltask.system.atomic import at_once, putting
from rltask.values.fields import FLOAT32_MAX, Array

# The members of each kind of line, as in `layout`.
_ENTRY, _RUN = "row steps epoch flags id episode start floor fresh next", "id row count seq"
_LANE = "end state origin floor episode entry spent"
_COUNT, _TALLY = (" ".join(kind.__members__).lower() for kind in (layout.Count, layout.Tally))


class _Tables:
    """The tables, as copies of lines that `close` writes back, so that no change is half done."""

    def __init__(self, tables: Sequence[Any]) -> None:
        self._table, self._runs, self._journal, self._lanes, counts, tally = tables
        self._copies: dict[tuple[int, Any], tuple[Array, Any, Line]] = {}
        self.c, self.epoch = self._line(counts, ..., _COUNT), self.tally(tally)
        self._ids, self._first_new = self._table[:, layout.ID], self.c.table_hi

    def has_room(self, n: int, touched: int) -> bool:
        return bool(
            self.c.table_hi + n <= len(self._table)
            and self.c.runs_hi + n <= len(self._runs)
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
        """Returns the index of an entry that was there at the start, or -1 if it has left."""
        at = bisect.bisect_left(self._ids, entry_id, self.c.table_lo, self._first_new)
        is_there = at < self._first_new and self._ids[at] == entry_id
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
        """Adds a run of steps to the insertion log, from the next sequence number on."""
        self._runs[self.c.runs_hi] = entry_id, row, count, self.c.clock
        self.c.runs_hi += 1

    def close(self, *along: Any) -> None:
        self.c.version += 1
        # As arrays, since NumPy handles signals while it reads a list.
        lines = [(a, at, np.array([*vars(line).values()])) for a, at, line in self._copies.values()]
        at_once(putting(*each) for each in [*lines, *along])


def _holds(handle: Any, start: int, stop: int) -> bool:
    return sum(rows for _, _, rows in pieces(handle, start, stop)) == stop - start


def _read_step(
    form: Form, mode: int, step: layout.Step, owned: layout.Owned
) -> tuple[Any, ...] | None:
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
    owned: layout.Owned,
    mode: int,
    largest_reward: float,
    step: layout.Step,
    /,
) -> tuple[int, int, int, Sequence[float]]:
    """Does what the Mode says in some lanes, with any values that their columns hold exactly.

    Returns a Status, the lane that caused it, the number of steps stored, and the total returns
    of the episodes that ended. `tables` is None while an epoch must first begin or leave.
    """
    if (given := _read_step(form, mode, layout.Step(*step), owned)) is None:
        return Status.MISFIT, 0, 0, ()
    if tables is None or not (b := _Tables(tables)).has_room(n := len(owned.lanes), 2 * n):
        return Status.NEEDS_ROOM, 0, 0, ()
    sources, rewards, terminated, truncated = given
    lanes, totals, returns = [b.lane(at) for at in owned.lanes.tolist()], owned.totals.copy(), []
    steps = [mode >= Mode.STEP and lane.state != State.CLOSED for lane in lanes]
    begins = [not s for s in steps] if mode >= Mode.STEP else terminated & (mode == Mode.RESET)
    for env, lane in enumerate(lanes):
        end, is_restart = lane.end, begins[env] and mode >= Mode.STEP
        if steps[env] and not abs(rewards[env]) <= largest_reward:
            return Status.BAD_REWARD, env, 0, ()
        if is_restart and (mode == Mode.STEP or not lane.origin):
            return Status.NO_EPISODE, env, 0, ()
        if is_restart and (rewards[env] or terminated[env] or truncated[env]):
            return Status.NOT_BLANK, env, 0, ()
        if (steps[env] or begins[env]) and (end + 1) % LANE_ROWS == 0:
            return Status.NO_KEYS, env, 0, ()
        if (steps[env] or begins[env]) and not _holds(handle, end - steps[env], end + 1):
            return Status.NEEDS_ROOM, env, 0, ()
    rewards, roles = rewards.astype(np.float32), form.roles.tolist()
    for env, lane in enumerate(lanes):
        for column, role in enumerate(roles):
            is_observation = role == Role.OBSERVATION
            if (steps[env] and role != Role.RETURN) or (begins[env] and is_observation):
                source = rewards if role == Role.REWARD else sources.get(column)
                [(block, row, _)] = pieces(handle, row := lane.end - 1 + is_observation, row + 1)
                blocks[block].columns[column][row] = 0 if source is None else source[env]
        if steps[env]:
            ending = TERMINATED if terminated[env] else TRUNCATED if truncated[env] else 0
            _record_step(b, lane, ending)
            totals[env] += rewards[env]
            returns += [float(totals[env])] if ending else []
        elif begins[env] or (mode == Mode.CLOSE and terminated[env]):
            if lane.state >= State.OPEN and (at := b.find(lane.entry)) >= 0:
                b.entry(at).flags = b.entry(at).flags & ~LIVE | TRUNCATED
                b.touch(at)
            lane.state, lane.episode = State.READY if begins[env] else State.CLOSED, 0
            lane.origin = lane.floor = lane.end if begins[env] else 0
            lane.end += bool(begins[env])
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
    wholes: Sequence[layout.Whole],
    /,
) -> int:
    """Adds trajectories, end to end in the lane `at`, all or none. Returns a Status."""
    b, roles = _Tables(tables), form.roles.tolist()
    if not b.has_room(len(wholes), len(wholes)):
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
        if not _holds(handle, floor, end := floor + n + 1):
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
        b.c.clock += max(t.steps, 1)
        b.epoch.last_seq, lane.end = b.c.clock - 1, end
    b.close()
    return _keep_to(limit, tables)


def _keep_to(limit: Limit | None, tables: Sequence[Any]) -> Status:
    if limit is None or (before := _Tables(tables).c).steps <= (limit := Limit(*limit)).max_steps:
        return Status.WRITTEN
    *others, counts, _ = tables
    lowest = max(limit.max_steps, before.steps - limit.oldest[layout.Tally.STEPS] + 1)
    evict((*others, counts, limit.oldest), lowest, limit.kept)
    left = counts[layout.Count.STEPS]
    counts[layout.Count.UNRELEASED] = unreleased = before.unreleased + before.steps - left
    is_over = left > limit.max_steps or unreleased >= limit.release_at
    return Status.OVER_LIMIT if is_over else Status.WRITTEN


def _record_step(b: _Tables, lane: Line, ending: int) -> None:
    row, epoch = lane.end - 1, b.epoch.id
    at = b.find(lane.entry) if lane.state >= State.OPEN else -1
    lane.floor = max(lane.floor, row - (MAX_FRAMES - 1))
    if at < 0 or b.entry(at).epoch != epoch or lane.state == State.CUT:
        entry_id = lane.entry = b.c.next_id
        if lane.state == State.READY:
            lane.episode = entry_id
        if at >= 0:  # A cut.
            b.entry(at).flags &= ~LIVE
            b.entry(at).next = entry_id
            b.touch(at)
        identity = entry_id, lane.episode, row - lane.origin
        at = b.add(row, 0, epoch, layout.LAZY, *identity, lane.floor)
    entry = b.entry(at)
    entry.steps += 1
    entry.flags = entry.flags & ~LIVE | (ending or LIVE)
    b.touch(at)
    b.count(0, 1)
    last = b.run(b.c.runs_hi - 1) if b.c.runs_hi > b.c.runs_lo else None
    if last and last.id == entry.id and last.seq + last.count == b.c.clock:
        last.count += 1
    else:
        b.log(entry.id, row, 1)
    b.epoch.last_seq, b.c.clock = b.c.clock, b.c.clock + 1
    lane.end += 1
    lane.state = State.CLOSED if ending else State.OPEN


def evict(tables: Sequence[Any], max_steps: int, kept: int, /) -> None:
    """Evicts the oldest steps down to `max_steps`, for as long as they are of the tables' epoch.

    A lane's rows are oldest first, so all before an evicted one are spent, but for the frames
    `kept` from a removed epoch.
    """
    b = _Tables(tables)
    c = b.c
    while c.steps > max_steps and c.runs_lo < c.runs_hi:
        run = b.run(c.runs_lo)
        entry = b.entry(at := b.find(run.id))
        if entry.epoch != b.epoch.id or not b.has_room(0, MAX_FRAMES + 1):
            break
        n = min(run.count, c.steps - max_steps)
        row = entry.floor = entry.row = entry.row + n
        entry.start, entry.steps = entry.start + n, entry.steps - n
        entry.flags |= layout.HEADLESS if entry.steps else GONE
        b.touch(at)
        while (at := b.find(b.entry(at).next)) >= 0 and b.entry(at).floor <= row:
            b.entry(at).floor = row
            b.touch(at)
        lane = b.lane(row // LANE_ROWS)
        if lane.episode == entry.episode:
            lane.floor = max(lane.floor, row)
        is_last = lane.state == State.CLOSED and not entry.steps and row + 1 == lane.end
        lane.spent = row + 1 if is_last else row - kept
        run.row, run.count, run.seq = run.row + n, run.count - n, run.seq + n
        c.runs_lo += not run.count
        b.count(-(not entry.steps), -n)
    while c.table_lo < c.table_hi and b.entry(c.table_lo).flags & GONE:
        c.table_lo += 1
    b.close()
