"""Prioritized replay (Schaul, Quan, Antonoglou and Silver, 2016; arXiv:1511.05952)."""

import numpy as np

from rltask.samplers.sampler import Sampler
from rltask.store import Masses, Placed, Query, Source, Store
from rltask.values import checks
from rltask.values.fields import Array

_LARGEST_ALPHA = 4  # Keeps the sum of the largest priorities' powers far from overflow.


class Prioritized(Sampler):
    """Draws item i with a probability in proportion to q[i] = priority[i] ** alpha.

    Its weight is (q[i] / least q) ** -beta, where the least is over all the items that the stream
    can draw. Assign to `beta` to anneal it.
    """

    by_key = True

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

    def make_source(self, store: Store, query: Query) -> Source:
        return _Source(Masses.shared(store, query, self.alpha), self)

    def identity(self) -> str:
        return f"{super().identity()}(alpha={self.alpha})"

    def __repr__(self) -> str:
        return f"Prioritized(alpha={self.alpha}, beta={self.beta})"


class _Source(Source):
    index: Masses

    def __init__(self, index: Masses, sampler: Prioritized) -> None:
        self.index, self._sampler = index, sampler

    def place(
        self, table: Array, generator: np.random.Generator, positions: Array
    ) -> Placed | None:
        if self.weights is None:
            self.weights = np.empty(len(positions), np.float32)
        return self.index.pick(table, generator, positions, self._sampler.beta, self.weights)

    def why_not(self) -> str:
        if not self.index.counts_of(slice(None)).any():
            return ""
        return "Every item has a priority of zero. Add a small constant to the priorities you set."
