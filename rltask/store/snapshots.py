"""A store's steps at one moment: what a save or a pickle takes, and what a load builds on."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from rltask.episodes.stacks import Stack
from rltask.episodes.trajectory import TRUNCATED
from rltask.kernel.layout import (
    EPOCH,
    FLAGS,
    FRESH,
    ID,
    LAZY,
    LIVE,
    RUN_COUNT,
    RUN_ID,
    RUN_SEQ,
    STEPS,
)
from rltask.store.columns import blocks
from rltask.store.columns.columns import Columns
from rltask.store.columns.schema import Schema
from rltask.store.storage import Storage
from rltask.store.tables import insertions
from rltask.store.tables.epochs import Epoch
from rltask.store.tables.lanes import Lanes
from rltask.values import fields
from rltask.values.fields import Array
from rltask.values.pickling import Plain

_ENTRY_NAMES = "row steps epoch flags id episode start floor fresh next".split()  # noqa: SIM905
_RUN_NAMES = "id", "row", "count", "seq"


class Change(Protocol):
    """A write. Its commit is harmless to repeat.

    That brings in its steps and raises the storage's version at once. Its tape and its epochs may
    follow a little later.
    """

    @property
    def columns(self) -> Columns: ...
    @property
    def epochs(self) -> Sequence[Epoch]: ...
    def commit(self) -> None: ...


class Snapshot(NamedTuple):
    """It copies no steps. Those never change, and its tape keeps them even once they are pruned."""

    gamma: float
    stack: Stack | None
    columns: Columns
    entries: Array
    runs: Array
    epoch_ids: Sequence[int]
    lane_ends: Sequence[int]
    next_id: int
    clock: int
    overwritten: frozenset[str] = frozenset()
    kept: frozenset[int] = frozenset()
    editions: Sequence[int] = ()  # Of the epochs.

    @classmethod
    def of(
        cls, storage: Storage, change: Change | None = None, dropped: Sequence[Epoch] = ()
    ) -> "Snapshot":
        """Takes it as it will be once a change that has begun is done, and some epochs are gone."""
        entries, runs = storage.table.held(), storage.insertions.held().copy()
        for epoch in dropped:
            entries = entries[(entries[:, EPOCH] != epoch.id) | (entries[:, ID] > epoch.last_id)]
        if dropped:
            runs = runs[np.isin(runs[:, RUN_ID], entries[:, ID])]
        gone = set(dropped)
        editions = {
            epoch.id: epoch.edition
            for epoch in [*storage.epochs.values(), *(change.epochs if change else ())]
            # An epoch that has lost its last trajectory is about to go.
            if epoch not in gone and (epoch.n_trajectories or not epoch.last_id)
        }
        ids, columns = sorted(editions), change.columns if change else storage.columns
        counters = storage.lanes.ends, storage.next_id, storage.insertions.clock
        rest = storage.overwritten, storage.epochs.kept, [editions[epoch] for epoch in ids]
        return cls(storage.gamma, storage.stack, columns, entries, runs, ids, *counters, *rest)

    def to_plain(self) -> Plain:
        """Returns it for a pickle. The tables' columns go by name."""
        return {
            "gamma": self.gamma,
            "stack": self.stack,
            "fields": fields.to_nests(self.columns.schema.fields),
            "blocks": list(self.columns.blocks),
            "trajectories": dict(zip(_ENTRY_NAMES, self.entries.T.copy(), strict=True)),
            "runs": dict(zip(_RUN_NAMES, self.runs.T.copy(), strict=True)),
            "epochs": list(self.epoch_ids),
            "lane_ends": list(self.lane_ends),
            "next_id": self.next_id,
            "clock": self.clock,
            "overwritten": sorted(self.overwritten),
            "kept_epochs": sorted(self.kept),
        }

    @classmethod
    def from_plain(cls, plain: Plain) -> "Snapshot":
        schema = Schema(fields.from_nests(plain["fields"]))
        return cls(
            plain["gamma"],
            plain["stack"],
            Columns.mapped(schema, [blocks.unpickled(block) for block in plain["blocks"]]),
            np.stack([plain["trajectories"][name] for name in _ENTRY_NAMES], axis=1),
            np.stack([plain["runs"][name] for name in _RUN_NAMES], axis=1),
            plain["epochs"],
            plain["lane_ends"],
            plain["next_id"],
            plain["clock"],
            frozenset(plain["overwritten"]),
            frozenset(plain["kept_epochs"]),
        )

    @property
    def oldest(self) -> int:
        """The first stamp that is held."""
        return int(self.runs[0, RUN_SEQ]) if len(self.runs) else self.clock

    def restored(self) -> Storage:
        """Returns the storage. Its writers are not there, so open episodes are truncated."""
        storage, entries, runs = Storage(self.gamma, self.stack), self.entries.copy(), self.runs
        is_open = entries[:, FLAGS] & LIVE > 0
        entries[is_open, FLAGS] ^= LIVE | TRUNCATED
        storage.left_open = entries[is_open, ID]
        entries[:, FRESH] = 0
        for ledger, lines in ((storage.table, entries), (storage.insertions, runs)):
            ledger.make_room(len(lines))
            ledger.array[: len(lines)], ledger.hi = lines, len(lines)
        storage.columns, storage.lanes, storage.next_id = (
            self.columns,
            Lanes(self.lane_ends),
            self.next_id,
        )
        storage.n_trajectories, storage.n_steps = len(entries), int(entries[:, STEPS].sum())
        storage.has_lazy_returns = bool((entries[:, FLAGS] & LAZY).any())
        following = np.append(runs[1:, RUN_SEQ], self.clock)
        after_holes = (
            following[runs[:, RUN_SEQ] + runs[:, RUN_COUNT] != following] if len(runs) else []
        )
        storage.insertions.clock, storage.overwritten = self.clock, self.overwritten
        storage.insertions.dense_from = int(max([storage.insertions.oldest, *after_holes[-1:]]))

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
                epoch.last_seq = int(insertions.ends_of(own_runs[-1:])[0]) - 1
            storage.epochs.put(epoch)
        storage.epochs.kept = self.kept.intersection(self.epoch_ids)
        return storage


def _grouped(lines: Array, labels: Array, ids: Sequence[int]) -> list[Array]:
    """Returns the lines that have each of some sorted labels."""
    order = np.argsort(labels, kind="stable")
    return np.split(lines[order], np.searchsorted(labels[order], ids, side="right"))[:-1]
