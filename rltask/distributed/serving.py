"""What a shard answers to those who read: a local store's own views, on its steps.

The keys that it is given are its own, and those that it returns are the whole store's.
"""

import functools
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rltask.distributed.joining import Part, chained
from rltask.errors import Error, NotEnoughData
from rltask.replay import around
from rltask.samplers import Passes, Prioritized
from rltask.samplers.sampler import Sampler
from rltask.store import Query, Sharding, Source, Steps, Store, locate
from rltask.values import keys as row_keys
from rltask.values.fields import Array
from rltask.views.streams import reader_of

Mass = tuple[float, float]  # The sum of a shard's items' odds, and the least that is not 0.


class Restarted(Error):
    """The shard is a new actor, which has to be started."""


class Request(NamedTuple):
    """A stream, but for its batch size and seed."""

    view: str  # "slices" or "transitions".
    options: bytes  # The pickle of all others, which may hold a whole environment.
    epochs: list[int] | None
    sampler: Sampler


_unpickled = functools.lru_cache(maxsize=16)(pickle.loads)


class Serving:
    def __init__(self) -> None:
        self._held: Store | None = None

    @property
    def _own(self) -> Sharding:
        if self._held is None:
            raise Restarted
        return Sharding(self._held)

    def _stream(self, request: Request, n: int = 1, seed: int = 0) -> Any:
        view, options = getattr(around(self._own.store), request.view), _unpickled(request.options)
        return view(n, **options, epochs=request.epochs, sampler=request.sampler, seed=seed)

    def _index(self, request: Request) -> Any:
        (index := reader_of(self._stream(request)).source.index).refresh()
        return index

    def highest(self) -> float:
        return self._own.highest_priority()

    def catch_up(self, *highest: float) -> None:
        """Gives its new steps the highest priority of all shards."""
        self._own.prioritize_new_steps(max(highest))

    def weigh(self, request: Request | None, update: tuple[Array, Array] | None) -> Mass:
        """Sets the priorities of some keys, and then returns its mass for the request."""
        if update:
            self._own.store.update_priorities(*(array.copy() for array in update))
        if request is None:
            return 0, 0
        index = self._index(request)
        return index.total, index.least

    def draw(
        self, at: int, request: Request | None, n: int, seeds: Sequence[int], *masses: Mass
    ) -> Part | None:
        """Returns its part, if any, of one batch of n rows for each seed, laid end to end.

        From a seed and all shards' masses, each shard works out the same home for every row.
        """
        (totals, least), parts = np.array(masses, np.float64).T, []
        if request is None or not totals[at]:
            return None
        edges = totals.cumsum()
        for i, seed in enumerate(seeds):
            generator = np.random.Generator(np.random.PCG64(seed))
            homes = (edges / edges[-1]).searchsorted(generator.random(n), side="right")
            own_seed = int(generator.bit_generator.random_raw(len(totals))[at])
            rows = np.flatnonzero(homes == at)
            if len(rows) and (batch := self.batch(at, request, len(rows), own_seed)):
                parts.append((i * n + rows, batch))
        if not parts:
            return None
        rows, batch = chained(parts)
        if isinstance(request.sampler, Prioritized):  # It has gone by its own least mass.
            batch.weights[:] *= (least[totals > 0].min() / least[at]) ** request.sampler.beta
        return rows, batch

    def batch(self, at: int, request: Request, n: int, seed: int) -> Any:
        """Returns None if there is nothing to draw."""
        try:
            batch = next(self._stream(request, n, seed))
        except NotEnoughData:
            return None
        return batch._replace(keys=row_keys.on_shard(batch.keys, at))

    def shortage(self, request: Request) -> str:
        """Says why there is nothing to draw."""
        try:
            next(self._stream(request))
        except NotEnoughData as error:
            return str(error)
        return "No item is complete."

    def tiles(self, at: int, request: Request) -> Array:
        """Returns int64[3, n]: the trajectory's ID, first row and shard of a pass's items."""
        tiles = self._index(request._replace(sampler=Passes())).tiles()
        return np.array([tiles.ids, tiles.rows, np.full(len(tiles.ids), at)])

    def read(self, at: int, keys: Array, offsets: Array, options: dict[str, Any]) -> Any:
        batch = around(self._own.store).read(keys, offsets, **options)
        return batch._replace(keys=row_keys.on_shard(batch.keys, at))

    def holds(self, keys: Array) -> Array:
        return locate(self._own.store, row_keys.rows_of(keys).copy()).entry >= 0

    def annotate(self, keys: Array, columns: dict[str, Any]) -> None:
        self._own.store.annotate(row_keys.rows_of(keys).copy(), columns)

    def memory_usage(self) -> dict[str, int]:
        return around(self._own.store).memory_usage()


class Tiled(Sampler):
    """Gives some items of a pass, as `Serving.tiles` has listed them. It makes one batch."""

    def __init__(self, tiles: Array) -> None:
        self.tiles = tiles

    def make_source(self, store: Store, query: Query) -> Source:
        return _TiledSource(Steps.shared(store, query), self.tiles)


class _TiledSource(Source):
    index: Steps

    def __init__(self, index: Steps, tiles: Array) -> None:
        self.index, self._tiles = index, tiles

    def draw(self, generator: np.random.Generator, n: int) -> Array:
        return self.index.in_trajectories(self._tiles[0], self._tiles[1])
