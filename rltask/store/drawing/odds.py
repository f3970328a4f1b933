"""Indexes with a sum tree, which turns uniform numbers into items."""

import numpy as np

from rltask.store.drawing.index import Index, Query
from rltask.store.store import Store
from rltask.store.tables.priorities import Priorities
from rltask.store.tables.tree import SumTree
from rltask.values.fields import Array


class Counts(Index):
    """Its tree has a leaf for each entry: the count of its items or, `by_trajectory`, 1."""

    def __init__(self, store: Store, query: Query, by_trajectory: bool = False) -> None:
        super().__init__(store, query)
        self.by_trajectory = by_trajectory

    def _start(self, store: Store) -> None:
        self.tree = SumTree(self._kernel, len(self.spans))

    def _weigh(self, store: Store, where: Array) -> Array:
        counts = super()._weigh(store, where)
        self.tree.assign(where, np.minimum(counts, 1) if self.by_trajectory else counts)
        return counts


class Masses(Index):
    """Its tree has a leaf for each step: priority ** alpha if an item starts there, or else 0."""

    def __init__(self, store: Store, query: Query, alpha: float) -> None:
        super().__init__(store, query)
        self._alpha = alpha
        self._slots_generation: object = None

    def refresh(self) -> None:
        priorities = (store := self._store()).ensure_priorities()
        priorities.catch_up(self._kernel, store.storage)
        if priorities.generation is not self._slots_generation:
            self._version = self._generation = None
        super().refresh()

    def _start(self, store: Store) -> None:
        priorities = store.ensure_priorities()
        self.tree = SumTree(self._kernel, len(priorities.values))
        priorities.watch(self)
        self._slots_generation = priorities.generation

    def _weigh(self, store: Store, where: Array) -> Array:
        where = np.unique(where) if len(where) > 200 else np.fromiter(set(where.tolist()), np.int64)
        old, counts = self.spans.take(where, 0), super()._weigh(store, where)
        priorities = store.ensure_priorities()
        slots = priorities.moved(self._kernel, old, self.spans.take(where, 0))
        self.reprice(priorities, slots, priorities.values[slots])
        return counts

    def reprice(self, priorities: Priorities, slots: Array, values: Array) -> None:
        """Takes up new priorities for some slots."""
        if priorities.generation is self._slots_generation:  # Or else it will start anew.
            masses = values**self._alpha if self._alpha else np.sign(values)
            self._kernel.reprice(*priorities.for_kernel, self.spans, self.tree.nodes, slots, masses)

    def pick(self, numbers: Array) -> Array:
        """Returns (entry, item) pairs for uniform numbers, which become least mass / own mass."""
        found, slots = np.empty((2, len(numbers)), np.int64), self._store().priorities.for_kernel
        self._kernel.pick(*slots, self.spans, self.tree.nodes, numbers, found)
        return found
