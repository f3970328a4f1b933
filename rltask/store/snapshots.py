"""A store's steps at one moment: what a save or a pickle takes, and what a load builds on."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from rltask.episodes.stacks import Stack
from rltask.episodes.trajectory import TERMINATED, TRUNCATED
from rltask.kernel import layout
from rltask.kernel.layout import EPOCH, FLAGS, ID, LIVE, RUN_ID, STEPS
from rltask.store.columns.columns import Columns
from rltask.store.columns.schema import Schema
from rltask.store.storage import Storage
from rltask.store.tables import insertions
from rltask.store.tables.epochs import Epoch
from rltask.store.tables.lanes import Lanes
from rltask.store.tables.table import merged
from rltask.values import dtypes, fields
from rltask.values.fields import Array
from rltask.values.pickling import Plain

# The columns of the tables in memory, in order, by their names in a pickle.
_ENTRY_NAMES = "row steps epoch flags id episode start floor fresh next".split()  # noqa: SIM905
_RUN_NAMES = "id", "row", "count", "seq"
_FLAGS = {
    "terminated": TERMINATED,
    "truncated": TRUNCATED,
    "lacks_dist_inputs": layout.NO_DIST_INPUTS,
    "is_lazy": layout.LAZY,
    "is_open": LIVE,
    "is_headless": layout.HEADLESS,
}


class Change(Protocol):
    """A write that is ready to commit, which is harmless to repeat.

    The commit brings in its steps and raises the storage's version at once. Its columns and its
    epochs may follow a little later.
    """

    @property
    def columns(self) -> Columns: ...
    @property
    def epochs(self) -> Sequence[Epoch]: ...
    def commit(self) -> None: ...


class TrajectoryTable(NamedTuple):
    """Arrays with one element for each trajectory, in order of id."""

    row: Array  # It fills steps + 1 rows of the columns from this one on.
    steps: Array
    epoch: Array
    id: Array
    episode: Array
    start: Array  # Its first step's number in the episode.
    floor: Array  # The earliest row that a stack may read.
    next: Array  # The id of the trajectory after its cut, or 0.
    terminated: Array
    truncated: Array
    lacks_dist_inputs: Array
    is_lazy: Array  # Its returns are calculated when they are read.
    is_open: Array  # Its writer may still add to it.
    is_headless: Array  # Its first steps have left.


class Runs(NamedTuple):
    """Arrays with one element for each run of a trajectory's consecutive steps, oldest first."""

    id: Array
    row: Array
    steps: Array
    seq: Array  # The first step's sequence number. A run of no steps uses up one.


