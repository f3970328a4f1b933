"""The uniform sampler."""

import dataclasses

import numpy as np

from rltask.samplers.sampler import Draw, Sampler
from rltask.store import Counts, Items, Query, Random, Source, Store
from rltask.values import checks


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

    def identity(self) -> str:
        return repr(self)

    def narrowed(self, query: Query) -> Query:
        return query._replace(newest=self.newest)

    def make_source(self, store: Store, query: Query) -> Source:
        return Random(store, Counts.shared(store, query, self.by == "trajectory"))
