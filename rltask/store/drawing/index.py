"""Which items each trajectory has, kept up to date as the store changes."""

import weakref
from typing import Any, NamedTuple, Self

import numpy as np

from rltask.kernel.layout import RUN_COUNT, RUN_ID, RUN_ROW, SPAN_COUNT, SPAN_SINCE, Count, Rule
from rltask.store.storage import Storage
from rltask.store.store import Store
from rltask.values.fields import Array

WHOLE = 2**61  # A length that takes every trajectory whole.
_CACHED_INDEXES = 8
_VERSION, _JOURNAL_SIZE = int(Count.VERSION), int(Count.JOURNAL_SIZE)  # Read at every draw.

Chosen = tuple[int, ...] | None  # Epoch ids, or all.
# The least and the greatest length of a draw's positions, and whether any returns there are stale.
Placed = tuple[int, int, bool]


class Query(NamedTuple):
    """Which items there are to draw."""

    epochs: Chosen
    length: int  # The most positions in a slice, or steps in an n-step window.
    rule: Rule
    newest: int | None = None

    @classmethod
    def of_slices(
        cls, epochs: Chosen, length: int, min_length: int, margin: int, history: int
    ) -> "Query":
        length = min(length, WHOLE)
        return cls(
            epochs, length, Rule(length, min_length, length, margin, history, length == WHOLE)
        )

    @classmethod
    def of_transitions(cls, epochs: Chosen, n_step: int, next_step: bool, history: int) -> "Query":
        return cls(epochs, n_step, Rule(1, 1, n_step + next_step, 0, history, False))


class Index:
    """For each entry of the table, its span: the rows at which an item of the query starts.

    A refresh looks only at the entries that the table's journal lists as changed. Use an index
    only while the store is locked, as it is during a source's `draw`.
    """

    ENTRY, ITEM = 0, 1  # The two rows of an array of drawn items, int64[2, n].
    keeps_spans = True  # If not, `spans` is empty, and the kernel works out each when it is drawn.

    @classmethod
    def shared(cls, store: Store, query: Query, *options: Any) -> Self:
        """Returns a recent one if there is one, so that a new stream need not weigh everything."""
        with store.lock:
            key = cls, query, options
            index: Self = store.indexes.pop(key, None) or cls(store, query, *options)
            store.indexes[key] = index
            if len(store.indexes) > _CACHED_INDEXES:
                del store.indexes[next(iter(store.indexes))]
            return index

    def __init__(self, store: Store, query: Query) -> None:
        self._store: Any = weakref.ref(store)  # The store keeps its indexes.
        self._kernel, self.query = store.kernel, query
        self.spans = np.zeros((0, 3), np.int64)
        self._rule = np.array(query.rule, np.int64)
        self._epochs = np.zeros(0, np.int64)  # The chosen ones, if the query chooses.
        self._since = 0  # The sequence number of the oldest of the newest steps.
        self._version: object = None
        self._generation: object = None
        self._journal: Any = None
        self._read = 0

    def refresh(self) -> None:
        """Catches up with the store."""
        storage = (store := self._store()).storage
        table, counters = storage.table, storage.counters
        if counters[_VERSION] == self._version and table.generation is self._generation:
            return
        since = storage.insertions.seq_of_newest(self.query.newest) if self.query.newest else 0
        is_new = table.generation is not self._generation or since < self._since
        self._generation = None  # If this is interrupted, the next one starts anew.
        if self._is_outdated(store) or is_new:
            self.spans = np.zeros((len(table.array) * self.keeps_spans, 3), np.int64)
            self._since, self._journal = 0, None
            self._start(store)
        if table.journal is self._journal:
            where = table.journal[self._read : counters[_JOURNAL_SIZE]]
        else:
            where = np.arange(table.hi)
        if self.query.epochs is not None:
            where = np.concatenate([where, *self._choose_epochs(storage)])
        if since > self._since:
            runs = storage.insertions.between(self._since, since)
            passed = table.find_all(runs[:, RUN_ID])
            self.spans[passed, SPAN_SINCE] = runs[:, RUN_ROW] + runs[:, RUN_COUNT]
            where, self._since = np.concatenate([where, passed]), since
        self._weigh(store, where)
        self._journal, self._read = table.journal, counters[_JOURNAL_SIZE]
        self._version, self._generation = counters[_VERSION], table.generation

    def _choose_epochs(self, storage: Storage) -> list[Array]:
        """Returns the indexes of the entries whose epochs have joined the choice, or left it."""
        ids = [epoch.id for epoch in storage.epochs.choose(self.query.epochs)]
        changed = set(ids).symmetric_difference(self._epochs.tolist()) & storage.epochs.keys()
        self._epochs = np.array([-1, *ids], np.int64)  # An empty array would choose all.
        return [storage.indexes_of(storage.epochs[epoch]) for epoch in changed]

    def _is_outdated(self, store: Store) -> bool:
        """Called first when the store has changed. Says whether the index must start anew."""
        return False

    def _start(self, store: Store) -> None:
        """Called when every span has been emptied."""

    def _weigh(self, store: Store, where: Array) -> None:
        """Updates the spans at these indexes."""
        self._kernel.weigh(self.spans, self._rule, store.storage.table.array, self._epochs, where)

    def place(self, table: Array, positions: Array, found: Array) -> Placed:
        """Writes the positions of (entry, item) pairs."""
        own = self.spans, self._rule, table, self.query.length
        return self._kernel.place(*own, positions, found)  # type: ignore[no-any-return]

    @property
    def version(self) -> object:
        """Another value whenever a refresh has changed a span, or moved an entry."""
        return self._version, self._generation

    def counts_of(self, entries: Array | slice) -> Array:
        """Returns how many items some entries have."""
        return self.spans[entries, SPAN_COUNT]
