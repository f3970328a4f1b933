"""Changing the schema and making room for whole trajectories, which the kernel's `append` adds."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from rltask.episodes import cuts
from rltask.episodes.trajectory import Record
from rltask.kernel.layout import LANE_END, Status, Whole
from rltask.store.columns.columns import Columns
from rltask.store.storage import Storage
from rltask.store.tables.epochs import Epoch


class Addition(NamedTuple):
    """Trajectories that are ready to be added, as a `snapshots.Change`."""

    columns: Columns
    epochs: Sequence[Epoch]
    commit: Callable[[], None]


def prepare(
    kernel: ModuleType,
    storage: Storage,
    groups: Mapping[int, Sequence[Record]],
    replaced: Sequence[Epoch],
    ids: Iterable[int] | None = None,
) -> Addition:
    """Returns the change that adds each group to its epoch, or to a new one if that is replaced.

    All that can be refused is refused here, and nothing is visible until its commit.
    `ids` are for a shard's trajectories, and must be higher than any that it has.
    """
    insertions, new_ids = storage.insertions, iter(itertools.repeat(0) if ids is None else ids)
    epochs, wholes, incoming = [], [], []
    clock, dense_from = insertions.clock, insertions.dense_from
    for at, records in groups.items():
        epoch = storage.epochs.get(at)
        epochs.append(epoch := Epoch(at) if epoch is None or epoch in replaced else epoch)
        for record, own in zip(records, new_ids, strict=False):
            lead, steps = min(cuts.lead_of(record), storage.history), record.steps
            incoming.append(cuts.with_lead(record, lead))
            origin = own, record.episode_id or 0, record.first_step
            wholes.append(Whole([], epoch.counters, *origin, lead, steps, record.ending))
            clock += max(steps, 1)
            dense_from = dense_from if steps else clock

    columns, admitted = storage.columns.admitting(incoming, storage.ranges, storage.narrowed)
    schema, nothing = columns.schema, list[Any]([None])
    for whole, given in zip(wholes, admitted, strict=True):
        for name, span in schema.spans.items():
            leaves = schema.cast(name, given[name]) if name in given else nothing * len(span)
            whole.sources.extend(leaves)
    [lane], rows = storage.lanes.free(1), sum(whole.lead + whole.steps + 1 for whole in wholes)
    start, allocate = int(storage.lanes.array[lane, LANE_END]), storage.recycler.zeros
    columns = columns.reserving([(start, start + rows)], storage.lane_rows + rows, allocate)
    storage.table.make_room(len(wholes))
    storage.table.make_journal_room(len(wholes))
    insertions.make_room(len(wholes))
    tables, version = storage.tables(Epoch(0)), storage.version
    target = columns.handle(kernel), columns.blocks, schema.form, lane

    def commit() -> None:
        if storage.version == version:
            insertions.dense_from = dense_from  # Too high a bound does no harm in the meantime.
            status = kernel.append(tables, None, *target, storage.gamma, (*wholes,))
            assert status == Status.WRITTEN
        storage.columns = columns
        for epoch in epochs:
            storage.epochs.put(epoch)

    return Addition(columns, epochs, commit)
