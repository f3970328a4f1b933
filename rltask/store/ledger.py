"""Lines of integers that are added at one end and mostly leave from the other."""

import array
import copy
from typing import Any, Self

import numpy as np

from rltask.fields import Array
from rltask.store.atomic import atomically
from rltask.store.counters import Counter


class Ledger:
    """Holds `array[lo:hi]`, sorted by the column `key`."""

    lo: Counter
    hi: Counter

    def __init__(self, counters: "array.array[int]", width: int, key: int) -> None:
        self.counters, self._key = counters, key
        self._hold(np.zeros((0, width), np.int64), 1)

    def _hold(self, lines: Array, spare: int, growth: float = 1.5) -> None:
        room = np.zeros((int(growth * (len(lines) + spare)) + 4, lines.shape[1]), np.int64)
        room[: len(lines)] = lines

        def commit() -> None:
            self.array, self.lo, self.hi = room, 0, len(lines)
            # `cells[line, column]` is several times as quick as NumPy's indexing, for one number.
            self.cells: Any = room.data
            self.keys: Any = room[:, self._key].data
            self.generation = object()  # Replaced whenever a line moves to another index.

        atomically(commit)

    def frozen(self, counters: "array.array[int]") -> Self:
        """Returns a copy that counts in other counters."""
        other = copy.copy(self)
        other.counters = counters
        other._hold(self.held(), 1, growth=1)
        return other

    def held(self) -> Array:
        return self.array[self.lo : self.hi]

    def make_room(self, n: int, spare: int = 0) -> None:
        """Sees to it that n lines can be written from `hi` on. If they must move, `spare` can."""
        if self.hi + n > len(self.array):
            self._hold(self.held(), max(n, spare))


def expand(starts: Array, counts: Array) -> Array:
    """Returns the ranges of `counts[i]` numbers from `starts[i]` on, end to end."""
    return np.asarray(
        np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(counts.sum())
    )
