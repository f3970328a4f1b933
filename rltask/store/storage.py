"""Storage: a store's columns, with the tables that say which rows are whose.

`adding`, `stepping`, `removal` and `annotations` change it. Each works out every new value
first, and then assigns them atomically. None of this is thread-safe: `Store` holds the lock.
"""

import contextlib
import os
import secrets
import weakref
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from rltask import kernel
from rltask.episodes import stacks
from rltask.episodes.stacks import Stack
from rltask.errors import DiskError
from rltask.kernel.layout import (
    EPOCH,
    FLAGS,
    GONE,
    LANE_END,
    LANE_ROWS,
    LANE_SPENT,
    LANE_STATE,
    Count,
    State,
)
from rltask.store.changes import Changes
from rltask.store.columns import chunks
from rltask.store.columns.columns import Columns
from rltask.store.columns.extents import Ranges
from rltask.store.columns.schema import Schema
from rltask.store.reading import Trajectories
from rltask.store.tables.epochs import Epoch, Epochs
from rltask.store.tables.insertions import InsertionLog
from rltask.store.tables.lanes import Lanes
from rltask.store.tables.row_order import RowOrder
from rltask.store.tables.table import Table, merged, ranges_of
from rltask.store.usage import CapCheck
from rltask.system import counters, memory
from rltask.system.counters import Counter
from rltask.values.fields import Array

_PREPARED_FROM = 64  # The steps that a block lasts, from which clearing it takes many steps' time.
_NEVER = 2**63


