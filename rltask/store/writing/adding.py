"""Adding whole trajectories, by the kernel's `append`.

`add` hands them over as they are. Where an epoch or the schema must change, `prepare` comes first.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from rltask.episodes import cuts
from rltask.episodes.trajectory import Record
from rltask.kernel.layout import LANE_END, Status, Whole
from rltask.store import reading
from rltask.store.columns.columns import Columns
from rltask.store.columns.schema import has_other_classes
from rltask.store.storage import Storage
from rltask.store.tables.epochs import Epoch
from rltask.values import fields


class Addition(NamedTuple):
    """Trajectories that are ready to be added, as a `snapshots.Change`."""

    columns: Columns
    epochs: Sequence[Epoch]
    commit: Callable[[], None]


def add(kernel: ModuleType, storage: Storage, epoch: Epoch, records: Sequence[Record]) -> int:
    """Adds trajectories to a held epoch and evicts, or changes nothing. Returns a Status."""
    columns, cap, wholes = storage.columns, storage.cap, []
    schema = columns.schema
    for held, steps, ending, _, first_step, episode, _, _, lead in records:
        if lead or not steps:
            return Status.MISFIT
        sources: list[Any] = [None] * len(schema.columns)
        for name, (structure, leaves) in held.items():
            if (example := schema.fields.get(name)) is None or (
                structure is not (known := example.structure)
                and (structure != known or has_other_classes(known, structure))
            ):
                return Status.MISFIT
            span = schema.spans[name]
            sources[span.start : span.stop] = leaves
        wholes.append((sources, epoch.counters, 0, episode or 0, first_step, 0, steps, ending))
    [lane], target, has_room = storage.lanes.free(1), columns, False
    while True:
        status: int = kernel.append(
            storage.insertions.tables(storage.lanes.array, epoch.counters),
            (cap, storage.history, storage.epochs.ends[1], storage.release_at) if cap else None,
            target.attached or target.handle(kernel),
            target.blocks,
            schema.form,
            lane,
            storage.gamma,
            (*wholes,),
        )
        if not status or status == Status.OVER_LIMIT:
            return status
        if status != Status.NEEDS_ROOM or has_room:
            storage.columns = columns
            return status
        # Rows that no table names are not seen, so an interrupt may leave them.
        sizes = [record.steps + 1 for record in records]
        storage.columns = target = _with_room(storage, columns, lane, sizes)
        has_room = True


def _with_room(storage: Storage, columns: Columns, lane: int, sizes: Sequence[int]) -> Columns:
    """Makes room in the tables for trajectories of so many rows, and returns columns for them."""
    storage.table.make_room(len(sizes))
    storage.table.make_journal_room(len(sizes))
    storage.insertions.make_room(len(sizes))
    start, rows = int(storage.lanes.array[lane, LANE_END]), sum(sizes)
    return storage.with_room(columns, [(start, start + rows)], rows)


def completed(kernel: ModuleType, record: Record, gamma: float) -> Record:
    """Returns a record with no spare rows, and with its returns, unless those overflow."""
    held = fields.steps_between(record.fields, 0, record.steps)
    if "returns" not in held:
        held["returns"] = reading.returns_of(kernel, held, gamma)
    return record._replace(fields=held)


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
    leaving = set(replaced)
    for at, records in groups.items():
        epoch = storage.epochs.get(at)
        epochs.append(epoch := Epoch(at) if epoch is None or epoch in leaving else epoch)
        for record, own in zip(records, new_ids, strict=False):
            lead, steps = min(cuts.lead_of(record), storage.history), record.steps
            incoming.append(cuts.with_lead(completed(kernel, record, storage.gamma), lead))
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
    [lane] = storage.lanes.free(1)
    columns = _with_room(storage, columns, lane, [own.lead + own.steps + 1 for own in wholes])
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
