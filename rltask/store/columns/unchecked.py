"""Which rows of a mapped store the gather may read. Their bytes are checked on first use."""

from collections.abc import Callable

import numpy as np

from rltask.store.columns.extents import FIRST, ROWS
from rltask.values.fields import Array, expand

_SEGMENT_BYTES = 64 << 10  # Of the widest column.
_BEYOND = 2**62


class Unchecked:
    """Cuts the mapped extents into numbered segments of rows, with a flag for each."""

    def __init__(self, mapped: Array, row_bytes: int) -> None:
        self._size = max(_SEGMENT_BYTES // max(row_bytes, 1), 1)
        # Empty extents stand before all and after all, so that each row has neighbours.
        self._firsts = np.concatenate([[-1], mapped[:, FIRST], [_BEYOND]])
        self._ends = self._firsts + np.pad(mapped[:, ROWS], 1)
        counts = -((self._firsts - self._ends) // self._size)
        self._numbers = counts.cumsum() - counts  # Of each extent's first segment.
        self._is_checked = np.zeros(counts.sum(), bool)
        self.n_left = len(self._is_checked)

    def check(self, firsts: Array, lasts: Array, read: Callable[[int, int], None]) -> None:
        """Calls `read(start, stop)` for each new segment with a row from a first to its last."""
        at = self._ends.searchsorted(firsts, side="right")
        lowest = self._numbers[at] + np.maximum(firsts - self._firsts[at], 0) // self._size
        at = self._firsts.searchsorted(lasts, side="right") - 1
        within = np.minimum(lasts, self._ends[at] - 1) - self._firsts[at]
        counts = np.maximum(self._numbers[at] + within // self._size + 1 - lowest, 0)
        wanted = expand(lowest, counts)
        if (is_checked := self._is_checked[wanted]).all():
            return
        for number in np.unique(wanted[~is_checked]).tolist():
            extent = self._numbers.searchsorted(number, side="right") - 1
            start = int(self._firsts[extent] + (number - self._numbers[extent]) * self._size)
            read(start, min(start + self._size, int(self._ends[extent])))
            self._is_checked[number] = True
            self.n_left -= 1
