"""The sampler that gives every step once in each pass."""

import dataclasses
from typing import Any

import numpy as np

from rltask.samplers.sampler import Sampler
from rltask.store import Query, Source, Steps, Store, Tiles
from rltask.values import checks
from rltask.values.fields import Array


@dataclasses.dataclass(frozen=True)
class Passes(Sampler):
    """Gives every step exactly once in each of n passes, and then ends the stream.

    Slices tile each trajectory without overlap, unless they are given a stride. Each pass pads its
    last batch. A pass covers what is held when it begins, less the items that leave before their
    turn.

    Args:
        shuffle: Takes a new random order for each pass. Otherwise the oldest come first.
        shard: (i, n) gives the i-th of n disjoint shares of each pass. The shares have one shuffle,
            which follows from the stream's `seed`, or else from the store's.
    """

    n: int = 1
    shuffle: bool = True
    shard: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", checks.integer("n", self.n))
        object.__setattr__(self, "shuffle", checks.flag("shuffle", self.shuffle))
        if self.shard is not None:
            if not isinstance(self.shard, tuple | list) or len(self.shard) != 2:
                raise checks.refuse(
                    "shard", self.shard, "it must be a pair (i, n), such as (0, 4)."
                )
            n = checks.integer("shard[1]", self.shard[1])
            object.__setattr__(
                self, "shard", (checks.integer("shard[0]", self.shard[0], 0, n - 1), n)
            )

    def order(self, size: int, generator: Any, passes_left: int) -> Array:
        """Returns which of so many items a pass gives, in turn."""
        shuffler: np.random.Generator = generator
        if self.shard is not None:  # Whatever else has been drawn, here or in other workers.
            shuffler = np.random.Generator(np.random.PCG64([generator.root, self.n - passes_left]))
        order = shuffler.permutation(size) if self.shuffle else np.arange(size)
        return order if self.shard is None else order[self.shard[0] :: self.shard[1]]

    def make_source(self, store: Store, query: Query) -> Source:
        return _Source(Steps.shared(store, query), self)


class _Source(Source):
    index: Steps

    def __init__(self, index: Steps, sampler: Passes) -> None:
        self.index, self._sampler, self._passes_left = index, sampler, sampler.n
        self._tiles = Tiles(np.zeros((2, 0), np.int64), *np.zeros((2, 0), np.int64))  # In turn.
        self._done = self._done_before = 0
        self._version: object = None  # The index's, when this pass began.

    def draw(self, generator: np.random.Generator, n: int) -> Array | None:
        found, self._done_before = np.zeros((2, 0), np.int64), self._done
        while found.shape[1] < n:
            if self._done == len(self._tiles.rows):
                if found.size:
                    break
                if not self._passes_left:
                    raise StopIteration
                if not self._begin_pass(generator):
                    return None
            turn = slice(self._done, min(self._done + n - found.shape[1], len(self._tiles.rows)))
            more, self._done = self._still_held(turn), turn.stop
            found = np.hstack([found, more]) if found.size else more
        return self.padded(found, n)

    def undo(self, generator: np.random.Generator, n: int) -> None:
        self._done = self._done_before

    def _still_held(self, turn: slice) -> Array:
        if self._version == self.index.version:
            return self._tiles.found[:, turn]
        found = self.index.in_trajectories(self._tiles.ids[turn], self._tiles.rows[turn])
        return found[:, found[Steps.ENTRY] >= 0]

    def _begin_pass(self, generator: np.random.Generator) -> bool:
        if not len((tiles := self.index.tiles()).rows):
            return False
        order = self._sampler.order(len(tiles.rows), generator, self._passes_left)
        self._tiles = Tiles(tiles.found[:, order], tiles.ids[order], tiles.rows[order])
        self._version, self._passes_left = self.index.version, self._passes_left - 1
        self._done = self._done_before = 0
        return True
