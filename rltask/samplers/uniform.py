"""The uniform sampler."""

import dataclasses

import numpy as np

from rltask import checks
from rltask.fields import Array
from rltask.samplers.index import Index, Query, Source, shared
from rltask.samplers.items import Items
from rltask.samplers.sampler import Draw, Sampler
from rltask.store.engine import Engine
from rltask.store.layout import SPAN_COUNT
from rltask.store.tree import SumTree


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

    def _source(self, engine: Engine, query: Query) -> "UniformSource":
        return UniformSource(engine, query, self.by == "trajectory")


class _Counts(Index):
    """A sum tree over the entries."""

    def __init__(self, engine: Engine, query: Query, by_trajectory: bool) -> None:
        super().__init__(engine.kernel, query)
        self.by_trajectory = by_trajectory

    def _start(self, engine: Engine) -> None:
        self.tree = SumTree(self.kernel, len(self.spans))

    def _weigh(self, engine: Engine, where: Array) -> Array:
        counts = super()._weigh(engine, where)
        self.tree.assign(where, np.minimum(counts, 1) if self.by_trajectory else counts)
        return counts


class UniformSource(Source):
    index: _Counts

    def __init__(self, engine: Engine, query: Query, by_trajectory: bool = False) -> None:
        key = (Uniform, query, by_trajectory)
        self.index = shared(engine, key, lambda: _Counts(engine, query, by_trajectory))

    def has_items(self, engine: Engine) -> bool:
        self.index.refresh(engine)
        return self.index.tree.total > 0

    def draw(self, engine: Engine, generator: np.random.Generator, n: int) -> Array | None:
        if not self.has_items(engine):
            return None
        found = self.index.tree.descend(generator.random(n), whole=True)
        if self.index.by_trajectory:
            counts = self.index.spans[found[0], SPAN_COUNT]
            found[1] = np.minimum((generator.random(n) * counts).astype(np.int64), counts - 1)
        return found

    def undo(self, generator: np.random.Generator, n: int) -> None:
        super().undo(generator, 2 * n if self.index.by_trajectory else n)
