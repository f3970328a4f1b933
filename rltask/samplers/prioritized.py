"""Prioritized replay (Schaul, Quan, Antonoglou and Silver, 2016; arXiv:1511.05952)."""

from rltask.samplers.sampler import Sampler
from rltask.store import Masses, Query, Random, Source, Store
from rltask.values import checks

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
        return _Source(store, Masses.shared(store, query, self.alpha), self)

    def identity(self) -> str:
        return f"{super().identity()}(alpha={self.alpha})"

    def __repr__(self) -> str:
        return f"Prioritized(alpha={self.alpha}, beta={self.beta})"


class _Source(Random):
    def why_not(self) -> str:
        if not self.index.counts_of(slice(None)).any():
            return ""
        return "Every item has a priority of zero. Add a small constant to the priorities you set."
