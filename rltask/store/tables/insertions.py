"""The insertion log: the order in which steps came, and so which are oldest and newest."""

import array
import bisect

import numpy as np

from rltask.kernel.layout import RUN_COUNT, RUN_ID, RUN_ROW, RUN_SEQ, Count
from rltask.store.tables.ledger import Ledger
from rltask.system.atomic import Call, at_once, putting, setting
from rltask.system.counters import Counter
from rltask.values.fields import Array


class InsertionLog(Ledger):
    """All held steps, oldest first, in runs: steps of one trajectory that came one after another.

    Every step gets the next sequence number ("seq") as it comes.
    """

    lo, hi = Counter(Count.RUNS_LO), Counter(Count.RUNS_HI)
    clock = Counter(Count.CLOCK)  # The next sequence number.

    def __init__(self, counters: "array.array[int]") -> None:
        super().__init__(counters, 4, RUN_SEQ)
        self.dense_from = 0  # Every sequence number from this one on is a held step's.

    @property
    def oldest(self) -> int:
        return int(self.keys[self.lo]) if self.lo < self.hi else self.clock

    def make_room(self, n: int, spare: int = 0) -> None:
        """Writers that take turns have a run per step, so new memory for them is dear."""
        held, size = self.hi - self.lo, len(self.array)
        if self.hi + n <= size or not (size // 2 <= held <= 3 * size // 4 - max(n, spare)):
            super().make_room(n, spare)
            return
        flat, moved = self.array.reshape(-1), self.array[self.lo : self.hi].reshape(-1)
        at_once([putting(flat, slice(len(moved)), moved), *setting(self, lo=0, hi=held)])

    def _holding(self, seq: int) -> int:
        """Returns the index of the last run that begins at or before a seq, or of the first."""
        lo = self.lo
        return max(bisect.bisect_right(self.keys, seq, lo, self.hi) - 1, lo)

    def reaching(self, seq: int) -> Array:
        """Returns a view of the runs from the one that has this seq on."""
        return self.array[self._holding(seq) : self.hi]

    def between(self, start: int, stop: int) -> Array:
        """Returns a copy of the runs with seqs in this range, cut to fit it."""
        lo = self._holding(start)
        return clipped(
            self.array[lo : bisect.bisect_left(self.keys, stop, lo, self.hi)], start, stop
        )

    def first(self, n: int) -> Array:
        """Returns a copy of the runs of the oldest n steps, and of any empty ones among them."""
        spare = 0
        while True:
            runs = self.held()[: n + spare].copy()
            totals = runs[:, RUN_COUNT].cumsum()
            if len(runs) < n + spare or totals[-1] >= n:
                break
            spare += n + spare
        runs[:, RUN_COUNT] = np.diff(np.minimum(totals, n), prepend=0)
        return runs[: np.searchsorted(totals, n) + 1]

    def seq_of_newest(self, n: int) -> int:
        """Returns a seq from which on there are just the newest n steps, or all that are held."""
        if self.clock - n >= self.dense_from:
            return self.clock - n
        runs = self.held()[::-1]
        totals = runs[:, RUN_COUNT].cumsum()
        last = np.searchsorted(totals, n)
        return int(runs[last, RUN_SEQ] + totals[last] - n) if last < len(runs) else self.oldest

    def removal(self, ids: Array, last_seq: int) -> list[Call]:
        """Returns the calls that remove the runs of these entries, none later than a seq."""
        stop = bisect.bisect_right(self.keys, last_seq, self.lo, self.hi)
        runs = self.array[self.lo : stop]
        return self.replacement(len(runs), runs[~np.isin(runs[:, RUN_ID], ids)], last_seq)

    def replacement(self, n: int, kept: Array, last_seq: int) -> list[Call]:
        """Returns the calls that leave only `kept` of the first n runs. None later goes."""
        start, dense_from = self.lo + n - len(kept), max(self.dense_from, last_seq + 1)
        moved = putting(self.array, slice(start, self.lo + n), kept)
        return [moved, *setting(self, lo=start, dense_from=dense_from)]


def ends_of(runs: Array) -> Array:
    """Returns the seq after each run."""
    return np.asarray(runs[:, RUN_SEQ] + np.maximum(runs[:, RUN_COUNT], 1))


def clipped(runs: Array, start: int, stop: int) -> Array:
    """Returns a copy of the parts of these runs whose seqs lie in a range."""
    runs = runs[(ends_of(runs) > start) & (runs[:, RUN_SEQ] < stop) & (start < stop)]
    late = np.maximum(start - runs[:, RUN_SEQ], 0)
    runs[:, RUN_ROW] += late
    runs[:, RUN_SEQ] += late
    runs[:, RUN_COUNT] = np.minimum(runs[:, RUN_COUNT] - late, stop - runs[:, RUN_SEQ])
    return runs
