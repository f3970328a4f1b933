"""Building a Storage from its entries and runs, for a load or an unpickled copy."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rltask.fields import Array
from rltask.stacks import Stack
from rltask.store import arrivals
from rltask.store.epochs import Epoch
from rltask.store.lanes import Lanes
from rltask.store.layout import (
    EPOCH,
    FLAGS,
    FRESH,
    ID,
    LAZY,
    LIVE,
    RUN_COUNT,
    RUN_ID,
    RUN_STAMP,
    STEPS,
)
from rltask.store.storage import Storage
from rltask.store.tape import Tape
from rltask.trajectory import TRUNCATED


class Snapshot(NamedTuple):
    gamma: float
    stack: Stack | None
    tape: Tape
    entries: Array
    runs: Array
    epoch_ids: Sequence[int]
    lane_ends: Sequence[int]
    next_id: int
    clock: int
    overwritten: frozenset[str] = frozenset()

    @classmethod
    def of(cls, storage: Storage) -> "Snapshot":
        held = storage.tape, storage.table.held(), storage.arrivals.held().copy()
        ids, counters = list(storage.epochs.ids), (storage.next_id, storage.arrivals.clock)
        return cls(
            storage.gamma,
            storage.stack,
            *held,
            ids,
            storage.lanes.ends,
            *counters,
            storage.overwritten,
        )

    def restored(self) -> Storage:
        """Returns the storage. Its writers are not there, so open episodes are truncated."""
        storage, entries, runs = Storage(self.gamma, self.stack), self.entries.copy(), self.runs
        entries[entries[:, FLAGS] & LIVE > 0, FLAGS] ^= LIVE | TRUNCATED
        entries[:, FRESH] = 0
        for ledger, lines in ((storage.table, entries), (storage.arrivals, runs)):
            ledger.make_room(len(lines))
            ledger.array[: len(lines)], ledger.hi = lines, len(lines)
        storage.tape, storage.lanes, storage.next_id = (
            self.tape,
            Lanes(self.lane_ends),
            self.next_id,
        )
        storage.n_trajectories, storage.n_steps = len(entries), int(entries[:, STEPS].sum())
        storage.has_lazy_returns = bool((entries[:, FLAGS] & LAZY).any())
        following = np.append(runs[1:, RUN_STAMP], self.clock)
        after_holes = (
            following[runs[:, RUN_STAMP] + runs[:, RUN_COUNT] != following] if len(runs) else []
        )
        storage.arrivals.clock, storage.overwritten = self.clock, self.overwritten
        storage.arrivals.dense_from = int(max([storage.arrivals.oldest, *after_holes[-1:]]))

        ids = entries[storage.table.find_all(runs[:, RUN_ID]), EPOCH]
        for epoch_id, own, own_runs in zip(
            self.epoch_ids,
            _grouped(entries, entries[:, EPOCH], self.epoch_ids),
            _grouped(runs, ids, self.epoch_ids),
            strict=True,
        ):
            epoch = Epoch(epoch_id)
            epoch.n_trajectories, epoch.n_steps = len(own), int(own[:, STEPS].sum())
            if len(own):
                epoch.first_id, epoch.last_id = own[[0, -1], ID].tolist()
                epoch.first_stamp = int(own_runs[0, RUN_STAMP])
                epoch.last_stamp = int(arrivals.ends_of(own_runs[-1:])[0]) - 1
            storage.epochs.put(epoch)
        return storage


def _grouped(lines: Array, labels: Array, ids: Sequence[int]) -> list[Array]:
    """Returns the lines that have each of some sorted labels."""
    order = np.argsort(labels, kind="stable")
    return np.split(lines[order], np.searchsorted(labels[order], ids, side="right"))[:-1]
