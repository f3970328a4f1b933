"""Storage: a tape, its table and its epochs, changed together or not at all."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

import numpy as np

from rltask import timestep, trajectory
from rltask.fields import Array
from rltask.store.layout import ENDING, EPOCH, FLAGS, NO_DIST_INPUTS, ROW, STEPS
from rltask.store.schema import Schema
from rltask.store.table import Table, Trajectories, ranges_of
from rltask.store.tape import Tape
from rltask.timestep import TimestepToNp
from rltask.trajectory import Record


@dataclasses.dataclass(slots=True, eq=False)
class Epoch:
    id: int
    n_trajectories: int = 0
    n_steps: int = 0
    first_row: int = 0  # Of its first trajectory.
    last_row: int = 0  # Of its last. Other epochs' trajectories may lie between the two.
    saved: set[Hashable] = dataclasses.field(default_factory=set)  # Files known to hold a part.
    remains: Trajectories | None = None  # What it held when removed, for views that outlive it.


class Storage:
    """Not thread-safe: `Engine` holds the lock."""

    def __init__(self, gamma: float, tape: Tape | None = None, next_row: int = 1) -> None:
        self.gamma = gamma
        self.tape = tape or Tape(Schema({}))
        self.next_row = next_row  # Row 0 is never used: it is padding's key.
        self.table = Table()
        self.epochs: dict[int, Epoch] = {}
        self.epoch_ids: list[int] = []  # Sorted.
        self.n_steps = 0
        self.version = object()  # Replaced on every change.
        # What `converter` makes of each row of the tape, under the same row numbers.
        self.converter: TimestepToNp | None = None
        self.converted: Tape | None = None

    @property
    def n_rows(self) -> int:
        return self.n_steps + len(self.table.entries)

    def write(self, groups: Mapping[int, Sequence[Record]], drop: Collection[int] = ()) -> None:
        """Removes the epochs in `drop`, then adds each group to its epoch."""
        row, rows = self.next_row, []
        for epoch, records in groups.items():
            for record in records:
                flags = record.ending | (0 if "dist_inputs" in record.fields else NO_DIST_INPUTS)
                rows.append((row, record.steps, epoch, flags))
                row += record.steps + 1
        entries = np.array(rows, np.int64).reshape(-1, 4)
        given = [(r.fields, r.steps) for records in groups.values() for r in records]
        tape = self.tape.appended(
            self.next_row, given, self.n_rows, lambda: ranges_of(self.table.entries)
        )
        converted = self.converted
        if self.converter is not None and converted is not None:
            converted = self._convert(self.converter, tape, converted, self.table.entries, entries)
        self.table.reserve(len(entries))

        # All that can be refused is done, and so far nothing is visible.
        self.tape, self.converted, self.next_row = tape, converted, row
        self._remove([self.epochs[epoch] for epoch in drop])
        self.table.append(entries)
        start = 0
        for epoch, records in groups.items():
            self._count_in(epoch, entries[start : start + len(records)])
            start += len(records)
        if drop:
            held = self.table.entries[:, ROW], self.table.entries[:, STEPS]
            self.tape = self.tape.only(*held)
            self.converted = self.converted and self.converted.only(*held)
        self.version = object()

    def restore(self, epoch_ids: Sequence[int], entries: Array) -> None:
        """Fills an empty table with entries, in row order, whose rows the tape already holds."""
        self.table.append(entries)
        by_epoch = entries[np.argsort(entries[:, EPOCH], kind="stable")]
        stops = np.searchsorted(by_epoch[:, EPOCH], epoch_ids, side="right").tolist()
        for epoch, start, stop in zip(epoch_ids, [0, *stops], stops, strict=False):
            self._count_in(epoch, by_epoch[start:stop])

    def _count_in(self, epoch_id: int, entries: Array) -> None:
        """Counts entries of the table toward their epoch, which is created if it is new."""
        if epoch_id not in self.epochs:
            self.epochs[epoch_id] = Epoch(epoch_id)
            bisect.insort(self.epoch_ids, epoch_id)
        if len(entries):
            epoch, steps = self.epochs[epoch_id], int(entries[:, STEPS].sum())
            epoch.first_row = epoch.first_row or int(entries[0, ROW])
            epoch.last_row = int(entries[-1, ROW])
            epoch.n_trajectories += len(entries)
            epoch.n_steps += steps
            self.n_steps += steps

    def _remove(self, epochs: Sequence[Epoch]) -> None:
        if not epochs:
            return
        for epoch in epochs:
            entries = self.entries_of(epoch).copy()
            tape = self.tape.only(entries[:, ROW], entries[:, STEPS])
            epoch.remains = Trajectories(tape, entries, self.gamma)
        table, stop = self.table, self.span(epochs)[1]
        table.remove(stop, np.isin(table.array[table.lo : stop, EPOCH], [e.id for e in epochs]))
        for epoch in epochs:
            self.n_steps -= epoch.n_steps
            del self.epochs[epoch.id]
            del self.epoch_ids[bisect.bisect_left(self.epoch_ids, epoch.id)]

    def set_converter(self, converter: TimestepToNp | None) -> None:
        converted = None
        if converter is not None:
            entries = self.table.entries
            converted = self._convert(converter, self.tape, Tape(Schema({})), entries[:0], entries)
        self.converter, self.converted = converter, converted

    def _convert(
        self, converter: TimestepToNp, raw: Tape, converted: Tape, done: Array, entries: Array
    ) -> Tape:
        """Appends the entries to `converted`, which holds those in `done`."""

        def held_ranges(count: int) -> list[tuple[int, int]]:
            return ranges_of(done) + ranges_of(entries[:count])

        for count, entry in enumerate(entries):
            row, steps, flags = int(entry[ROW]), int(entry[STEPS]), int(entry[FLAGS])
            held = raw.read(row, steps)
            if flags & NO_DIST_INPUTS:  # The same input whenever it is converted, so after a load.
                held.pop("dist_inputs", None)
            source = trajectory.from_record(Record(held, steps, flags & ENDING))
            given = [(timestep.converted(source, held, converter), steps)]
            converted = converted.appended(
                row, given, self.n_rows, functools.partial(held_ranges, count)
            )
        return converted

    def choose(self, epochs: Sequence[int]) -> list[Epoch]:
        """Returns the held epochs among these, in order. -1 is the newest; none means all."""
        if not epochs or not self.epoch_ids:
            return [self.epochs[epoch] for epoch in self.epoch_ids]
        ids = {epoch if epoch >= 0 else self.epoch_ids[-1] + 1 + epoch for epoch in epochs}
        return [self.epochs[epoch] for epoch in sorted(ids) if epoch in self.epochs]

    def span(self, epochs: Iterable[Epoch]) -> tuple[int, int]:
        """Returns the least range of the table that has all these epochs' entries."""
        filled = [epoch for epoch in epochs if epoch.n_trajectories]
        if not filled:
            return self.table.lo, self.table.lo
        first, last = min(e.first_row for e in filled), max(e.last_row for e in filled)
        return self.table.index_of(first), self.table.index_of(last) + 1

    def entries_of(self, epoch: Epoch) -> Array:
        """Returns the epoch's entries. They may be a view, good until the next change."""
        entries = self.table.array[slice(*self.span([epoch]))]
        if len(entries) == epoch.n_trajectories:
            return entries
        return np.asarray(entries[entries[:, EPOCH] == epoch.id])

    def trajectories(self, epochs: Iterable[Epoch]) -> Trajectories:
        parts = itertools.chain([self.table.array[:0]], map(self.entries_of, epochs))
        return Trajectories(self.tape, np.concatenate(list(parts)), self.gamma)
