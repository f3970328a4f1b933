"""The table: one entry per trajectory, in the order in which they were added."""

import bisect
from collections.abc import Sequence
from typing import overload

import numpy as np

from rltask import trajectory
from rltask.fields import Array
from rltask.store.layout import ENDING, FLAGS, ROW, STEPS
from rltask.store.tape import Range, Tape
from rltask.trajectory import Record, Trajectory


class Table:
    """Holds `array[lo:hi]`. Adding moves `hi`, and pruning the oldest entries moves `lo`."""

    def __init__(self) -> None:
        self.array = np.zeros((0, 4), np.int64)
        self.lo = self.hi = 0
        self.generation = object()  # Replaced whenever an entry moves to another index.

    @property
    def entries(self) -> Array:
        return self.array[self.lo : self.hi]

    def index_of(self, row: int) -> int:
        return bisect.bisect_left(self.array[:, ROW], row, self.lo, self.hi)

    def stage(self, entries: Array) -> None:
        """Writes entries beyond `hi`, where they are not yet held."""
        if self.hi + len(entries) > len(self.array):
            held = self.entries
            array = np.zeros((2 * (len(held) + len(entries)), 4), np.int64)
            array[: len(held)] = held
            self.array, self.lo, self.hi, self.generation = array, 0, len(held), object()
        self.array[self.hi : self.hi + len(entries)] = entries

    def commit(self, kept: Array, stop: int, hi: int) -> None:
        """Replaces `array[lo:stop]` by `kept`, and holds the staged entries up to `hi`."""
        if len(kept):
            self.generation = object()
            self.array[stop - len(kept) : stop] = kept
        self.lo, self.hi = stop - len(kept), hi


def ranges_of(entries: Array) -> list[Range]:
    """Returns the tape's rows that the entries fill, with adjoining ones merged."""
    if not len(entries):
        return []
    starts, stops = entries[:, ROW], entries[:, ROW] + entries[:, STEPS] + 1
    is_gap = starts[1:] != stops[:-1]
    firsts, ends = starts[np.append(True, is_gap)], stops[np.append(is_gap, True)]
    return list(zip(firsts.tolist(), ends.tolist(), strict=True))


class Trajectories(Sequence[Trajectory]):
    """Some of a store's trajectories as they were at one moment. Each is read when asked for."""

    def __init__(self, tape: Tape, entries: Array, gamma: float) -> None:
        self._tape, self._entries, self._gamma = tape, entries, gamma

    def __len__(self) -> int:
        return len(self._entries)

    @overload
    def __getitem__(self, key: int) -> Trajectory: ...
    @overload
    def __getitem__(self, key: slice) -> "Trajectories": ...
    def __getitem__(self, key: int | slice) -> "Trajectory | Trajectories":
        if isinstance(key, slice):
            return Trajectories(self._tape, self._entries[key], self._gamma)
        entry = self._entries[range(len(self))[key]]
        row, steps, ending = int(entry[ROW]), int(entry[STEPS]), int(entry[FLAGS] & ENDING)
        record = Record(self._tape.read(row, steps), steps, ending, self._gamma)
        return trajectory.from_record(record)

    def __repr__(self) -> str:
        return f"<{len(self)} trajectories>"
