"""Which rows of a mapped store the gather may read. Their bytes are checked on first use."""

from collections.abc import Callable, Sequence

import numpy as np

from rltask.store.columns.blocks import Block
from rltask.values.fields import Array, expand

_SEGMENT_BYTES = 64 << 10  # Of the widest column.
_BEYOND = 2**62


class Unchecked:
    """Cuts the mapped blocks into numbered segments of rows, with a flag for each."""

    def __init__(self, mapped: Sequence[Block], row_bytes: int) -> None:
        self._size = max(_SEGMENT_BYTES // max(row_bytes, 1), 1)
        # An empty block stands before all and another after all, so that each row has neighbours.
        extents = [(-1, -1), *((block.first, block.end) for block in mapped), (_BEYOND, _BEYOND)]
        self._firsts, self._ends = np.array(extents, np.int64).T.copy()
        counts = -((self._firsts - self._ends) // self._size)
        self._numbers = counts.cumsum() - counts  # Of each block's first segment.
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
            block = self._numbers.searchsorted(number, side="right") - 1
            start = int(self._firsts[block] + (number - self._numbers[block]) * self._size)
            read(start, min(start + self._size, int(self._ends[block])))
            self._is_checked[number] = True
            self.n_left -= 1
