"""What saving takes from a store, and how loading makes one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rltask.episodes.trajectory import TERMINATED, TRUNCATED
from rltask.kernel.layout import ENDING, EPOCH, FLAGS, GONE, ID, START, STEPS
from rltask.store import annotations
from rltask.store.changes import Frozen, Loaded, Mark
from rltask.store.columns.columns import Columns
from rltask.store.snapshots import Snapshot
from rltask.store.store import Store, TaskState
from rltask.store.tables import priorities
from rltask.store.tables.epochs import new_edition
from rltask.store.writing import progress
from rltask.system.atomic import at_once
from rltask.values import generators


class StoreState(NamedTuple):
    """What a store has besides its steps. docs/format.md describes the last five."""

    generator: Any  # The state of its bit generator.
    n_replay_epochs: int | None = None
    max_replay_steps: int | None = None
    task: TaskState | None = None
    metadata: Any = None
    writers: Any = None
    balance: tuple[int, int] = (0, 0)
    priorities: Loaded | None = None  # Only in a load. A save has them by `freeze`.


class Lineage(NamedTuple):
    """A store's identity, which its forked copies share. A load or a pickle begins a new one."""

    token: str
    process: int  # The one that it began in.
    saves: dict[str, Any]  # The saver's own notes, by path.

    @classmethod
    def of(cls, store: Store) -> "Lineage":
        storage = store.storage
        return cls(storage.token, storage.process, storage.saves)


def capture(store: Store, encode: Callable[[Any], Any]) -> tuple[Snapshot, StoreState, Lineage]:
    """Returns all of a store at one moment. It changes nothing, and may interrupt a write.

    `encode` copies the metadata and the writers before they can change.
    """
    with store.lock:
        snapshot, limits = store.snapshot(), (store.n_replay_epochs, store.max_replay_steps)
        given = store.metadata, progress.all_saved(store.storage, snapshot.columns)
        metadata, writers = (encode(v) if v else None for v in given)
        generator, balance = store.generator.bit_generator.state, store.balance.saved()
        state = StoreState(generator, *limits, store.task, metadata, writers, balance)
        return snapshot, state, Lineage.of(store)


def marks(store: Store) -> dict[str, Mark]:
    """Returns the present moment of the priorities and of the annotations, if there are any."""
    own = {
        "priorities": store.priorities.mark() if store.priorities else None,
        "annotations": annotations.mark(store.storage, store.storage.columns),
    }
    return {name: mark for name, mark in own.items() if mark}


def freeze(store: Store, snapshot: Snapshot) -> dict[str, Frozen]:
    """Returns them as they are at a snapshot. Call it in the same transaction that took that."""
    frozen: dict[str, Frozen] = {}
    if store.priorities:
        frozen["priorities"] = priorities.FrozenPriorities(store.priorities, snapshot)
    if mark := annotations.mark(store.storage, snapshot.columns):
        in_lanes = store.storage.lanes.ranges()
        frozen["annotations"] = annotations.FrozenAnnotations(snapshot, mark, in_lanes)
    return frozen


def restored(snapshot: Snapshot, state: StoreState) -> Store:
    """Returns a store, which `attach_steps` completes. Raises ValueError unless the two fit."""
    limits = state.n_replay_epochs, state.max_replay_steps
    generator = generators.restored(state.generator)
    store = Store(snapshot.gamma, snapshot.stack, *limits, generator, snapshot)
    store.metadata, store.saved_task = dict(state.metadata or {}), state.task
    at_once(store.balance.resuming(state.balance))
    if state.priorities:
        store.priorities = priorities.restored(state.priorities, store.storage)
    return store


def attach_steps(store: Store, columns: Columns, annotated: Loaded | None, writers: Any) -> None:
    """Gives a restored store its rows, annotations and writers, and evicts what exceeds its cap."""
    store.storage.columns = columns
    if annotated:
        annotations.restore(store.storage, annotated)
    progress.reopen_all(store.storage, writers)
    store.follow_write()


def truncate_at(store: Store, lengths: Sequence[int], below_id: int) -> None:
    """Marks a just loaded store's episodes that terminated at one of these lengths as truncated."""
    entries = store.storage.table.array[: store.storage.table.hi]
    chosen = np.isin(entries[:, START] + entries[:, STEPS], lengths) & (entries[:, ID] < below_id)
    chosen &= entries[:, FLAGS] & (ENDING | GONE) == TERMINATED
    entries[chosen, FLAGS] ^= TERMINATED | TRUNCATED
    for epoch in set(entries[chosen, EPOCH].tolist()):
        store.storage.epochs[epoch].edition = new_edition()
