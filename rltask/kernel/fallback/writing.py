"""A writer's steps. `tables.py` says what the first five arguments are."""

import math
from collections.abc import Sequence
from types import SimpleNamespace as Line
from typing import Any

import numpy as np

from rltask.episodes.stacks import MAX_FRAMES
from rltask.episodes.trajectory import TERMINATED, TRUNCATED
from rltask.kernel import layout
from rltask.kernel.fallback import values
from rltask.kernel.fallback.gathering import pieces
from rltask.kernel.fallback.tables import Tables, holds, keep_to
from rltask.kernel.layout import (
    LANE_ROWS,
    LIVE,
    NOTE_BITS,
    NOTE_REACH,
    Form,
    Limit,
    Mode,
    Outcome,
    Role,
    State,
    Status,
)


def _read_step(form: Form, mode: int, step: layout.Step, lead: tuple[int, ...]) -> list[Any] | None:
    """Returns the sources, those of resets, the rewards and the three flags, all with one first
    axis. Or None if a value does not fit."""
    n, sources = math.prod(lead), values.Sources()
    marks = {2: Role.HAS_DIST_INPUTS, 3: Role.HAS_EXTRAS}

    def rows_of(node: Any, value: Any) -> values.Sources | None:
        own = None if node is None else values.nest_rows(form, node, value, lead)
        return own and {c: rows.reshape(n, *form.examples[c].shape[1:]) for c, rows in own.items()}

    for i, node in enumerate(form.nests[: None if mode >= Mode.STEP else mode == Mode.RESET]):
        if i > 1 and (step[i] is None or (type(step[i]) is dict and not step[i])):
            continue
        if (own := rows_of(node, step[i])) is None:
            return None
        marked = np.flatnonzero(form.roles == marks[i]).tolist() if i in marks else []
        sources |= own | {column: np.ones(n, bool) for column in marked}
    given = [
        sources,
        {} if step.reset_observations is None else rows_of(form.nests[0], step.reset_observations),
        values.each(step.reward, lead, float) if mode >= Mode.STEP else np.zeros(n),
        *(values.each(flag, lead, bool) for flag in (step.terminated, step.truncated)),
        np.ones(n, bool) if step.mask is None else values.each(step.mask, lead, bool),
    ]
    return None if any(each is None for each in given) else given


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
) -> Outcome:
    """Does what the Mode says in some lanes, with any values that their columns hold exactly.

    `tables` is None while an epoch must first begin or leave.
    """
    step, n = layout.Step(*step), len(owned.lanes)
    lead = ((step.times,) if step.times else ()) + (n,) * owned.is_vector
    if (given := _read_step(form, mode, step, lead)) is None or tables is None:
        return Outcome(Status.MISFIT if given is None else Status.NEEDS_ROOM, 0, 0, None)
    b, (sources, resets, rewards, terminated, truncated, mask) = Tables(tables), given
    lanes = [b.lane(at) for at in owned.lanes.tolist()]
    endings = np.where(terminated, TERMINATED, truncated * TRUNCATED).tolist()
    is_open, rows = [mode >= Mode.STEP and lane.state != State.CLOSED for lane in lanes], [0] * n
    deeds, firsts = {}, [lane.end - own for lane, own in zip(lanes, is_open, strict=True)]
    for at in np.flatnonzero(mask).tolist():
        env = at % n
        deeds[at] = is_open[env]  # Whether it is a step.
        if is_open[env] and not abs(rewards[at]) <= largest_reward:
            return Outcome(Status.BAD_REWARD, at, 0, None)
        if not is_open[env] and mode >= Mode.STEP:
            if mode == Mode.STEP or not lanes[env].origin:
                return Outcome(Status.NO_EPISODE, at, 0, None)
            if rewards[at] or endings[at]:
                return Outcome(Status.NOT_BLANK, at, 0, None)
        rows[env] += (mode != Mode.CLOSE) + bool(endings[at] and resets)
        is_open[env] = not endings[at] or bool(resets)

    steps, ends = sum(deeds.values()), [lane.end + k for lane, k in zip(lanes, rows, strict=True)]
    entries = n + (len(mask) > n) * sum(bool(endings[at]) for at in deeds)
    used = [env for env in range(n) if rows[env]]
    if full := [env for env in used if ends[env] // LANE_ROWS != lanes[env].end // LANE_ROWS]:
        return Outcome(Status.NO_KEYS, full[0], 0, None)
    longest = max((min(ends[i] - lanes[i].origin, b.c.steps + rows[i]) for i in used), default=0)
    is_mixed = (
        b.n_lanes > 1 and not b.c.next_id + entries >> 63 - NOTE_BITS and longest < NOTE_REACH
    )
    lines, notes = 1 if is_mixed else entries if n == 1 else steps, is_mixed * steps
    fits = all(holds(handle, firsts[env], ends[env]) for env in used)
    if not (
        fits
        and b.has_room(entries, lines, 2 * entries + n)
        and (not notes or b.c.notes_hi + notes <= b.c.notes_end)
    ):
        needs = [entries, lines, notes] + rows * (not fits)
        return Outcome(Status.NEEDS_ROOM, 0, 0, np.array(needs, np.int64))

    rewards, roles = np.where(mask, rewards, 0).astype(np.float32), form.roles.tolist()
    sources |= {column: rewards for column, role in enumerate(roles) if role == Role.REWARD}

    def put(given: values.Sources, at: int, row: int, is_observation: bool) -> None:
        [(block, offset, _)] = pieces(handle, row, row + 1)
        for column, role in enumerate(roles):
            if (role == Role.OBSERVATION) == is_observation and role != Role.RETURN:
                blocks[block].columns[column][offset] = given[column][at] if column in given else 0

    totals, returns, touched = owned.totals.copy(), [], set[int]()
    for at, is_step in deeds.items():
        lane, first = lanes[env := at % n], sources
        if is_step:
            put(sources, at, lane.end - 1, False)
            put(sources, at, lane.end, True)
            _record_step(b, lane, endings[at], is_mixed, touched)
            totals[env] += rewards[at]
            returns += [totals[env]] if endings[at] else []
            if not (first := endings[at] and resets):
                continue
        if lane.state >= State.OPEN and (index := b.find(lane.entry)) >= 0:
            b.entry(index).flags = b.entry(index).flags & ~LIVE | TRUNCATED
            touched.add(index)
        lane.state, lane.episode, lane.origin, lane.floor, totals[env] = State.CLOSED, 0, 0, 0, 0
        if mode != Mode.CLOSE:
            put(first, at, lane.end, True)
            lane.state, lane.origin, lane.floor = State.READY, lane.end, lane.end
            lane.end += 1
    for index in touched:
        b.touch(index)
    b.close((owned.totals, ..., totals))
    return Outcome(keep_to(limit, tables), 0, steps, np.array(returns) if returns else None)


def _record_step(b: Tables, lane: Line, ending: int, is_mixed: bool, touched: set[int]) -> None:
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
            touched.add(at)
        identity = entry_id, lane.episode, row - lane.origin
        at = b.add(row, 0, epoch, layout.LAZY, *identity, lane.floor)
    entry = b.entry(at)
    entry.steps += 1
    entry.flags = entry.flags & ~LIVE | (ending or LIVE)
    touched.add(at)
    b.count(0, 1)
    if is_mixed:
        b.notes[b.c.notes_hi] = entry.id << NOTE_BITS | row % (2 * NOTE_REACH)
        b.log(layout.MIXED, b.c.notes_hi, 1)
        b.c.notes_hi += 1
    else:
        b.log(entry.id, row, 1)
    lane.end += 1
    lane.state = State.CLOSED if ending else State.OPEN
