"""The sampler that gives the items at some keys."""

import zlib

import numpy as np

from rltask.samplers.sampler import Sampler
from rltask.store import Query, Source, Steps, Store
from rltask.values import keys as row_keys
from rltask.values.fields import Array


class Keys(Sampler):
    """Gives the item that starts at each key, in order, and then ends the stream.

    A key that names no step to draw gives a row of padding, so the rows stay in line with the keys.
    """

    by_key = True

    def __init__(self, keys: object) -> None:
        self._rows = row_keys.checked(keys).flatten()

    @property
    def rows(self) -> Array:
        """The keys as int64 row numbers."""
        return self._rows

    def make_source(self, store: Store, query: Query) -> Source:
        return _Source(Steps.shared(store, query), self._rows)

    def identity(self) -> str:
        return f"{len(self._rows)} Keys with the checksum {zlib.crc32(self._rows.data):x}"

    def __repr__(self) -> str:
        return f"<Keys of {len(self._rows)} steps>"


class _Source(Source):
    index: Steps

    def __init__(self, index: Steps, rows: Array) -> None:
        self.index, self._rows, self._done = index, rows, 0

    def draw(self, generator: np.random.Generator, n: int) -> Array | None:
        if self.is_over():
            raise StopIteration
        if (found := self.index.at_rows(self._rows[self._done : self._done + n])) is None:
            return None
        self._before, self._done = self._done, self._done + n
        return self.padded(found, n)

    def is_over(self) -> bool:
        return self._done >= len(self._rows)

    def undo(self, generator: np.random.Generator, n: int) -> None:
        self._done = self._before

    def get_state(self) -> int:
        return self._done

    def set_state(self, state: int) -> None:
        self._done = state
