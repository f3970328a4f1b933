"""Removing epochs, the oldest steps, and those that a queue has delivered."""

from collections.abc import Sequence
from types import ModuleType

import numpy as np

from rltask.episodes import stacks
from rltask.kernel.layout import (
    ENDING,
    EPISODE,
    EPOCH,
    FLAGS,
    FLOOR,
    GONE,
    HEADLESS,
    LANE_EPISODE,
    LANE_FLOOR,
    LANE_ROWS,
    LANE_SPENT,
    LAZY,
    NEXT,
    ROW,
    RUN_ID,
    START,
    STEPS,
)
from rltask.store.columns import blocks
from rltask.store.columns.columns import Columns
from rltask.store.finishing import atomically
from rltask.store.storage import Storage
from rltask.store.tables.epochs import Epoch, new_edition
from rltask.store.tables.table import ranges_of
from rltask.system.atomic import at_once, putting, setting
from rltask.values.fields import Array

_PER_LANE = 32  # The steps that a queue delivers before it pays to look for a lane's unused rows.


def drop(storage: Storage, epochs: Sequence[Epoch]) -> None:
    """Removes epochs. After a cut, an episode keeps the frames that the store's stack needs."""
    epochs = [epoch for epoch in epochs if epoch.remains is None]
    if not epochs:
        return
    storage.recycler.clear()
    table, indexes = storage.table, [storage.indexes_of(epoch) for epoch in epochs]
    remains = [
        storage.view(own, storage.columns.only(ranges_of(own), may_copy=False))
        for own in (table.array[at] for at in indexes)
    ]
    at = np.concatenate(indexes)
    entries = table.array[at]
    unended = entries[entries[:, FLAGS] & (LAZY | ENDING) == LAZY].tolist()
    totals = storage.n_trajectories - len(at), storage.n_steps - int(entries[:, STEPS].sum())
    insertions, gone = storage.insertions, int(entries[:, STEPS].sum()) + len(at)
    insertions.dense_from = max(insertions.dense_from, *(e.last_seq + 1 for e in epochs))

    def commit() -> None:
        table.array[at, FLAGS] |= GONE
        table.touch(at)
        table.skip_gone()
        for entry in unended:
            floor = _kept_from(storage, entry[ROW] + entry[STEPS])
            table.raise_floors(entry[NEXT], floor)
            storage.lanes.raise_floor(entry[ROW], entry[EPISODE], floor)
        for epoch, trajectories in zip(epochs, remains, strict=True):
            epoch.remains = trajectories
            storage.epochs.remove(epoch)
        storage.n_trajectories, storage.n_steps = totals
        storage.version += 1

    atomically(commit, lambda: insertions.forget(gone))
    if len(storage.lanes.array) == 1 and at.max(initial=0) < table.lo < table.hi:
        # The usual case, which need not look at every entry.
        first = table.array[table.lo].tolist()
        storage.lanes.array[0, LANE_SPENT] = min(first[FLOOR], _kept_from(storage, first[ROW]))
        _release_spent(storage)
    elif _is_time_to_release(storage, gone):
        _release_all_unused(storage)


def _kept_from(storage: Storage, row: int) -> int:
    """Returns the earliest row that the store's own stack needs for the step at this one."""
    return row - storage.history


def _release_spent(storage: Storage) -> None:
    storage.columns, storage.unreleased = storage.columns.without(storage.lanes.spent()), 0


def _release_all_unused(storage: Storage) -> None:
    storage.columns, storage.unreleased = storage.columns.only(storage.ranges()), 0


def _is_time_to_release(storage: Storage, steps_gone: int) -> bool:
    """Says whether to free blocks now. That has a cost for each one held, so many go together."""
    storage.unreleased += steps_gone
    smallest = blocks.smallest_block(len(storage.lanes.array))
    least = smallest // 2 // max(storage.columns.schema.row_bytes, 1)
    storage.release_at = max(
        least, storage.n_rows // 64, min(2 * len(storage.lanes.array), storage.n_rows // 16), 1
    )
    return storage.unreleased >= storage.release_at


