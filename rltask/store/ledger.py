"""Lines of integers that are added at one end and mostly leave from the other."""

from typing import Any

import numpy as np

from rltask.fields import Array


class Ledger:
    """Holds `array[lo:hi]`, sorted by the column `key`."""

    def __init__(self, width: int, key: int) -> None:
        self._key = key
        self._hold(np.zeros((0, width), np.int64), 1)

    def _hold(self, lines: Array, spare: int) -> None:
        array = np.zeros((3 * (len(lines) + spare) // 2 + 4, lines.shape[1]), np.int64)
        array[: len(lines)] = lines
        # `cells[line, column]` is several times as quick as NumPy's indexing, for one number.
        cells: Any = array.data
        keys: Any = array[:, self._key].data
        state = array, cells, keys, 0, len(lines), object()
        # `generation` is replaced whenever a line moves to another index.
        self.array, self.cells, self.keys, self.lo, self.hi, self.generation = state

    def held(self) -> Array:
        return self.array[self.lo : self.hi]

    def make_room(self, n: int) -> None:
        """Sees to it that n lines can be written from `hi` on."""
        if self.hi + n > len(self.array):
            self._hold(self.held(), n)


def expand(starts: Array, counts: Array) -> Array:
    """Returns the ranges of `counts[i]` numbers from `starts[i]` on, end to end."""
    return np.asarray(
        np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(counts.sum())
    )
