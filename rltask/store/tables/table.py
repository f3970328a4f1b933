"""The table: one entry per trajectory, in the order in which they began."""

import array
import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np

from rltask.kernel.layout import ENTRY_SIZE, FLAGS, FLOOR, GONE, ID, NEXT, ROW, STEPS, Count
from rltask.store.tables.ledger import Ledger
from rltask.system.counters import Counter
from rltask.values.fields import Array

_SHORTEST_JOURNAL = 4096


class Table(Ledger):
    """One entry of ten integers for each trajectory. One that leaves is only marked GONE."""

    lo, hi = Counter(Count.TABLE_LO), Counter(Count.TABLE_HI)
    journal_size = Counter(Count.JOURNAL_SIZE)

    def __init__(self, counters: "array.array[int]") -> None:
        super().__init__(counters, ENTRY_SIZE, ID)
        # The indexes of the entries that changed, for the samplers to catch up by. One that
        # finds another array object here than the one it was reading weighs all entries again.
        self.journal = np.zeros(0, np.int64)

    def held(self) -> Array:
        """Returns a copy of the entries that have not left."""
        entries = super().lines()
        return entries.compress(entries[:, FLAGS] & GONE == 0, axis=0)

    lines = held

    def _hold(self, lines: Array, spare: int, **along: Any) -> None:
        super()._hold(lines, spare, **along)
        # By an ID's low bits, where the kernel last found that entry.
        self.hints = np.zeros(1 << len(self.array).bit_length(), np.uint32)

    def find(self, entry_id: int) -> int:
        """Returns an entry's index, or -1 if it has left."""
        at = bisect.bisect_left(self.keys, entry_id, self.lo, self.hi)
        is_held = at < self.hi and self.keys[at] == entry_id and not self.cells[at, FLAGS] & GONE
        return at if is_held else -1

    def find_all(self, ids: Array) -> Array:
        """Returns the index of the entry with each ID, or -1 if it has left."""
        at = self.lo + np.searchsorted(self.array[self.lo : self.hi, ID], ids)
        at = np.minimum(at, self.hi - 1)
        is_held = (self.array[at, ID] == ids) & (self.array[at, FLAGS] & GONE == 0)
        return np.where(is_held & (at >= self.lo), at, -1)

    def between(self, first_id: int, last_id: int) -> range:
        start = bisect.bisect_left(self.keys, first_id, self.lo, self.hi)
        return range(start, bisect.bisect_right(self.keys, last_id, start, self.hi))

    def make_journal_room(self, n: int, spare: int = 0) -> None:
        if self.journal_size + n > len(self.journal):
            size = max(_SHORTEST_JOURNAL, len(self.array), 2 * n, spare)
            new = self.journal[:] if size <= len(self.journal) else np.zeros(size, np.int64)
            self.journal, self.counters[Count.JOURNAL_SIZE] = new, 0

    def touch(self, indexes: Sequence[int] | Array) -> None:
        self.make_journal_room(len(indexes))
        self.journal[self.journal_size : self.journal_size + len(indexes)] = indexes
        self.journal_size += len(indexes)

    def skip_gone(self) -> None:
        reach = 64
        while self.lo < self.hi and self.cells[self.lo, FLAGS] & GONE:
            is_held = self.array[self.lo : min(self.lo + reach, self.hi), FLAGS] & GONE == 0
            self.lo, reach = self.lo + int(np.append(is_held, True).argmax()), 8 * reach

    def raise_floors(self, entry_id: int, floor: int) -> None:
        """Takes the frames before a row away from this entry and those after its cuts."""
        while entry_id and (at := self.find(entry_id)) >= 0 and self.cells[at, FLOOR] <= floor:
            self.touch([at])
            self.cells[at, FLOOR], entry_id = floor, self.cells[at, NEXT]


def ranges_of(entries: Array) -> Array:
    """Returns the rows that the entries and their stacks read, in order and merged."""
    return merged(entries[:, FLOOR], entries[:, ROW] + entries[:, STEPS] + 1)


def merged(starts: Array, stops: Array) -> Array:
    """Returns the rows of some ranges as int64[n, 2], in order and with gaps between them."""
    if not len(starts):
        return np.zeros((0, 2), np.int64)
    order = np.argsort(starts, kind="stable")
    starts, stops = starts[order], np.maximum.accumulate(stops[order])
    is_gap = starts[1:] > stops[:-1]
    firsts, ends = starts[np.append(True, is_gap)], stops[np.append(is_gap, True)]
    return np.stack([firsts, ends], axis=1)
