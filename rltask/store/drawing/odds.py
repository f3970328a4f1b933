"""Indexes with a sum tree, which turns random numbers into positions, and their source."""

import types
from typing import Any

import numpy as np

from rltask.kernel import threads
from rltask.kernel.layout import By, tree_levels
from rltask.store.drawing.index import Index, Placed, Query
from rltask.store.drawing.source import Source
from rltask.store.store import Store
from rltask.system import memory
from rltask.values.fields import Array

_UNWEIGHED = types.SimpleNamespace(beta=0.0)


class Odds(Index):
    """Each node of its tree is the sum of 8 children, summed afresh so that nothing drifts."""

    handle: Any  # What the kernel knows it by.

    def _plant(self, leaves: int, by: By, *slots: Any) -> None:
        sizes = tree_levels(leaves := max(leaves, 1))
        self._nodes = memory.zeros(8 * sum(sizes + sizes[1:])).view(np.float64)
        self._root, own = sum(sizes) - 1, (self.spans, self._rule, self.query.length)
        self.handle = self._kernel.odds(*own, self._nodes, leaves, by, threads(), *slots)

    def _weigh(self, store: Store, where: Array) -> None:
        self._kernel.reweigh(self.handle, store.storage.table.array, self._epochs, where)

    @property
    def total(self) -> float:
        return self._nodes.item(self._root)

    @property
    def least(self) -> float:
        """The least leaf that is not 0."""
        return self._nodes.item(-1)


class Counts(Odds):
    """Its tree has a leaf for each entry: the count of its items or, `by_trajectory`, 1."""

    def __init__(self, store: Store, query: Query, by_trajectory: bool = False) -> None:
        super().__init__(store, query)
        self._by, self.keeps_spans = By.TRAJECTORY if by_trajectory else By.ITEM, bool(query.newest)

    def _start(self, store: Store) -> None:
        self._plant(len(store.storage.table.array), self._by)


class Masses(Odds):
    """Its tree has a leaf for each step: priority ** alpha if an item starts there, or else 0."""

    def __init__(self, store: Store, query: Query, alpha: float) -> None:
        super().__init__(store, query)
        self._alpha = alpha

    def _is_outdated(self, store: Store) -> bool:
        (priorities := store.ensure_priorities()).catch_up(self._kernel, store.storage)
        return not priorities.is_watched_by(self)

    def _start(self, store: Store) -> None:
        priorities = store.ensure_priorities()
        self._plant(len(priorities.values), By.MASS, priorities.for_kernel, self._alpha)
        priorities.watch(self)


class Random(Source):
    """Draws by an index's odds, with one number of the generator for each batch.

    Args:
        weighing: For `Masses`, an object whose `beta` is the exponent of the next weights.
    """

    index: Odds

    def __init__(self, store: Store, index: Odds, weighing: Any = _UNWEIGHED) -> None:
        self.index, self.weighing, self._choose = index, weighing, store.kernel.choose

    def place(
        self, table: Array, generator: np.random.Generator, positions: Array
    ) -> Placed | None:
        if self.weights is None and self.weighing is not _UNWEIGHED:
            self.weights = np.empty(len(positions), np.float32)
        placed: Placed | None = self._choose(
            self.index.handle, table, generator, self.weighing.beta, positions, self.weights
        )
        return placed

    def undo(self, generator: np.random.Generator, n: int) -> None:
        super().undo(generator, 1)