class Storage:
    """All that a load replaces at once."""

    n_trajectories, n_steps = Counter(Count.TRAJECTORIES), Counter(Count.STEPS)
    next_id = Counter(Count.NEXT_ID)
    version = Counter(Count.VERSION)  # It rises with every change.
    unreleased = Counter(Count.UNRELEASED)

    def __init__(self, gamma: float, stack: Stack | None = None) -> None:
        self.gamma, self.stack, self.history = gamma, stack, stacks.history(stack)
        self.columns = Columns(Schema({}))
        self.counters = counters.zeros(len(Count))
        self.table = Table(self.counters)
        self.insertions = InsertionLog(self.counters, self.table, kernel.select())
        self.lanes, self.epochs = Lanes(), Epochs()
        self.next_id = 1
        self.has_lazy_returns = False
        self.return_sums: dict[int, Array] = {}  # By lane, for the kernel's `refresh`.
        self.overwritten: frozenset[str] = frozenset()  # The extras that have been annotated.
        self.annotated = Changes()  # The rows that `annotate` writes to.
        self.narrowed: Container[str] = ()  # See `joining.joint_dtypes`.
        self.readers: weakref.WeakSet[Trajectories] = weakref.WeakSet()  # Of the present columns.
        self.cap = 0  # The store's max_replay_steps, if any.
        self.release_at = 0  # No blocks are freed before so many steps are unreleased.
        self.prepare_at = _NEVER  # From this sequence number on, a vector's write calls `prepare`.
        self._check_cap = CapCheck()
        self.recycler = memory.Recycler()
        self.saves: dict[str, Any] = {}  # By path, what the saver knows of this history's saves.
        self.token, self.process = secrets.token_hex(8), os.getpid()  # A fork's copy has them too.
        self.left_open: Array = np.zeros(0, np.int64)  # The IDs that its load has truncated.
        self.locate = RowOrder(self.table).locate
        self._listed: tuple[object, Array] = None, self.table.array[:0]  # By `copied_entries`.

    @property
    def n_rows(self) -> int:
        return self.n_steps + self.n_trajectories

    @property
    def lane_rows(self) -> int:
        """About how many rows one lane holds, or soon will under the step cap."""
        rows = min(self.cap, 4 * self.n_rows) if self.cap > self.n_rows else self.n_rows
        return rows // len(self.lanes.array)

    @property
    def final_lane_rows(self) -> int:
        """About how many it may come to hold, or 0 if steps leave otherwise than by the cap."""
        if self.cap:
            return self.cap // len(self.lanes.array)
        may_prune = len(self.epochs.ids) > 1
        return 0 if may_prune or self.insertions.clock > self.n_rows else LANE_ROWS

    @property
    def nbytes(self) -> int:
        return self.n_rows * self.columns.schema.row_bytes

    def make_room(self, n: int, entries: int, lines: int, notes: int) -> None:
        """Sees to it that a write in n lanes can add so much to the tables."""
        ahead = min(n * n, 2**12)  # Many environments fill the arrays quickly.
        self.table.make_room(entries, ahead)
        self.table.make_journal_room(2 * entries + n, max(256 * min(ahead, 512), 16 * n))
        self.insertions.make_room(lines)
        if notes:
            held = min(self.cap, 2**24)
            spare = max(held // 8, min(held, 2**15))  # A write comes here whenever that is used up.
            self.insertions.make_note_room(notes, held + spare or 288 * n)

    def with_room(self, columns: Columns, ranges: Ranges, more_rows: int = 0) -> Columns:
        """Returns columns for a write to these rows, which makes its lanes so much longer.

        Finished rows first move to the tier, so a full disk refuses the write.
        """
        self._check_cap(self, columns)
        lane_rows = self.lane_rows + more_rows
        if columns.tier:
            return self._cooled(columns).reserving(ranges, lane_rows)
        grown = columns.reserving(ranges, lane_rows, self.final_lane_rows, self.recycler.zeros)
        if self.cap and grown is not columns:
            rows = grown.blocks[-1].size
            is_long = rows >= _PREPARED_FROM * len(ranges) and self.recycler.has_large_blocks
            self.prepare_at = self.insertions.clock + rows * 3 // 4 if is_long else _NEVER
        return grown

    def prepare(self) -> None:
        """Readies a part of the next block. Many lanes enter one at once, which would stall."""
        if not self.recycler.prepare():
            self.prepare_at = _NEVER

    def cool(self) -> None:
        """Moves a large write's rows to the tier. If the disk is full, the next write says so."""
        if self.columns.tier:
            with contextlib.suppress(DiskError):
                self.columns = self._cooled(self.columns)

    def _cooled(self, columns: Columns) -> Columns:
        """An open episode's last row is unfinished, and so is the rest of that row's chunk."""
        lanes = self.lanes.array
        ends, is_open = lanes[:, LANE_END], lanes[:, LANE_STATE] != State.CLOSED
        bounds = np.where(is_open, ends - 1 - (ends - 1) % chunks.MOST_ROWS, ends)
        starts = np.clip(lanes[:, LANE_SPENT], np.arange(len(lanes)) * LANE_ROWS, bounds)
        return columns.cooled(np.stack([starts, bounds], 1), np.stack([bounds, ends], 1))

    def tables(self, epoch: Epoch) -> tuple[Any, ...]:
        """Returns what the kernel's `write` and `evict` change."""
        return self.insertions.tables(self.lanes.array, epoch.counters)

    def ranges(self) -> Array:
        """Returns the rows that are still needed."""
        return merged(*np.concatenate([ranges_of(self.table.held()), self.lanes.ranges()]).T)

    def indexes_of(self, epoch: Epoch) -> Array:
        """Returns where in the table an epoch's entries are."""
        span = self.table.between(epoch.first_id, epoch.last_id)
        entries = self.table.array[span.start : span.stop]
        is_own = (entries[:, EPOCH] == epoch.id) & (entries[:, FLAGS] & GONE == 0)
        return span.start + np.flatnonzero(is_own)

    def entries_of(self, epoch: Epoch) -> Array:
        """Returns the epoch's entries. They may be a view, good until the next change."""
        span = self.table.between(epoch.first_id, epoch.last_id)
        if len(span) == epoch.n_trajectories:
            return self.table.array[span.start : span.stop]
        return self.copied_entries([epoch])

    def copied_entries(self, epochs: Sequence[Epoch] | None) -> Array:
        """Returns these epochs' entries, or all, by epoch. Until a change it is the same array."""
        asked = self.version, None if epochs is None else [epoch.id for epoch in epochs]
        if self._listed[0] != asked:
            entries, lo, hi = self.table.array, self.table.lo, self.table.hi
            if epochs is None:
                at = lo + np.flatnonzero(entries[lo:hi, FLAGS] & GONE == 0)
                at = at[entries[at, EPOCH].argsort(kind="stable")]
            else:
                at = np.concatenate([np.zeros(0, np.int64), *map(self.indexes_of, epochs)])
            self._listed = asked, entries.take(at, 0)
        return self._listed[1]

    def trajectories(self, epochs: Sequence[Epoch] | None) -> Trajectories:
        self.readers.add(read := self.view(self.copied_entries(epochs)))
        return read

    def view(self, entries: Array, columns: Columns | None = None) -> Trajectories:
        return Trajectories(columns or self.columns, entries, self.gamma, self.history)