class Snapshot(NamedTuple):
    """A store's steps at one moment. It shares the columns, which keep them even once pruned."""

    gamma: float
    stack: Stack | None
    columns: Columns
    trajectories: TrajectoryTable
    runs: Runs
    # Each epoch's edition, in order. While that stays, it only gains steps and loses the oldest.
    # A store makes no negative edition, so a load can give those.
    epochs: Mapping[int, int]
    lane_ends: Sequence[int]
    next_id: int
    clock: int  # The next sequence number.
    kept: frozenset[int] = frozenset()  # The epochs that pruning spares.
    overwritten: frozenset[str] = frozenset()  # The extras that have been annotated.
    left_open: Array | tuple[()] = ()  # The ids that the store's load has truncated.

    @classmethod
    def of(
        cls, storage: Storage, change: Change | None = None, dropped: Sequence[Epoch] = ()
    ) -> "Snapshot":
        """Takes it as it will be once a change that has begun is done, and some epochs are gone."""
        entries, runs = storage.table.held(), storage.insertions.held()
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
        columns = change.columns if change else storage.columns
        table = _table_of(dict(zip(_ENTRY_NAMES, entries.T, strict=True)))
        held = columns, table, Runs(*runs.T), dict(sorted(editions.items()))
        counters = storage.lanes.ends, storage.next_id, storage.insertions.clock
        rest = storage.epochs.kept, storage.overwritten, storage.left_open
        return cls(storage.gamma, storage.stack, *held, *counters, *rest)

    @classmethod
    def empty(cls, gamma: float, stack: Stack | None = None) -> "Snapshot":
        return cls.of(Storage(gamma, stack))

    def to_plain(self) -> Plain:
        """Returns it for a pickle. The tables' columns go by name."""
        return {
            "gamma": self.gamma,
            "stack": self.stack,
            "fields": fields.to_nests(self.columns.schema.fields),
            "dtypes": dtypes.names(self.columns.schema.dtypes),
            **self.columns.to_plain(),
            "trajectories": dict(zip(_ENTRY_NAMES, self.entries.T.copy(), strict=True)),
            "runs": dict(zip(_RUN_NAMES, np.stack(self.runs), strict=True)),
            "epochs": list(self.epochs),
            "lane_ends": list(self.lane_ends),
            "next_id": self.next_id,
            "clock": self.clock,
            "overwritten": sorted(self.overwritten),
            "kept_epochs": sorted(self.kept),
        }

    @classmethod
    def from_plain(cls, plain: Plain) -> "Snapshot":
        schema = Schema(fields.from_nests(plain["fields"]), dtypes.checked(plain["dtypes"]))
        return cls(
            plain["gamma"],
            plain["stack"],
            Columns.from_plain(schema, plain),
            _table_of(plain["trajectories"]),
            Runs(*(plain["runs"][name] for name in _RUN_NAMES)),
            dict.fromkeys(plain["epochs"], -1),
            plain["lane_ends"],
            plain["next_id"],
            plain["clock"],
            frozenset(plain["kept_epochs"]).intersection(plain["epochs"]),
            frozenset(plain["overwritten"]),
        )

    @property
    def oldest(self) -> int:
        """The first sequence number that is held."""
        return int(self.runs.seq[0]) if len(self.runs.seq) else self.clock

    @property
    def entries(self) -> Array:
        """A copy of the trajectories in the kernel's layout, for the store's own use."""
        named = self.trajectories._asdict()
        named["flags"] = sum(named[name] * np.uint8(bit) for name, bit in _FLAGS.items())
        named["fresh"] = np.zeros(len(self.trajectories.id), np.int64)
        return np.stack([named[name] for name in _ENTRY_NAMES], axis=1)

    def ranges(self) -> Array:
        """Returns the rows that the trajectories and their stacks read, in order and merged."""
        table = self.trajectories
        return merged(table.floor, table.row + table.steps + 1)

    def restored(self) -> Storage:
        """Returns the storage. Its writers are not there, so open episodes are truncated."""
        storage, table = Storage(self.gamma, self.stack), self.trajectories
        entries, runs = self.entries, np.stack(self.runs, axis=1)
        entries[table.is_open, FLAGS] ^= LIVE | TRUNCATED
        storage.table.make_room(len(entries))
        storage.table.array[: len(entries)], storage.table.hi = entries, len(entries)
        storage.insertions.replace(runs)
        storage.columns, storage.lanes = self.columns, Lanes(self.lane_ends)
        storage.next_id, storage.left_open = self.next_id, table.id[table.is_open]
        storage.n_trajectories, storage.n_steps = len(entries), int(table.steps.sum())
        storage.has_lazy_returns = bool(table.is_lazy.any())
        following = np.append(self.runs.seq, self.clock)[1:]
        after_holes = following[self.runs.seq + self.runs.steps != following]
        storage.insertions.clock, storage.overwritten = self.clock, self.overwritten
        storage.insertions.dense_from = int(max([self.oldest, *after_holes[-1:]]))

        ids, of_runs = list(self.epochs), table.epoch[storage.table.find_all(self.runs.id)]
        groups = _grouped(entries, table.epoch, ids), _grouped(runs, of_runs, ids)
        for epoch, own, own_runs in zip(map(Epoch, ids), *groups, strict=True):
            epoch.edition = self.epochs[epoch.id]
            epoch.n_trajectories, epoch.n_steps = len(own), int(own[:, STEPS].sum())
            if len(own):
                epoch.first_id, epoch.last_id = own[[0, -1], ID].tolist()
                epoch.last_seq = int(insertions.ends_of(own_runs[-1:])[0]) - 1
            storage.epochs.put(epoch)
        storage.epochs.kept = self.kept
        return storage


def _table_of(columns: Mapping[str, Array]) -> TrajectoryTable:
    flags = columns["flags"].astype(np.uint8)
    named = {**columns, **{name: flags & bit > 0 for name, bit in _FLAGS.items()}}
    return TrajectoryTable(*(named[name] for name in TrajectoryTable._fields))


def _grouped(lines: Array, labels: Array, ids: Sequence[int]) -> list[Array]:
    """Returns the lines that have each of some sorted labels."""
    order = np.argsort(labels, kind="stable")
    return np.split(lines[order], np.searchsorted(labels[order], ids, side="right"))[:-1]
