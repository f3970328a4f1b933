"""Columns that are computed from a store's trajectories, and lie on the same row numbers."""

from collections.abc import Callable

from rltask.episodes.trajectory import Record
from rltask.kernel.layout import ENDING, FLAGS, GONE, ID, ROW, STEPS
from rltask.store import reading
from rltask.store.columns.columns import Columns
from rltask.store.columns.schema import Schema
from rltask.store.drawing.index import Index, Query
from rltask.store.store import Store
from rltask.store.tables.table import merged
from rltask.values.fields import Array, Fields

Make = Callable[[Record], Fields]


class Derived:
    """It follows the store as an index does, at the next draw, so the store knows nothing of it."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._made: _Made | None = None

    def define(self, make: Make | None) -> None:
        """Has `make` give each trajectory's columns, at once for those held. None drops them."""
        with self.store.lock:
            if made := make and _Made(self.store, make):
                made.refresh()
            self._made = made

    def columns(self) -> Columns | None:
        """Returns them, up to date. Hold the lock."""
        if self._made is None:
            return None
        self._made.refresh()
        return self._made.columns


class _Made(Index):
    def __init__(self, store: Store, make: Make) -> None:
        super().__init__(store, Query.of_slices(None, 1, 1, 0, 0))
        self._make, self._token = make, ""
        self._trimmed_with: object = None  # The store's own extents, as of then.

    def _start(self, store: Store) -> None:
        if self._token != store.storage.token:  # After a load, IDs and rows repeat.
            self.columns, self._ends = Columns(Schema({})), dict[int, tuple[int, int]]()
            self._token = store.storage.token
        held = store.storage.table.held()[:, ID].tolist()
        self._ends = {own: self._ends[own] for own in held if own in self._ends}

    def _weigh(self, store: Store, where: Array) -> None:
        storage = store.storage
        if self._trimmed_with is not (extents := storage.columns.extents):
            self.columns = self.columns.only(storage.ranges())
            self._trimmed_with = extents
        entries = storage.table.array[where]
        entries, is_reserved = entries[entries[:, FLAGS] & GONE == 0], False
        for entry in entries.tolist():
            row, steps = entry[ROW], entry[STEPS]
            if self._ends.get(entry[ID]) != (end := (row + steps, entry[FLAGS] & ENDING)):
                record = reading.whole_record(storage.columns, entry, storage.gamma, storage.stack)
                columns, [made] = self.columns.admitting([self._make(record)], storage.ranges)
                if not is_reserved:  # For all at once, as soon as there is a schema.
                    rows = merged(entries[:, ROW], entries[:, ROW] + entries[:, STEPS] + 1)
                    columns, is_reserved = columns.reserving(rows, storage.lane_rows), True
                self.columns = columns
                columns.write(row, made, steps)
                self._ends[entry[ID]] = end
