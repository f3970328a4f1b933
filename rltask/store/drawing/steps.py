"""Indexes with an item at every step, for samplers that go through the steps in some order."""

from typing import NamedTuple

import numpy as np

from rltask.kernel.layout import (
    EPOCH,
    FLAGS,
    ID,
    LIVE,
    ROW,
    RUN_COUNT,
    RUN_ID,
    RUN_ROW,
    SPAN_FIRST,
    STEPS,
)
from rltask.store import removal
from rltask.store.drawing.index import Index, Query
from rltask.store.store import Store
from rltask.values.fields import Array, expand


class Tiles(NamedTuple):
    """Items that cover every step once, oldest first."""

    found: Array  # int64[2, n]: their (entry, item) pairs, until the index has another version.
    ids: Array  # Of their trajectories.
    rows: Array  # Of their first steps.


class Steps(Index):
    """Its methods give (entry, item) pairs, with an entry of -1 for a step that is no item."""

    def __init__(self, store: Store, query: Query) -> None:
        anywhere = query.rule._replace(length=1, min_length=1, live_length=0)
        super().__init__(store, query._replace(rule=anywhere))
        self._asked = query.rule

    def at_rows(self, rows: Array) -> Array | None:
        """Returns None if the store has no step at all."""
        storage = self._store().storage
        return self._found(storage.locate(rows), rows) if storage.n_steps else None

    def in_trajectories(self, ids: Array, rows: Array) -> Array:
        return self._found(self._store().storage.table.find_all(ids), rows)

    def tiles(self) -> Tiles:
        storage = self._store().storage
        at, rows = self._steps_of(self._chosen_runs())
        found = self._found(at, rows)
        chosen = np.flatnonzero(
            (found[self.ENTRY] >= 0) & (found[self.ITEM] % self._asked.length == 0)
        )
        return Tiles(found[:, chosen], storage.table.array[at[chosen], ID], rows[chosen])

    def _chosen_runs(self) -> Array:
        """Returns a part of the insertion log that has every step of the query's epochs."""
        storage = self._store().storage
        if self.query.epochs is None:
            return np.asarray(storage.insertions.held())
        epochs, log = storage.epochs.choose(self.query.epochs), storage.insertions
        stop = max((epoch.last_seq for epoch in epochs), default=0) + 1
        reach = steps = sum(epoch.n_steps for epoch in epochs)
        while True:
            runs = log.between(max(stop - reach, 0), stop)
            labels = storage.table.array[storage.table.find_all(runs[:, RUN_ID]), EPOCH]
            own = runs[np.isin(labels, [epoch.id for epoch in epochs])]
            if own[:, RUN_COUNT].sum() == steps or reach >= stop:
                return np.asarray(own)
            reach *= 4

    def _steps_of(self, runs: Array) -> tuple[Array, Array]:
        """Returns the entry and the row of each step in some runs of the insertion log."""
        at = self._store().storage.table.find_all(runs[:, RUN_ID])
        return np.repeat(at, runs[:, RUN_COUNT]), expand(runs[:, RUN_ROW], runs[:, RUN_COUNT])

    def _found(self, entries: Array, rows: Array) -> Array:
        items = rows - self.spans[entries, SPAN_FIRST]
        fits = (items >= 0) & (self.counts_of(entries) - items >= self._asked.min_length)
        return np.stack([np.where(fits, entries, -1), items])


class Oldest(Steps):
    """For a queue: the slices that were completed first."""

    found: Array

    def find(self, n: int, takes_open_ends: bool) -> bool:
        """Puts up to n slices into `found`, and says whether there are so many."""
        self.refresh()
        storage, length = self._store().storage, self.query.length
        reach, table = (n + len(storage.lanes.array)) * length, storage.table.array
        while True:
            at, rows = self._steps_of(storage.insertions.first(reach))
            items = rows - self.spans[at, SPAN_FIRST]
            is_end = rows + 1 == table[at, ROW] + table[at, STEPS]
            is_end &= takes_open_ends | (table[at, FLAGS] & LIVE == 0)
            lasts = np.flatnonzero(is_end | ((items >= 0) & (items % length == length - 1)))
            is_slice = items[lasts] >= 0  # The others lack frames for a stack, and only leave.
            if np.count_nonzero(is_slice) >= n or reach >= storage.n_steps:
                break
            reach *= 2
        lasts = lasts[is_slice.cumsum() - is_slice < n]
        self._at, self._stops = at[lasts], rows[lasts] + 1
        self._among = int(lasts.max(initial=-1)) + 1
        lasts = lasts[items[lasts] >= 0]
        self.found = np.stack([at[lasts], items[lasts] - items[lasts] % length])
        return len(lasts) == n

    def identity(self) -> object:
        """Returns a value that is the same only for the same steps of the same store."""
        storage = self._store().storage
        return storage.token, storage.table.array[self._at][:, [ID, ROW]].tolist(), [*self._stops]

    def consume(self) -> None:
        """Removes the steps that it has found."""
        removal.consume(self._store().storage, self._at, self._stops, self._among)
