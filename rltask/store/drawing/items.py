"""What a sampler is given: the trajectories that have something to draw, as integers."""

import functools
import itertools

import numpy as np

from rltask.episodes.trajectory import TERMINATED
from rltask.kernel.layout import ENDING, EPISODE, EPOCH, FLAGS, ID, ROW, STEPS
from rltask.store.columns.columns import Columns
from rltask.store.drawing.index import Index
from rltask.values.fields import Array

_versions = itertools.count()


def _read_only(values: Array) -> Array:
    copy = np.array(values)
    copy.flags.writeable = False
    return copy


class _Totals:
    """The sums of trajectories' rewards. Only those that have changed are summed again."""

    def __init__(self) -> None:
        self._known, self._sums = np.zeros((3, 1), np.int64), np.zeros(1)  # No ID is 0.

    def of(self, columns: Columns, entries: Array) -> Array:
        keys = entries.T[[ID, ROW, STEPS]]
        at = np.searchsorted(self._known[0], keys[0], side="right") - 1
        sums = self._sums[at]
        for new in np.flatnonzero((self._known.take(at, 1) != keys).any(axis=0)).tolist():
            _, row, steps = keys[:, new].tolist()
            sums[new] = columns.field("rewards", row, row + steps).columns[0].sum(dtype=np.float64)
        self._known, self._sums = np.hstack([self._known[:, :1], keys]), np.append(0, sums)
        return np.asarray(sums)


class Items:
    """Read-only arrays, with one entry for each trajectory that has an item, oldest first.

    An item is a slice or a transition that the stream can draw.

    Attributes:
        counts: int64: how many items each has. They are numbered in the order of time.
        version: Another number whenever any of the arrays has changed.
    """

    def __init__(self, counts: Array, entries: Array, columns: Columns, totals: _Totals) -> None:
        self.counts, self.version = _read_only(counts), next(_versions)
        self._entries, self._columns, self._totals = entries, columns, totals

    @functools.cached_property
    def steps(self) -> Array:
        """int64: how many steps each holds."""
        return _read_only(self._entries[:, STEPS])

    @functools.cached_property
    def epochs(self) -> Array:
        return _read_only(self._entries[:, EPOCH])

    @functools.cached_property
    def episode_ids(self) -> Array:
        """int64: the pieces of a cut episode have the same one."""
        return _read_only(self._entries[:, EPISODE])

    @functools.cached_property
    def terminated(self) -> Array:
        return _read_only(self._entries[:, FLAGS] & ENDING == TERMINATED)

    @functools.cached_property
    def total_returns(self) -> Array:
        """float64: the undiscounted sum of the rewards that each holds."""
        return _read_only(self._totals.of(self._columns, self._entries))

    def __repr__(self) -> str:
        return f"<{self.counts.sum():,} items in {len(self.counts):,} trajectories>"


class Listed(Index):
    """Shows its spans as `Items`, for a sampler's `draw`."""

    items: Items
    _token = ""
    _listed: object = None  # The version of which `items` are.

    def refresh(self) -> None:
        super().refresh()
        if self._listed != self.version:
            storage, counts = self._store().storage, self.counts_of(slice(None))
            if self._token != storage.token:  # After a load, IDs repeat.
                self._token, self._totals = storage.token, _Totals()
            self.entries = np.flatnonzero(counts)  # Of each trajectory in `items`.
            held = storage.table.array.take(self.entries, 0)
            self.items = Items(counts[self.entries], held, storage.columns, self._totals)
            self._listed = self.version