def _remove_if_empty(storage: Storage, epoch: Epoch) -> None:
    if not epoch.n_trajectories:
        epoch.remains = storage.view(
            storage.table.array[:0].copy(), Columns(storage.columns.schema)
        )
        storage.epochs.remove(epoch)


def evict(kernel: ModuleType, storage: Storage, max_steps: int | None) -> None:
    """Removes all but the newest so many steps, and each trajectory and epoch that this empties."""
    before = storage.n_steps
    while max_steps is not None and storage.n_steps > max_steps:
        _evict_from_oldest_epoch(kernel, storage, max_steps)
    if _is_time_to_release(storage, before - storage.n_steps):
        storage.recycler.room = storage.nbytes // 16
        _release_spent(storage)


def _evict_from_oldest_epoch(kernel: ModuleType, storage: Storage, max_steps: int) -> None:
    table, insertions = storage.table, storage.insertions
    table.make_journal_room(2 * stacks.MAX_FRAMES)
    epoch = storage.epochs[table.cells[table.find(insertions.first(1).item(0, RUN_ID)), EPOCH]]
    atomically(
        lambda: kernel.evict(storage.tables(epoch), max_steps, storage.history),
        lambda: _remove_if_empty(storage, epoch),
    )


def consume(storage: Storage, at: Array, stops: Array, last_seq: int) -> None:
    """Removes each entry's steps before the last of its stops, of which none came after a seq.

    Unlike an eviction, this keeps the frames that the store's stack needs.
    """
    table, insertions, lanes = storage.table, storage.insertions, storage.lanes
    heads = dict(zip(at.tolist(), stops.tolist(), strict=True))
    at, rows = np.array([*heads]), np.array([*heads.values()])
    old = table.array.take(at, 0)
    new, lost = old.copy(), rows - old[:, ROW]
    new[:, ROW], new[:, START], new[:, STEPS] = rows, old[:, START] + lost, old[:, STEPS] - lost
    new[:, FLOOR] = np.maximum(old[:, FLOOR], rows - storage.history)
    new[:, FLAGS] |= np.where(is_gone := new[:, STEPS] == 0, GONE, HEADLESS)

    steps = int(lost.sum())
    calls = setting(insertions, dense_from=max(insertions.dense_from, last_seq + 1))
    calls.append(putting(table.array, at, new))
    epochs = [storage.epochs[epoch] for epoch in set(old[:, EPOCH].tolist())]
    shares: list[tuple[Storage | Epoch, Array]] = [(e, old[:, EPOCH] == e.id) for e in epochs]
    for owner, is_own in [*shares, (storage, np.ones(len(old), bool))]:
        left = owner.n_trajectories - int(is_gone[is_own].sum())
        calls += setting(
            owner, n_trajectories=left, n_steps=owner.n_steps - int(lost[is_own].sum())
        )
    for epoch in epochs:  # Its parts have steps that a load must not bring back.
        calls += setting(epoch, edition=new_edition())

    def commit() -> None:
        at_once(calls)
        table.touch(at)
        table.skip_gone()
        for entry in new[new[:, NEXT] > 0].tolist():
            table.raise_floors(entry[NEXT], entry[FLOOR])
        is_open = lanes.array[rows // LANE_ROWS, LANE_EPISODE] == new[:, EPISODE]
        np.maximum.at(lanes.array[:, LANE_FLOOR], rows // LANE_ROWS, new[:, FLOOR] * is_open)
        for epoch in epochs:
            _remove_if_empty(storage, epoch)
        storage.version += 1

    atomically(commit, lambda: insertions.forget(steps + len(at)))
    if _is_time_to_release(storage, steps) and storage.unreleased >= _PER_LANE * len(lanes.array):
        _release_all_unused(storage)
