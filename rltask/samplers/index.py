"""Running totals of slices, which turn a uniform number into a position."""

from typing import NamedTuple

import numpy as np

from rltask.fields import Array
from rltask.store.engine import Engine
from rltask.store.layout import EPOCH, STEPS
from rltask.store.storage import Storage

WHOLE = 2**62  # A length that takes every trajectory whole.
_CACHED_INDEXES = 8


class Query(NamedTuple):
    """Which slices there are to draw, and how they are weighed."""

    epochs: tuple[int, ...]
    length: int
    min_length: int
    final: bool  # Whether the final state counts as a position.
    by_trajectory: bool

    @property
    def uniforms(self) -> int:
        """How many random numbers one slice takes."""
        return 2 if self.by_trajectory else 1


class SliceIndex:
    """The totals for one query over `table[lo:hi]`. It weighs each entry once, as it arrives."""

    def __init__(self, query: Query) -> None:
        self.query = query
        self.lo = self.hi = self.total = 0
        self._cumulative = np.zeros(1, np.int64)
        self._valid = 0  # _cumulative[lo : _valid + 1] is up to date.
        self._chosen: frozenset[int] = frozenset()
        self._version: object = None
        self._generation: object = None

    def refresh(self, storage: Storage) -> None:
        if storage.version is self._version:
            return
        table, ids = storage.table, frozenset[int]()
        lo, hi = table.lo, table.hi
        if self.query.epochs:
            chosen = storage.choose(self.query.epochs)
            ids, (lo, hi) = frozenset(epoch.id for epoch in chosen), storage.span(chosen)
        if table.generation is not self._generation or not self.lo <= lo <= self._valid:
            self._cumulative, self._valid = np.zeros(len(table.array) + 1, np.int64), lo
        # As `epochs=[-1, -2]` slides, the epoch that leaves lies before `lo` and the one that
        # joins lies after `_valid`. Only epochs that were written out of order are weighed again.
        for epoch in (ids ^ self._chosen) & storage.epochs.keys():
            start, stop = storage.span([storage.epochs[epoch]])
            if stop > lo:
                self._valid = min(self._valid, max(start, lo))
        if self._valid < hi:
            sums = np.cumsum(self._weights(table.array[self._valid : hi], ids))
            self._cumulative[self._valid + 1 : hi + 1] = sums + self._cumulative[self._valid]
            self._valid = hi
        self.lo, self.hi, self._chosen = lo, hi, ids
        self.total = int(self._cumulative[hi] - self._cumulative[lo])
        self._version, self._generation = storage.version, table.generation

    def _weights(self, entries: Array, ids: frozenset[int]) -> Array:
        query = self.query
        usable = entries[:, STEPS] + query.final
        is_drawn: Array = usable >= query.min_length
        if query.epochs:
            is_drawn &= np.isin(entries[:, EPOCH], list(ids))
        if query.by_trajectory:
            return is_drawn
        return np.asarray(np.maximum(usable - query.length + 1, 1) * is_drawn)

    def draw(
        self, engine: Engine, generator: np.random.Generator, n: int
    ) -> tuple[Array, int, int]:
        """Returns n positions with their least and greatest length. Needs `total > 0`."""
        query, positions = self.query, np.empty((n, 4), np.int64)
        shortest, longest = engine.kernel.locate(
            engine.storage.table.array,
            self._cumulative,
            self.lo,
            self.hi,
            generator.random(n * query.uniforms),
            query.length,
            query.final,
            query.by_trajectory,
            positions,
        )
        return positions, shortest, longest


def index_for(engine: Engine, query: Query) -> SliceIndex:
    """Returns a shared index, so that making the same stream anew does not weigh the store anew."""
    with engine.lock:
        index: SliceIndex = engine.indexes.pop(query, None) or SliceIndex(query)
        engine.indexes[query] = index
        if len(engine.indexes) > _CACHED_INDEXES:
            del engine.indexes[next(iter(engine.indexes))]
        return index
