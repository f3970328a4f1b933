"""Storage: a tape, its table and its epochs, changed together or not at all."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence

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

    def extent_with(self, entries: Array) -> tuple[int, int, int, int]:
        """Returns its two counts and two rows as they would be with these entries added."""
        if not len(entries):
            return self.n_trajectories, self.n_steps, self.first_row, self.last_row
        return (
            self.n_trajectories + len(entries),
            self.n_steps + int(entries[:, STEPS].sum()),
            self.first_row or int(entries[0, ROW]),
            int(entries[-1, ROW]),
        )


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

    @property
    def nbytes(self) -> int:
        return self.n_rows * self.tape.schema.row_bytes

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
        commit = self._prepare(entries, list(groups), [self.epochs[epoch] for epoch in drop])

        def finish() -> None:
            self.tape, self.converted, self.next_row = tape, converted, row
            commit()

        # All that can be refused is done, and so far nothing is visible.
        try:
            finish()
        except BaseException:  # A Ctrl-C must not leave half of a change, perhaps to be saved.
            finish()
            raise
        if drop:
            self.tape = self.tape.only(self.table.entries)
            self.converted = self.converted and self.converted.only(self.table.entries)

    def restore(self, epoch_ids: Sequence[int], entries: Array) -> None:
        """Fills an empty table with entries, in row order, whose rows the tape already holds."""
        self._prepare(entries, epoch_ids, dropped=[])()

    def _prepare(
        self, entries: Array, epoch_ids: Sequence[int], dropped: Sequence[Epoch]
    ) -> Callable[[], None]:
        """Returns a function, harmless to repeat, that drops epochs and adds entries to others."""
        table, gone = self.table, {epoch.id for epoch in dropped}
        table.stage(entries)
        # The entries that stay among those that go move up, so the table keeps no holes.
        stop = self.span(dropped)[1]
        kept = table.array[table.lo : stop]
        if dropped:
            kept = kept[~np.isin(kept[:, EPOCH], list(gone))]
        hi = table.hi + len(entries)
        remains = [(epoch, self._remains_of(epoch)) for epoch in dropped]
        n_steps = self.n_steps + int(entries[:, STEPS].sum()) - sum(e.n_steps for e in dropped)

        grown = []
        for epoch_id, own in _by_epoch(entries, epoch_ids):
            is_held = epoch_id in self.epochs and epoch_id not in gone
            epoch = self.epochs[epoch_id] if is_held else Epoch(epoch_id)
            grown.append((epoch, epoch.extent_with(own)))
        ids = self.epoch_ids
        new = [epoch.id for epoch, _ in grown if self.epochs.get(epoch.id) is not epoch]
        if new or gone:
            ids = list(ids)
            for epoch_id in gone:
                del ids[bisect.bisect_left(ids, epoch_id)]
            for epoch_id in new:
                bisect.insort(ids, epoch_id)

        def commit() -> None:
            table.commit(kept, stop, hi)
            for epoch, trajectories in remains:
                epoch.remains = trajectories
                self.epochs.pop(epoch.id, None)
            for epoch, extent in grown:
                epoch.n_trajectories, epoch.n_steps, epoch.first_row, epoch.last_row = extent
                self.epochs[epoch.id] = epoch
            self.epoch_ids, self.n_steps, self.version = ids, n_steps, object()

        return commit

    def _remains_of(self, epoch: Epoch) -> Trajectories:
        entries = self.entries_of(epoch).copy()
        return Trajectories(self.tape.only(entries), entries, self.gamma)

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


def _by_epoch(entries: Array, epoch_ids: Sequence[int]) -> list[tuple[int, Array]]:
    if len(epoch_ids) == 1:
        return [(epoch_ids[0], entries)]
    ids, ordered = sorted(epoch_ids), entries[np.argsort(entries[:, EPOCH], kind="stable")]
    stops = np.searchsorted(ordered[:, EPOCH], ids, side="right").tolist()
    return [(epoch, ordered[a:b]) for epoch, a, b in zip(ids, [0, *stops], stops, strict=False)]
