"""Prioritized replay (Schaul, Quan, Antonoglou and Silver, 2016; arXiv:1511.05952)."""

import numpy as np

from rltask import checks
from rltask.fields import Array
from rltask.samplers.index import Index, Query, Source, shared
from rltask.samplers.sampler import Sampler
from rltask.store.engine import Engine
from rltask.store.layout import SPAN_COUNT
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
        priorities.catch_up(self.kernel, engine.storage)
        if priorities.generation is not self._slots_generation:
            self._version = self._generation = None
        super().refresh(engine)

    def _start(self, engine: Engine) -> None:
        priorities = engine.ensure_priorities()
        self.tree = SumTree(self.kernel, len(priorities.values))
        priorities.watch(self)
        self._slots_generation = priorities.generation

    def _weigh(self, engine: Engine, where: Array) -> Array:
        where = np.unique(where) if len(where) > 200 else np.fromiter(set(where.tolist()), np.int64)
        old, counts = self.spans.take(where, 0), super()._weigh(engine, where)
        priorities = engine.ensure_priorities()
        slots = priorities.moved(self.kernel, old, self.spans.take(where, 0))
        self.reprice(priorities, slots, priorities.values[slots])
        return counts

    def reprice(self, priorities: Priorities, slots: Array, values: Array) -> None:
        if priorities.generation is self._slots_generation:  # Or else it will start anew.
            masses = values**self._alpha if self._alpha else np.sign(values)
            self.kernel.reprice(*priorities.for_kernel, self.spans, self.tree.nodes, slots, masses)


class _Source(Source):
    index: _Masses

    def __init__(self, engine: Engine, query: Query, sampler: Prioritized) -> None:
        self._sampler, alpha = sampler, sampler.alpha
        self.index = shared(
            engine, (Prioritized, query, alpha), lambda: _Masses(engine, query, alpha)
        )

    def draw(self, engine: Engine, generator: np.random.Generator, n: int) -> Array | None:
        index = self.index
        index.refresh(engine)
        if not index.tree.total:
            return None
        numbers, found = generator.random(n), np.empty((2, n), np.int64)
        slots = engine.ensure_priorities().for_kernel
        engine.kernel.pick(*slots, index.spans, index.tree.nodes, numbers, found)
        self.weights = numbers**self._sampler._beta
        return found

    def why_not(self) -> str:
        if not self.index.spans[:, SPAN_COUNT].any():
            return ""
        return "Every item has a priority of zero. Add a small constant to the priorities you set."
