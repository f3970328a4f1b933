"""Prioritized replay (Schaul, Quan, Antonoglou and Silver, 2016; arXiv:1511.05952)."""

import numpy as np

from rltask.kernel.layout import SPAN_COUNT
from rltask.samplers.index import Index, Query, Source, shared
from rltask.samplers.sampler import Sampler
from rltask.store.store import Store
from rltask.store.tables.priorities import Priorities
from rltask.store.tables.tree import SumTree
from rltask.values import checks
from rltask.values.fields import Array

_LARGEST_ALPHA = 4  # Keeps the sum of the largest priorities' powers far from overflow.


class Prioritized(Sampler):
    """Draws item i with a probability in proportion to q[i] = priority[i] ** alpha.

    Its weight is (q[i] / least q) ** -beta, where the least is over all the items that the stream
    can draw. Assign to `beta` to anneal it.
    """

    def __init__(self, alpha: float = 0.6, beta: float = 0.4) -> None:
        self._alpha = checks.number("alpha", alpha)
        if not 0 <= self._alpha <= _LARGEST_ALPHA:
            raise checks.refuse("alpha", alpha, f"it must lie in [0, {_LARGEST_ALPHA}].")
        self.beta = beta

    @property
    def alpha(self) -> float:
        return self._alpha

    @property
    def beta(self) -> float:
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = checks.fraction("beta", value)

    def _source(self, store: Store, query: Query) -> Source:
        return _Source(store, query, self)

    def __repr__(self) -> str:
        return f"Prioritized(alpha={self.alpha}, beta={self.beta})"


class _Masses(Index):
    """A sum tree over the priorities' slots. A step at which no item starts has no mass."""

    def __init__(self, store: Store, query: Query, alpha: float) -> None:
        super().__init__(store.kernel, query)
        self._alpha = alpha
        self._slots_generation: object = None

    def refresh(self, store: Store) -> None:
        priorities = store.ensure_priorities()
        priorities.catch_up(self.kernel, store.storage)
        if priorities.generation is not self._slots_generation:
            self._version = self._generation = None
        super().refresh(store)

    def _start(self, store: Store) -> None:
        priorities = store.ensure_priorities()
        self.tree = SumTree(self.kernel, len(priorities.values))
        priorities.watch(self)
        self._slots_generation = priorities.generation

    def _weigh(self, store: Store, where: Array) -> Array:
        where = np.unique(where) if len(where) > 200 else np.fromiter(set(where.tolist()), np.int64)
        old, counts = self.spans.take(where, 0), super()._weigh(store, where)
        priorities = store.ensure_priorities()
        slots = priorities.moved(self.kernel, old, self.spans.take(where, 0))
        self.reprice(priorities, slots, priorities.values[slots])
        return counts

    def reprice(self, priorities: Priorities, slots: Array, values: Array) -> None:
        if priorities.generation is self._slots_generation:  # Or else it will start anew.
            masses = values**self._alpha if self._alpha else np.sign(values)
            self.kernel.reprice(*priorities.for_kernel, self.spans, self.tree.nodes, slots, masses)


class _Source(Source):
    index: _Masses

    def __init__(self, store: Store, query: Query, sampler: Prioritized) -> None:
        self._sampler, alpha = sampler, sampler.alpha
        self.index = shared(
            store, (Prioritized, query, alpha), lambda: _Masses(store, query, alpha)
        )

    def draw(self, store: Store, generator: np.random.Generator, n: int) -> Array | None:
        index = self.index
        index.refresh(store)
        if not index.tree.total:
            return None
        numbers, found = generator.random(n), np.empty((2, n), np.int64)
        slots = store.ensure_priorities().for_kernel
        store.kernel.pick(*slots, index.spans, index.tree.nodes, numbers, found)
        self.weights = numbers**self._sampler._beta
        return found

    def why_not(self) -> str:
        if not self.index.spans[:, SPAN_COUNT].any():
            return ""
        return "Every item has a priority of zero. Add a small constant to the priorities you set."
