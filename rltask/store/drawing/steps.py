"""Indexes with an item at every step, for samplers that go through the steps in some order."""

from typing import NamedTuple

import numpy as np

from rltask.kernel.fallback import positions
from rltask.kernel.layout import EPOCH, ID, RUN_COUNT, RUN_ID, RUN_ROW, SPAN_FIRST
from rltask.store.drawing.index import Index, Query
from rltask.store.store import Store
from rltask.values.fields import Array, expand


class Tiles(NamedTuple):
    """Items that cover every step once, or else all those of a stride. The oldest are first."""

    found: Array  # int64[2, n]: their (entry, item) pairs, until the index has another version.
    ids: Array  # Of their trajectories.
    rows: Array  # At which they start.


class Steps(Index):
    """Its methods give (entry, item) pairs, with an entry of -1 for a step that is no item."""

    def __init__(self, store: Store, query: Query) -> None:
        anywhere = query.rule._replace(length=1, min_length=1, live_length=0, stride=0)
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
        if self._asked.stride:
            table, rule = storage.table.array, self._asked._replace(live_length=0)
            at = np.flatnonzero(self.counts_of(slice(None)))
            firsts, counts = positions.spans_of(table, self.spans, np.array(rule, np.int64), at)
            at, items = np.repeat(at, counts), expand(0 * counts, counts)
            rows = positions.starts_of(rule, table[at], np.repeat(firsts, counts), items)
            return Tiles(self._found(at, rows), table[at, ID], rows)
        ids, firsts, counts = self._chosen_runs().T[[RUN_ID, RUN_ROW, RUN_COUNT]]
        at, rows = np.repeat(storage.table.find_all(ids), counts), expand(firsts, counts)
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

    def _found(self, entries: Array, rows: Array) -> Array:
        items = rows - self.spans[entries, SPAN_FIRST] + self._asked.lead
        fits = (items >= 0) & (self.counts_of(entries) - items >= self._asked.min_length)
        return np.stack([np.where(fits, entries, -1), items])
