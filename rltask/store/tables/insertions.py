"""The insertion log: the order in which steps came, and so which are oldest and newest."""

import array
from types import ModuleType
from typing import Any

import numpy as np

from rltask.kernel.layout import (
    MIXED,
    NOTE_BITS,
    NOTE_REACH,
    RUN_COUNT,
    RUN_ID,
    RUN_ROW,
    RUN_SEQ,
    STEPS,
    Count,
    Tally,
)
from rltask.store.tables.ledger import Ledger
from rltask.store.tables.table import Table
from rltask.system.atomic import at_once, putting, setting
from rltask.system.counters import Counter
from rltask.values.fields import Array

_ALL = 2**61
_NOTHING, _NO_EPOCH = np.zeros(0, np.int64), np.zeros(len(Tally), np.int64)


class InsertionLog(Ledger):
    """All held steps, oldest first. Every step gets the next sequence number ("seq") as it comes.

    It is read as runs: steps of one trajectory that came one after another. Steps that are written
    side by side would each take a run, so they are kept as notes, in a ring. See `kernel.layout`.
    """

    lo, hi = Counter(Count.RUNS_LO), Counter(Count.RUNS_HI)
    notes_hi, notes_end = Counter(Count.NOTES_HI), Counter(Count.NOTES_END)
    clock = Counter(Count.CLOCK)  # The next sequence number.

    def __init__(self, counters: "array.array[int]", table: Table, kernel: ModuleType) -> None:
        super().__init__(counters, 4, RUN_SEQ)
        self._table, self._kernel, self.notes = table, kernel, _NOTHING
        self.dense_from = 0  # Every sequence number from this one on is a held step's.
        self._left = 0  # It lists at most so many steps that have left.

    def tables(self, lanes: Array = _NOTHING, tally: Any = _NO_EPOCH) -> tuple[Any, ...]:
        """Returns the tables as the kernel takes them. To read them it needs neither of these."""
        table = self._table
        return (
            table.array,
            table.hints,
            self.array,
            self.notes,
            table.journal,
            lanes,
            self.counters,
            tally,
        )

    def between(self, start: int, stop: int, steps: int = _ALL) -> Array:
        """Returns the runs with seqs in a range, cut to fit it and to at most so many steps."""
        return self._kernel.runs(self.tables(), start, stop, steps)  # type: ignore[no-any-return]

    def held(self) -> Array:
        return self.between(0, _ALL)

    def reaching(self, seq: int) -> Array:
        return self.between(seq, _ALL)

    def first(self, n: int) -> Array:
        """Returns the runs of the oldest n steps, and of any empty ones among them."""
        return self.between(0, _ALL, n)

    @property
    def oldest(self) -> int:
        return int(self.keys[self.lo]) if self.lo < self.hi else self.clock

    def seq_of_newest(self, n: int) -> int:
        """Returns a seq from which on there are just the newest n steps, or all that are held."""
        reach = n
        while self.clock - n < self.dense_from and n < self.counters[Count.STEPS]:
            runs = self.reaching(self.clock - reach)[::-1]
            totals, reach = runs[:, RUN_COUNT].cumsum(), 2 * reach
            if (last := totals.searchsorted(n)) < len(runs):
                return int(runs[last, RUN_SEQ] + totals[last] - n)
        return self.clock - n if self.clock - n >= self.dense_from else self.oldest

    def make_note_room(self, n: int, expected: int) -> None:
        """Sees to it that n notes can be written. New memory has room for `expected` notes."""
        if self.notes_hi + n <= self.notes_end:
            return
        lines, hi, size = self.lines(), self.notes_hi, len(self.notes)
        mixed = self.lo + np.flatnonzero(lines[:, RUN_ID] == MIXED)
        hi = hi if len(mixed) else 0
        lo = int(self.array[mixed[0], RUN_ROW]) if len(mixed) else -1
        for start, stop in [(hi, lo)] if hi <= lo else [(hi, size), (0, lo)]:
            if start + n <= stop:
                at_once(setting(self, notes_hi=start, notes_end=stop))
                return
        lo = max(lo, 0)
        held = (
            [self.notes[lo:], self.notes[:hi]] if len(mixed) and hi <= lo else [self.notes[lo:hi]]
        )
        hi = sum(map(len, held))
        notes = np.empty(max(3 * hi // 2, expected) + 3 * n, np.int64)
        np.concatenate(held, out=notes[:hi])
        rows = (self.array[mixed, RUN_ROW] - lo) % max(size, 1)
        moved = putting(self.array[:, RUN_ROW], mixed, rows)
        at_once([moved, *setting(self, notes=notes, notes_hi=hi, notes_end=len(notes))])

    def forget(self, n: int) -> None:
        """Call it when n steps or empty runs have left, other than by eviction."""
        self._kernel.evict(self.tables(), _ALL, 0)
        self._left = self._left + n if self.oldest < self.dense_from else 0
        if self._left > min(self.counters[Count.STEPS] + 64, NOTE_REACH // 2):
            self.replace(self.held())

    def replace(self, runs: Array) -> None:
        """Makes these runs the whole log."""
        ids, rows, counts, seqs = runs.T
        longest = self._table.array[: self._table.hi, STEPS].max(initial=0)
        is_note = (counts == 1) & (ids >> 63 - NOTE_BITS == 0) & (longest < NOTE_REACH)
        notes = (ids << NOTE_BITS | rows % (2 * NOTE_REACH))[is_note]
        goes_on = np.append(False, is_note[1:] & is_note[:-1] & (np.diff(seqs) == 1))[: len(runs)]
        firsts = np.flatnonzero(~goes_on)
        lines, is_mixed = runs[firsts], is_note[firsts]
        sizes = np.diff(firsts, append=len(runs))[is_mixed]
        lines[is_mixed, RUN_ID], lines[is_mixed, RUN_COUNT] = MIXED, sizes
        lines[is_mixed, RUN_ROW] = sizes.cumsum() - sizes
        self._hold(lines, 1, notes=notes, notes_hi=len(notes), notes_end=len(notes), _left=0)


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
