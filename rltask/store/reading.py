"""Reading trajectories, and their returns, out of the columns."""

from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from rltask import kernel
from rltask.episodes import stacks, trajectory
from rltask.episodes.stacks import Stack
from rltask.episodes.trajectory import OPEN, Record, Trajectory
from rltask.kernel.layout import (
    ENDING,
    EPISODE,
    FLAGS,
    FLOOR,
    FRESH,
    LAZY,
    POSITION_ENTRY,
    POSITION_STEPS,
    ROW,
    START,
    STEPS,
)
from rltask.store.columns import unpacking
from rltask.store.columns.columns import Columns
from rltask.values import fields
from rltask.values.fields import Array, Field, Fields

if TYPE_CHECKING:
    from rltask.store.storage import Storage

SUMMED = ("rewards", fields.GAPS)  # All that returns are made of.


def record_of(
    columns: Columns, entry: Sequence[int], gamma: float, stack: Stack | None, row: int, steps: int
) -> Record:
    """Returns some of an entry's steps, with the returns that are stored for them."""
    held = {
        n: columns.field(n, row, row + steps + (n == "observations")) for n in columns.schema.fields
    }
    changing = ["extras", "annotations"] + ["returns"] * bool(entry[FLAGS] & LAZY)
    held |= {name: held[name].copy() for name in changing if name in held}
    ending = entry[FLAGS] & ENDING if row + steps == entry[ROW] + entry[STEPS] else OPEN
    floor = max(row - stacks.history(stack), entry[FLOOR])
    earlier = columns.field("observations", floor, row) if stack else None
    first_step = entry[START] + row - entry[ROW]
    return Record(held, steps, ending, gamma, first_step, entry[EPISODE], stack, earlier)


def whole_record(
    columns: Columns, entry: Sequence[int], gamma: float, stack: Stack | None
) -> Record:
    """Returns all of an entry's steps. It needs no lock, and no returns to be fresh."""
    record = record_of(columns, entry, gamma, stack, entry[ROW], entry[STEPS])
    if entry[FLAGS] & LAZY:
        record.fields["returns"] = returns_of(kernel.select(), record.fields, gamma)
    return record


def returns_of(kernel: ModuleType, held: Fields, gamma: float) -> Field:
    """Returns the returns of all of a trajectory's steps, or refuses them if any overflows."""
    rewards, *gaps = (np.ascontiguousarray(held[n].columns[0]) for n in SUMMED if n in held)
    kernel.discount(rewards, returns := np.empty(len(rewards), np.float32), gamma, *gaps)
    return fields.plain(fields.as_float32("returns", returns))


def refresh_returns(kernel: ModuleType, storage: "Storage", positions: Array) -> None:
    """Brings the stored returns up to date on the steps of these positions, int64[B, 8]."""
    columns, table = storage.columns, storage.table.array
    spans = columns.schema.spans
    chosen = [spans[name][0] for name in ("returns", *SUMMED) if name in spans]
    if columns.unchecked:  # Mapped bytes are checked before they are read, or written over.
        entries = table[positions[positions[:, POSITION_STEPS] > 0, POSITION_ENTRY]]
        is_stale = (entries[:, FLAGS] & LAZY > 0) & (entries[:, FRESH] == 0)
        for row, steps in set(map(tuple, entries[is_stale][:, [ROW, STEPS]].tolist())):
            for column in chosen:
                list(columns.pieces(column, row, row + steps))
    if chosen:
        handle = unpacking.plain_handle(kernel, columns) if columns.tier else columns.handle(kernel)
        kernel.refresh(handle, table, positions, storage.return_sums, storage.gamma, *chosen)


class Trajectories(Sequence[Trajectory]):
    """Some of a store's trajectories as they were at one moment. Each is read when asked for."""

    def __init__(
        self, columns: Columns, entries: Array, gamma: float, history: int = 0, whole: object = None
    ) -> None:
        self._whole = whole  # Of a part. While that lives, `annotate` leaves these columns alone.
        self._columns, self._entries, self._gamma, self._history = columns, entries, gamma, history

    def __len__(self) -> int:
        return len(self._entries)

    @overload
    def __getitem__(self, key: int) -> Trajectory: ...
    @overload
    def __getitem__(self, key: slice) -> "Trajectories": ...
    def __getitem__(self, key: int | slice) -> "Trajectory | Trajectories":
        if isinstance(key, slice):
            return Trajectories(self._columns, self._entries[key], self._gamma, self._history, self)
        entry = self._entries[range(len(self))[key]].tolist()
        record = whole_record(self._columns, entry, self._gamma, None)
        if (floor := max(entry[FLOOR], entry[ROW] - self._history)) < entry[ROW]:
            lead = {n: self._columns.field(n, floor, entry[ROW]).copy() for n in record.fields}
            record = record._replace(lead=lead)
        return trajectory.from_record(record)

    def records(self) -> list[Record]:
        """Returns them for another store to take."""
        return list(map(trajectory.record_of, self))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def __repr__(self) -> str:
        return f"<{len(self)} trajectories>"
