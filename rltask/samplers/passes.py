"""The samplers that go through a list of steps and then end: Passes and Keys."""

import dataclasses
from typing import Any

import numpy as np

from rltask.kernel.layout import ID, RUN_COUNT, RUN_ID, RUN_ROW, SPAN_COUNT, SPAN_FIRST
from rltask.samplers.index import Index, Query, Source, shared
from rltask.samplers.sampler import Sampler
from rltask.store.store import Store
from rltask.values import checks
from rltask.values import keys as row_keys
from rltask.values.fields import Array, expand


@dataclasses.dataclass(frozen=True)
class Passes(Sampler):
    """Gives every step exactly once in each of n passes, and then ends the stream.

    Slices tile each trajectory without overlap. Each pass pads its last batch. A pass covers what
    is held when it begins, less the items that leave before their turn.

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

    def _order(self, size: int, generator: Any, passes_left: int) -> Array:
        """Returns which of so many items a pass gives, in turn."""
        shuffler: np.random.Generator = generator
        if self.shard is not None:  # Whatever else has been drawn, here or in other workers.
            shuffler = np.random.Generator(np.random.PCG64([generator.root, self.n - passes_left]))
        order = shuffler.permutation(size) if self.shuffle else np.arange(size)
        return order if self.shard is None else order[self.shard[0] :: self.shard[1]]

    def _source(self, store: Store, query: Query) -> Source:
        return _PassesSource(store, query, self)


class Keys(Sampler):
    """Gives the item that starts at each key, in order, and then ends the stream.

    A key that names no step to draw gives a row of padding, so the rows stay in line with the keys.
    """

    def __init__(self, keys: object) -> None:
        self._rows = row_keys.checked(keys).flatten()

    def _source(self, store: Store, query: Query) -> Source:
        return _KeysSource(store, query, self._rows)

    def __repr__(self) -> str:
        return f"<Keys of {len(self._rows)} steps>"


class _Listing(Source):
    def __init__(self, store: Store, query: Query) -> None:
        self._rule, steps = query.rule, query.from_any_step()
        self.index = shared(store, steps, lambda: Index(store.kernel, steps))
        self._done = self._done_before = 0

    def _found(self, entries: Array, rows: Array) -> Array:
        """Returns (entry, item) pairs for steps, with an entry of -1 where there is no item."""
        spans = self.index.spans[entries]
        items = rows - spans[:, SPAN_FIRST]
        fits = (items >= 0) & (spans[:, SPAN_COUNT] - items >= self._rule.min_length)
        return np.stack([np.where(fits, entries, -1), items])

    def undo(self, generator: np.random.Generator, n: int) -> None:
        self._done = self._done_before


def padded(found: Array, n: int) -> Array:
    result = np.full((2, n), -1, np.int64)
    result[:, : found.shape[1]] = found
    return result


class _PassesSource(_Listing):
    def __init__(self, store: Store, query: Query, sampler: Passes) -> None:
        super().__init__(store, query)
        self._sampler, self._passes_left = sampler, sampler.n
        self._ids = self._rows = np.zeros(0, np.int64)  # Of this pass's items.
        self._as_begun: tuple[object, Array] = None, np.zeros((2, 0), np.int64)  # At a version.

    def draw(self, store: Store, generator: np.random.Generator, n: int) -> Array | None:
        self.index.refresh(store)
        found, self._done_before = np.zeros((2, 0), np.int64), self._done
        while found.shape[1] < n:
            if self._done == len(self._rows):
                if found.size:
                    break
                if not self._passes_left:
                    raise StopIteration
                if not self._begin_pass(store, generator):
                    return None
            turn = slice(self._done, min(self._done + n - found.shape[1], len(self._rows)))
            more, self._done = self._still_held(store, turn), turn.stop
            found = np.hstack([found, more]) if found.size else more
        return padded(found, n)

    def _still_held(self, store: Store, turn: slice) -> Array:
        state, found = self._as_begun
        if state == (store.storage.version, store.storage.table.generation):
            return found[:, turn]
        found = self._found(store.storage.table.find_all(self._ids[turn]), self._rows[turn])
        return found[:, found[0] >= 0]

    def tiles(self, store: Store) -> tuple[Array, Array]:
        """Returns the (entry, item) pairs of a pass, oldest first, and their first rows."""
        runs, table = store.storage.insertions.held(), store.storage.table
        rows = expand(runs[:, RUN_ROW], runs[:, RUN_COUNT])
        found = self._found(np.repeat(table.find_all(runs[:, RUN_ID]), runs[:, RUN_COUNT]), rows)
        chosen = np.flatnonzero((found[0] >= 0) & (found[1] % self._rule.length == 0))
        return found[:, chosen], rows[chosen]

    def _begin_pass(self, store: Store, generator: np.random.Generator) -> bool:
        (found, rows), table = self.tiles(store), store.storage.table
        if not len(rows):
            return False
        order = self._sampler._order(len(rows), generator, self._passes_left)
        self._ids, self._rows = table.array[found[0, order], ID], rows[order]
        self._as_begun = (store.storage.version, table.generation), found[:, order]
        self._passes_left -= 1
        self._done = self._done_before = 0
        return True


class _KeysSource(_Listing):
    def __init__(self, store: Store, query: Query, rows: Array) -> None:
        super().__init__(store, query)
        self._rows = rows

    def draw(self, store: Store, generator: np.random.Generator, n: int) -> Array | None:
        if self._done == len(self._rows):
            raise StopIteration
        storage = store.storage
        if not storage.n_steps:
            return None
        self.index.refresh(store)
        rows = self._rows[self._done : self._done + n]
        found = self._found(storage.locate(rows), rows)
        self._done_before, self._done = self._done, self._done + len(rows)
        return padded(found, n)
