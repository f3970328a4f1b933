"""Prioritized replay (Schaul, Quan, Antonoglou and Silver, 2016; arXiv:1511.05952)."""

import numpy as np

from rltask import checks
from rltask.fields import Array
from rltask.samplers.index import Index, Query, Sampler, Source, shared
from rltask.store.engine import Engine
from rltask.store.layout import SPAN_COUNT, SPAN_FIRST
from rltask.store.ledger import expand
from rltask.store.priorities import Priorities
from rltask.store.tree import SumTree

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

    def _source(self, engine: Engine, query: Query) -> Source:
        return _Source(engine, query, self)

    def __repr__(self) -> str:
        return f"Prioritized(alpha={self.alpha}, beta={self.beta})"


class _Masses(Index):
    """A sum tree over the priorities' slots. A step at which no item starts has no mass."""

    def __init__(self, engine: Engine, query: Query, alpha: float) -> None:
        super().__init__(engine.kernel, query)
        self._alpha = alpha
        self._slots_generation: object = None

    def refresh(self, engine: Engine) -> None:
        priorities = engine.ensure_priorities()
        priorities.catch_up(engine.storage)
        if priorities.generation is not self._slots_generation:
            self._version = self._generation = None
        super().refresh(engine)

    def _start(self, engine: Engine) -> None:
        priorities = engine.ensure_priorities()
        self.tree = SumTree(self.kernel, len(priorities.values))
        priorities.watchers.add(self)
        self._slots_generation = priorities.generation

    def _weigh(self, engine: Engine, where: Array) -> Array:
        where = np.unique(where)
        old = self.spans[where]
        counts = super()._weigh(engine, where)
        # The rows that have joined a span or left it: those of each that lie outside the other.
        spans = np.stack([old, self.spans[where]])
        first = spans[:, :, SPAN_FIRST]
        end = first + spans[:, :, SPAN_COUNT]
        starts = np.concatenate([first, np.maximum(first, end[::-1])]).ravel()
        stops = np.concatenate([np.minimum(end, first[::-1]), end]).ravel()
        priorities = engine.ensure_priorities()
        self.reprice(priorities, priorities.slots_of(expand(starts, np.maximum(stops - starts, 0))))
        return counts

    def items_at(self, priorities: Priorities, slots: Array) -> tuple[Array, Array, Array]:
        """Returns the slots' entries, their items' numbers there, and how many items those have."""
        entries = priorities.owners[slots]
        spans = self.spans[entries]
        return entries, priorities.rows_of(slots) - spans[:, SPAN_FIRST], spans[:, SPAN_COUNT]

    def reprice(self, priorities: Priorities, slots: Array) -> None:
        if priorities.generation is self._slots_generation:  # Or else it will start anew.
            _, items, counts = self.items_at(priorities, slots)
            values = priorities.values[slots]
            is_drawn = (items >= 0) & (items < counts) & (values > 0)
            self.tree.assign(slots, values**self._alpha * is_drawn)


class _Source(Source):
    index: _Masses

    def __init__(self, engine: Engine, query: Query, sampler: Prioritized) -> None:
        self._sampler, alpha = sampler, sampler.alpha
        self.index = shared(
            engine, (Prioritized, query, alpha), lambda: _Masses(engine, query, alpha)
        )

    def draw(self, engine: Engine, generator: np.random.Generator, n: int) -> Array | None:
        self.index.refresh(engine)
        tree = self.index.tree
        if not tree.total:
            return None
        found = tree.descend(generator.random(n), whole=False)
        self.weights = (tree.least / tree.nodes[found[0]]) ** self._sampler.beta
        found[0], found[1], _ = self.index.items_at(engine.ensure_priorities(), found[0])
        return found

    def why_not(self) -> str:
        if not self.index.spans[:, SPAN_COUNT].any():
            return ""
        return "Every item has a priority of zero. Add a small constant to the priorities you set."
