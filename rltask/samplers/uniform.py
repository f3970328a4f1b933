"""The uniform sampler."""

import dataclasses

import numpy as np

from rltask.kernel.layout import SPAN_COUNT
from rltask.samplers.index import Index, Query, Source, shared
from rltask.samplers.items import Items
from rltask.samplers.sampler import Draw, Sampler
from rltask.store.store import Store
from rltask.store.tables.tree import SumTree
from rltask.values import checks
from rltask.values.fields import Array


@dataclasses.dataclass(frozen=True)
class Uniform(Sampler):
    """Draws with replacement.

    Args:
        by: Every "item" is equally likely, or every "trajectory", and then each of its items.
        newest: Draws only from the store's newest so many steps.
    """

    by: str = "item"
    newest: int | None = None

    def __post_init__(self) -> None:
        checks.choice("by", self.by, ("item", "trajectory"))
        object.__setattr__(self, "newest", checks.optional_integer("newest", self.newest))

    def draw(self, items: Items, generator: np.random.Generator, n: int) -> Draw:
        """For a sampler that builds on this one. A stream gets the same odds from a sum tree."""
        odds = items.counts / items.counts.sum() if self.by == "item" else None
        trajectories = generator.choice(len(items.counts), n, p=odds)
        return Draw(trajectories, generator.integers(items.counts[trajectories]))

    def _source(self, store: Store, query: Query) -> "UniformSource":
        return UniformSource(store, query, self.by == "trajectory")


class _Counts(Index):
    """A sum tree over the entries."""

    def __init__(self, store: Store, query: Query, by_trajectory: bool) -> None:
        super().__init__(store.kernel, query)
        self.by_trajectory = by_trajectory

    def _start(self, store: Store) -> None:
        self.tree = SumTree(self.kernel, len(self.spans))

    def _weigh(self, store: Store, where: Array) -> Array:
        counts = super()._weigh(store, where)
        self.tree.assign(where, np.minimum(counts, 1) if self.by_trajectory else counts)
        return counts


class UniformSource(Source):
    index: _Counts

    def __init__(self, store: Store, query: Query, by_trajectory: bool = False) -> None:
        key = (Uniform, query, by_trajectory)
        self.index = shared(store, key, lambda: _Counts(store, query, by_trajectory))

    def has_items(self, store: Store) -> bool:
        self.index.refresh(store)
        return self.index.tree.total > 0

    def draw(self, store: Store, generator: np.random.Generator, n: int) -> Array | None:
        if not self.has_items(store):
            return None
        found = self.index.tree.descend(generator.random(n), whole=True)
        if self.index.by_trajectory:
            counts = self.index.spans[found[0], SPAN_COUNT]
            found[1] = np.minimum((generator.random(n) * counts).astype(np.int64), counts - 1)
        return found

    def undo(self, generator: np.random.Generator, n: int) -> None:
        super().undo(generator, 2 * n if self.index.by_trajectory else n)
