"""What samplers share: which items each trajectory has, kept up to date as the store changes."""

import abc
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rltask.kernel.layout import POSITION_SIZE, RUN_COUNT, RUN_ID, RUN_ROW, SPAN_SINCE, Count, Rule
from rltask.store.storage import Storage
from rltask.store.store import Store
from rltask.values.fields import Array

WHOLE = 2**61  # A length that takes every trajectory whole.
_CACHED_INDEXES = 8
_VERSION, _JOURNAL_SIZE = int(Count.VERSION), int(Count.JOURNAL_SIZE)  # Read at every draw.

Chosen = tuple[int, ...] | None  # Epoch ids, or all.
SomeIndex = TypeVar("SomeIndex", bound="Index")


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

    def from_any_step(self) -> "Query":
        """Returns the query with an item at every step, however little follows it."""
        return self._replace(rule=self.rule._replace(length=1, min_length=1, live_length=0))


class Index:
    """A span for each entry of the table. It weighs only the entries that have changed."""

    def __init__(self, kernel: ModuleType, query: Query) -> None:
        self.kernel, self.query = kernel, query
        self.spans = np.zeros((0, 3), np.int64)
        self._rule = np.array(query.rule, np.int64)
        self._epochs = np.zeros(0, np.int64)  # The chosen ones, if the query chooses.
        self._since = 0  # The stamp of the oldest of the newest steps.
        self._version: object = None
        self._generation: object = None
        self._journal: Any = None
        self._read = 0

    def refresh(self, store: Store) -> None:
        storage = store.storage
        table, counters = storage.table, storage.counters
        if counters[_VERSION] == self._version and table.generation is self._generation:
            return
        since = storage.insertions.seq_of_newest(self.query.newest) if self.query.newest else 0
        is_new = table.generation is not self._generation or since < self._since
        self._generation = None  # If this is interrupted, the next one starts anew.
        if is_new:
            self.spans, self._since, self._journal = (
                np.zeros((len(table.array), 3), np.int64),
                0,
                None,
            )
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

    def _start(self, store: Store) -> None:
        """Called when every span has been emptied."""

    def _weigh(self, store: Store, where: Array) -> Array:
        """Updates the spans at these indexes, and returns their counts."""
        counts, table = np.empty(len(where)), store.storage.table.array
        self.kernel.weigh(table, where, self._rule, self._epochs, self.spans, counts)
        return counts

    def place(self, storage: Storage, found: Array) -> tuple[Array, int, int]:
        """Returns the positions of (entry, item) pairs, with their least and greatest length."""
        positions, query = np.empty((found.shape[1], POSITION_SIZE), np.int64), self.query
        shortest, longest = self.kernel.place(
            storage.table.array, self.spans, found, query.length, query.rule.margin, positions
        )
        return positions, shortest, longest


def shared(store: Store, key: Hashable, make: Callable[[], SomeIndex]) -> SomeIndex:
    """Returns a recent index, so that making the same stream anew does not weigh the store anew."""
    with store.lock:
        index: SomeIndex = store.indexes.pop(key, None) or make()
        store.indexes[key] = index
        if len(store.indexes) > _CACHED_INDEXES:
            del store.indexes[next(iter(store.indexes))]
        return index


class Source(abc.ABC):
    """One stream's use of a sampler. Call it only while holding the engine's lock."""

    index: Index
    weights: Array | None = None  # Of the last draw, unless all are 1.

    @abc.abstractmethod
    def draw(self, store: Store, generator: np.random.Generator, n: int) -> Array | None:
        """Returns int64[2, n]: entries, and an item of each. None if there is nothing to draw."""

    def undo(self, generator: np.random.Generator, n: int) -> None:
        """Takes back the last draw, whose batch could not be made."""
        generator.bit_generator.advance(-n)  # type: ignore[attr-defined]

    def why_not(self) -> str:
        """Says why there is nothing to draw, if the sampler is the reason."""
        return ""
