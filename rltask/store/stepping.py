"""Adding one step to an open episode, and ending one early."""

from collections.abc import Callable, Mapping

import numpy as np

from rltask import fields, stacks
from rltask.fields import Field
from rltask.store.arrivals import RUN_COUNT, RUN_ID, RUN_STAMP
from rltask.store.atomic import atomically
from rltask.store.epochs import Epoch
from rltask.store.lanes import Episode
from rltask.store.layout import EPOCH, FLAGS, LAZY, LIVE, NEXT, NO_DIST_INPUTS, STEPS
from rltask.store.storage import Storage
from rltask.store.tape import LANE_ROWS, Tape
from rltask.trajectory import TRUNCATED

Step = Mapping[str, Field | None]  # Without a row axis. Its observation is the one after it.

_ONE_NUMBER = fields.plain(np.zeros(1, np.float32))


def written(storage: Storage, row: int, first: Field | None, step: Step, reward: float) -> Tape:
    """Returns a tape with the step written at a row, which nothing reads as a step yet.

    `first` is that row's observation, if it starts the episode.
    """
    tape, schema = storage.tape, storage.tape.schema
    if not schema.takes(step) or (first and not schema.takes({"observations": first})):
        incoming = [{name: field.as_row() for name, field in step.items() if field}]
        incoming[0] |= {"rewards": _ONE_NUMBER, "returns": _ONE_NUMBER}
        if first:
            incoming.insert(0, {"observations": first.as_row()})
        tape, admitted = tape.admitting(incoming, storage.ranges)
        step = {**step, "observations": admitted[-1]["observations"].row(0)}
        first = first and admitted[0]["observations"].row(0)
    block = tape.block_at(row)
    if block is None or row + 1 == block.end:
        tape = tape.reserving(row, row + 2, storage.lane_rows)
        block, following = tape.block_at(row), tape.block_at(row + 1)
        assert block
        assert following
    else:
        following = block
    at, spans = row - block.first, tape.schema.spans
    block.columns[spans["rewards"][0]][at] = reward
    for name, field in step.items():
        if name == "observations":
            _put(following.columns, row + 1 - following.first, spans[name], field)
        elif name in spans:
            _put(block.columns, at, spans[name], field)
    if first:
        _put(block.columns, at, spans["observations"], first)
    return tape


def _put(columns: tuple[fields.Array, ...], at: int, span: range, field: Field | None) -> None:
    for leaf, column in enumerate(span):
        if field is None:  # Not known to be zero: a write that failed may have been here.
            columns[column][at] = 0
        else:
            fields.assign(columns[column], at, field.columns[leaf])


def prepare(
    storage: Storage, tape: Tape, episode: Episode, epoch_id: int, ending: int, has_dist: bool
) -> Callable[[], None]:
    """Returns an action that makes the store hold the step just written at `episode.row`."""
    table, arrivals, lanes = storage.table, storage.arrivals, storage.lanes
    table.make_room(1)
    arrivals.make_room(1)
    cells, runs, row, stamp = table.cells, arrivals.cells, episode.row, arrivals.clock
    at = previous = table.find(episode.entry_id)
    is_new = at < 0 or cells[at, EPOCH] != epoch_id
    entry_id = storage.next_id if is_new else episode.entry_id
    floor = max(episode.floor, row - (stacks.MAX_FRAMES - 1))
    if is_new:
        at, identity = table.hi, (entry_id, episode.id or entry_id, row - episode.origin)
        table.array[at] = row, 0, epoch_id, LAZY | NO_DIST_INPUTS, *identity, floor, 0, 0
    steps = cells[at, STEPS] + 1
    flags = cells[at, FLAGS] & ~(LIVE | NO_DIST_INPUTS * has_dist) | (ending or LIVE)
    run = arrivals.hi - 1
    if (
        is_new
        or runs[run, RUN_ID] != entry_id
        or runs[run, RUN_STAMP] + runs[run, RUN_COUNT] < stamp
    ):
        run += 1
        arrivals.array[run] = entry_id, row, 0, stamp
    count = runs[run, RUN_COUNT] + 1
    epoch = storage.epochs.get(epoch_id) or Epoch(epoch_id, first_stamp=stamp)
    totals = storage.n_trajectories + is_new, storage.n_steps + 1
    own = epoch.n_trajectories + is_new, epoch.n_steps + 1

    def commit() -> None:
        storage.tape, lanes.ends[row // LANE_ROWS] = tape, row + 2
        cells[at, STEPS], cells[at, FLAGS] = steps, flags
        runs[run, RUN_COUNT], arrivals.hi, arrivals.clock = count, run + 1, stamp + 1
        table.touch(at)
        if is_new:
            table.hi, storage.next_id, storage.has_lazy_returns = at + 1, entry_id + 1, True
            episode.id, episode.entry_id = episode.id or entry_id, entry_id
            epoch.first_id, epoch.last_id = epoch.first_id or entry_id, entry_id
            storage.epochs.put(epoch)
            lanes.open[row // LANE_ROWS] = episode
            if previous >= 0:  # A cut.
                cells[previous, FLAGS] &= ~LIVE
                cells[previous, NEXT] = entry_id
                table.touch(previous)
        episode.row, episode.floor = row + 1, floor
        if ending:
            lanes.open.pop(row // LANE_ROWS, None)
        if storage.conversion:
            storage.conversion.pending.add(entry_id)
        (epoch.n_trajectories, epoch.n_steps), epoch.last_stamp = own, stamp
        storage.n_trajectories, storage.n_steps = totals
        storage.version = object()

    return commit


def truncate(storage: Storage, episode: Episode) -> None:
    """Ends an open episode at its last step."""
    table, at = storage.table, storage.table.find(episode.entry_id)

    def commit() -> None:
        if at >= 0:
            table.cells[at, FLAGS] = table.cells[at, FLAGS] & ~LIVE | TRUNCATED
            table.touch(at)
        storage.lanes.open.pop(episode.row // LANE_ROWS, None)
        storage.version = object()

    atomically(commit)
