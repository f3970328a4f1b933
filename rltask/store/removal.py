"""Removing epochs, and evicting the oldest steps. Both are harmless to run again."""

from collections.abc import Sequence

import numpy as np

from rltask import stacks
from rltask.store.arrivals import RUN_COUNT, RUN_ID, RUN_ROW, RUN_STAMP
from rltask.store.atomic import atomically
from rltask.store.epochs import Epoch
from rltask.store.layout import (
    ENDING,
    EPISODE,
    EPOCH,
    FLAGS,
    FLOOR,
    GONE,
    HEADLESS,
    ID,
    LAZY,
    NEXT,
    ROW,
    START,
    STEPS,
)
from rltask.store.reading import Trajectories
from rltask.store.storage import Storage
from rltask.store.table import ranges_of
from rltask.store.tape import LANE_ROWS


def drop(storage: Storage, epochs: Sequence[Epoch]) -> None:
    """Removes epochs. After a cut, an episode keeps the frames that the store's stack needs."""
    epochs = [epoch for epoch in epochs if epoch.remains is None]
    if not epochs:
        return
    table, indexes = storage.table, [storage.indexes_of(epoch) for epoch in epochs]
    remains = [
        Trajectories(storage.tape.only(ranges_of(own)), own, storage.gamma)
        for own in (table.array[at] for at in indexes)
    ]
    at = np.concatenate(indexes)
    entries = table.array[at]
    unended = entries[entries[:, FLAGS] & (LAZY | ENDING) == LAZY].tolist()
    totals = storage.n_trajectories - len(at), storage.n_steps - int(entries[:, STEPS].sum())

    def commit() -> None:
        table.array[at, FLAGS] |= GONE
        table.touch(*at.tolist())
        table.skip_gone()
        for entry in unended:
            floor = _kept_from(storage, entry[ROW] + entry[STEPS])
            table.raise_floors(entry[NEXT], floor)
            storage.lanes.raise_floor(entry[ROW], entry[EPISODE], floor)
        for epoch, trajectories in zip(epochs, remains, strict=True):
            epoch.remains = trajectories
            storage.epochs.remove(epoch)
        storage.n_trajectories, storage.n_steps = totals
        storage.version = object()

    atomically(storage.arrivals.removal(entries[:, ID], max(e.last_stamp for e in epochs)), commit)
    if storage.conversion:
        storage.conversion.pending.difference_update(entries[:, ID].tolist())
    if len(storage.lanes.ends) == 1 and at.max(initial=0) < table.lo < table.hi:
        # The usual case, which need not look at every entry.
        _free(
            storage,
            0,
            min(table.cells[table.lo, FLOOR], _kept_from(storage, table.cells[table.lo, ROW])),
        )
    else:
        needed = storage.ranges()
        storage.tape = storage.tape.only(needed)
        if storage.conversion:
            storage.conversion.tape = storage.conversion.tape.only(needed)


def _kept_from(storage: Storage, row: int) -> int:
    """Returns the earliest row that the store's own stack needs for the step at this one."""
    return row - stacks.history(storage.stack)


def _free(storage: Storage, start: int, stop: int) -> None:
    storage.tape = storage.tape.without(start, stop)
    if storage.conversion:
        storage.conversion.tape = storage.conversion.tape.without(start, stop)


def evict(storage: Storage, max_steps: int | None) -> None:
    """Removes all but the newest so many steps, and each trajectory and epoch that this empties."""
    while max_steps is not None and storage.n_steps > max_steps:
        _evict_from_oldest_run(storage, storage.n_steps - max_steps)


def _evict_from_oldest_run(storage: Storage, at_most: int) -> None:
    table, arrivals, lanes = storage.table, storage.arrivals, storage.lanes
    cells, runs, run = table.cells, arrivals.cells, arrivals.lo
    entry_id, n = runs[run, RUN_ID], min(runs[run, RUN_COUNT], at_most)
    count, stamp = runs[run, RUN_COUNT] - n, runs[run, RUN_STAMP] + n
    at = table.find(entry_id)
    row, steps, start = cells[at, ROW] + n, cells[at, STEPS] - n, cells[at, START] + n
    epoch = storage.epochs[cells[at, EPOCH]]
    totals = storage.n_trajectories - (not steps), storage.n_steps - n
    own = epoch.n_trajectories - (not steps), epoch.n_steps - n

    def commit() -> None:
        runs[run, RUN_ROW], runs[run, RUN_COUNT], runs[run, RUN_STAMP] = row, count, stamp
        arrivals.lo = run + (not count)
        cells[at, ROW], cells[at, STEPS], cells[at, START], cells[at, FLOOR] = (
            row,
            steps,
            start,
            row,
        )
        cells[at, FLAGS] |= HEADLESS if steps else GONE
        table.touch(at)
        table.raise_floors(cells[at, NEXT], row)
        lanes.raise_floor(row, cells[at, EPISODE], row)
        table.skip_gone()
        epoch.n_trajectories, epoch.n_steps = own
        if not epoch.n_trajectories:
            epoch.remains = Trajectories(
                storage.tape.only([]), table.array[:0].copy(), storage.gamma
            )
            storage.epochs.remove(epoch)
        storage.n_trajectories, storage.n_steps = totals
        storage.version = object()

    atomically(commit)
    # A lane's rows are in order of arrival, so of those before this one, only frames that were
    # kept from a removed epoch can still be needed.
    lane = row // LANE_ROWS
    is_spent = row + 1 == lanes.ends[lane] and lane not in lanes.open
    _free(
        storage, lane * LANE_ROWS, (lane + 1) * LANE_ROWS if is_spent else _kept_from(storage, row)
    )
    if storage.conversion and not steps:
        storage.conversion.pending.discard(entry_id)
