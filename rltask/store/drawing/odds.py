"""Indexes with a sum tree, which turns random numbers into positions."""

import numpy as np

from rltask.kernel import threads
from rltask.store.drawing.index import Index, Placed, Query
from rltask.store.store import Store
from rltask.store.tables.tree import SumTree
from rltask.values.fields import Array

_GUIDED_NODES = 2**16  # A guide table has two numbers for each. Larger ones would miss the cache.


class Counts(Index):
    """Its tree has a leaf for each entry: the count of its items or, `by_trajectory`, 1."""

    def __init__(self, store: Store, query: Query, by_trajectory: bool = False) -> None:
        super().__init__(store, query)
        self.by_trajectory, self.keeps_spans = by_trajectory, bool(query.newest)
        self._threads = threads()

    def _start(self, store: Store) -> None:
        self.tree = SumTree(self._kernel, leaves := len(store.storage.table.array))
        self._guide = np.zeros(2 * min(leaves, _GUIDED_NODES) + 32, np.int64)

    def _weigh(self, store: Store, where: Array) -> Array:
        counts: Array = super()._weigh(store, where)
        self._guide[0] = 0
        self.tree.assign(where, np.minimum(counts, 1) if self.by_trajectory else counts)
        return counts

    def choose(
        self, table: Array, generator: np.random.Generator, positions: Array
    ) -> Placed | None:
        """Writes the positions of random items, unless there is no item."""
        return self._kernel.choose(  # type: ignore[no-any-return]
            table,
            self.spans,
            self._rule,
            self.query.length,
            positions,
            generator,
            self.tree.nodes,
            self.tree.leaves,
            self._guide,
            self.by_trajectory,
            self._threads,
        )


class Masses(Index):
    """Its tree has a leaf for each step: priority ** alpha if an item starts there, or else 0."""

    def __init__(self, store: Store, query: Query, alpha: float) -> None:
        super().__init__(store, query)
        self._alpha, self._threads = alpha, threads()

    def _is_outdated(self, store: Store) -> bool:
        (priorities := store.ensure_priorities()).catch_up(self._kernel, store.storage)
        return not priorities.is_watched_by(self)

    def _start(self, store: Store) -> None:
        self._priorities = store.ensure_priorities()
        self.tree = SumTree(self._kernel, len(self._priorities.values))
        self._priorities.watch(
            self, self.spans, self.query.rule.stride, self.tree.nodes, self._alpha
        )

    def _weigh(self, store: Store, where: Array) -> None:
        own = store.storage.table.array, self.spans, self._rule, self._epochs, where
        self._kernel.reweigh(*own, *self._priorities.for_kernel, self.tree.nodes, self._alpha)

    def pick(
        self,
        table: Array,
        generator: np.random.Generator,
        positions: Array,
        beta: float,
        weights: Array,
    ) -> Placed | None:
        """Writes the positions of items drawn by mass, and (least mass / own mass) ** beta."""
        bits, pages, slots, cells = self._priorities.for_kernel
        return self._kernel.pick(  # type: ignore[no-any-return]
            table,
            self.spans,
            self._rule,
            self.query.length,
            positions,
            generator,
            bits,
            pages,
            slots,
            cells,
            self.tree.nodes,
            beta,
            weights,
            self._threads,
        )
