"""Adding whole trajectories."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rltask.episodes import cuts
from rltask.episodes.trajectory import Record
from rltask.kernel.layout import ENTRY_SIZE, LANE_END, STEPS
from rltask.store.columns.columns import Columns
from rltask.store.storage import Storage
from rltask.store.tables.epochs import Epoch
from rltask.system.atomic import at_once, putting, setting


class Addition(NamedTuple):
    """A `snapshot.Change`."""

    columns: Columns
    epochs: Sequence[Epoch]
    commit: Callable[[], None]


def prepare(
    storage: Storage,
    groups: Mapping[int, Sequence[Record]],
    replaced: Sequence[Epoch],
    ids: Iterable[int] | None = None,
) -> Addition:
    """Returns the change that adds each group to its epoch, or to a new one if that is replaced.

    All that can be refused is refused here, and nothing is visible until its commit.
    `ids` are for a shard's trajectories, and must be higher than any that it has.
    """
    table, insertions = storage.table, storage.insertions
    [lane] = storage.lanes.free(1)
    row = start = int(storage.lanes.array[lane, LANE_END])
    next_id, clock, dense_from = storage.next_id, insertions.clock, insertions.dense_from
    entries, runs, grown, written = [], [], [], []
    history, new_ids = storage.history, iter(itertools.count(next_id) if ids is None else ids)
    for epoch_id, records in groups.items():
        epoch = storage.epochs.get(epoch_id)
        if epoch is None or epoch in replaced:
            epoch = Epoch(epoch_id)
        first_id = epoch.first_id
        for record, next_id in zip(records, new_ids, strict=False):
            first_id = first_id or next_id
            lead = min(cuts.lead_of(record), history)
            written.append((row, cuts.with_lead(record, lead), lead + record.steps))
            row += lead
            identity = (next_id, record.episode_id or next_id, record.first_step)
            entries.append(
                (row, record.steps, epoch_id, record.ending, *identity, row - lead, 0, 0)
            )
            runs.append((next_id, row, record.steps, clock))
            row, next_id, clock = row + record.steps + 1, next_id + 1, clock + max(record.steps, 1)
            dense_from = dense_from if record.steps else clock
        counts = epoch.n_trajectories + len(records), epoch.n_steps + sum(r.steps for r in records)
        last = (next_id - 1, clock - 1) if records else (epoch.last_id, epoch.last_seq)
        grown.append((epoch, counts, (first_id, *last)))

    n, lane_rows = len(entries), storage.lane_rows + row - start
    columns, given = storage.columns.admitting(
        [held for _, held, _ in written], storage.ranges, storage.narrowed
    )
    columns = columns.reserving([(start, row)], lane_rows, storage.recycler.zeros)
    for (first, _, steps), held in zip(written, given, strict=True):
        columns.write(first, held, steps)
    new = np.array(entries, np.int64).reshape(n, ENTRY_SIZE)
    table.make_room(n)
    insertions.make_room(n)
    table.array[table.hi : table.hi + n] = new
    insertions.array[insertions.hi : insertions.hi + n] = np.array(runs, np.int64).reshape(n, 4)
    n_steps = storage.n_steps + sum(entry[STEPS] for entry in entries)
    totals = {"n_trajectories": storage.n_trajectories + n, "n_steps": n_steps}
    calls = [
        *setting(storage, next_id=next_id, version=storage.version + 1, columns=columns, **totals),
        *setting(table, hi=table.hi + n),
        *setting(insertions, hi=insertions.hi + n, clock=clock, dense_from=dense_from),
        putting(storage.lanes.array, (lane, LANE_END), row),
    ]
    for epoch, counts, (first_id, last_id, last_seq) in grown:
        calls += setting(epoch, first_id=first_id, last_id=last_id, last_seq=last_seq)
        calls += setting(epoch, n_trajectories=counts[0], n_steps=counts[1])
    epochs = [epoch for epoch, _, _ in grown]

    def commit() -> None:
        at_once(calls)
        table.touch(np.arange(table.hi - n, table.hi))
        for epoch in epochs:
            storage.epochs.put(epoch)

    return Addition(columns, epochs, commit)
