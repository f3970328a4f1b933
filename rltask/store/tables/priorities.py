"""Each step's raw priority. A store has these only once it is drawn from or updated by priority."""

import bisect
import operator
import weakref
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy import ascontiguousarray, ndarray

from rltask.errors import InvalidArgument
from rltask.kernel import threads
from rltask.kernel.fallback.priorities import FREE, Slots, insert, slots_of
from rltask.kernel.layout import ID, ROW, RUN_COUNT, RUN_ROW, SLOT, STEPS, Count
from rltask.store import changes
from rltask.store.snapshots import Snapshot
from rltask.store.storage import Storage
from rltask.store.tables import insertions
from rltask.system import memory
from rltask.system.atomic import at_once, setting
from rltask.values import checks, fields
from rltask.values import keys as row_keys
from rltask.values.fields import Array, expand

# A page is 2 ** PAGE_BITS consecutive rows, which get as many consecutive slots. Each lane leaves
# about one unused. Loaded priorities keep the size that theirs have.
PAGE_BITS = 5
LARGEST = float(np.finfo(np.float32).max)
_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
_CLOCK = int(Count.CLOCK)


class Saved(NamedTuple):
    """Priorities as a save has them: all that decides the next draws, each step's slot too."""

    pages: Array
    values: Array
    bound: float  # No value is higher.
    clock: int


class Priorities:
    """Each step's priority, in a dense array of slots that a sum tree can lie over."""

    pages: Array  # The page that each run of slots is for, or FREE.
    values: Array
    for_kernel: Slots
    _taken: int  # No page before this one is free.

    def __init__(self, saved: Saved | None = None) -> None:
        saved = saved or Saved(np.zeros(0, np.int64), np.zeros(0), 1.0, 0)
        n = len(saved.pages)
        self._bits = (len(saved.values) // n).bit_length() - 1 if n else PAGE_BITS
        self._bounds = np.zeros(0)  # The kernel finds the highest priority by these.
        # By index, what an update keeps current. It is emptied whenever a slot changes hands.
        self._watchers: dict[weakref.ref[Any], Any] = {}
        self._hold(saved.pages.copy(), _slots(saved.values, len(saved.values)))
        self._clock = saved.clock  # Steps with lower sequence numbers have their slots.
        self._generation: object = None
        self._threads = threads()
        self.changes = changes.Changes()  # Only the updates. New steps are told by the clock.

    def _hold(self, pages: Array, slots: Array) -> None:
        cells, used = np.full(4 * len(pages) + 2, -1, np.int32), np.flatnonzero(pages != FREE)
        insert(cells, pages[used], used)
        views = {"pages": pages, "values": slots["value"]}
        if len(self._bounds) != 2 * len(pages):
            views["_bounds"] = np.full(2 * len(pages), slots["value"].max(initial=0))
        self._drop_watchers()
        at_once(setting(self, **views, for_kernel=(self._bits, pages, slots, cells), _taken=0))

    def watch(self, index: Any) -> None:
        """Has updates reach the sum tree of an index's `handle`, while `is_watched_by` says so."""
        self._watchers[weakref.ref(index, self._watchers.pop)] = index.handle

    def _drop_watchers(self) -> None:
        dropped = [*self._watchers]
        self._watchers.clear()
        for index in filter(None, map(operator.call, dropped)):
            index.handle = None  # Or an idle one would keep the old slots in memory.

    def is_watched_by(self, index: object) -> bool:
        return weakref.ref(index) in self._watchers

    def saved(self) -> Saved:
        values = self.values.copy()
        return Saved(self.pages.copy(), values, float(values.max(initial=0)), self._clock)

    def mark(self) -> changes.Mark:
        return self.changes.mark(None, (self.pages.copy(), self._clock))

    def slots_of(self, rows: Array) -> Array:
        """Returns each row's slot, or -1."""
        bits, pages, _, cells = self.for_kernel
        return slots_of(bits, pages, cells, rows)

    def highest(self, kernel: ModuleType, storage: Storage) -> float:
        """Returns the highest priority that a held step has, or 0. New steps have none yet."""
        return self._highest(kernel, storage, self._new_runs(storage))

    def catch_up(self, kernel: ModuleType, storage: Storage, elsewhere: float = 0.0) -> None:
        """Gives new steps the highest priority that is held here or `elsewhere`, or else 1."""
        clock = storage.counters[_CLOCK]
        if clock != self._clock or storage.table.generation is not self._generation:
            runs = self._new_runs(storage)
            value = max(self._highest(kernel, storage, runs), elsewhere) or 1.0
            self._enrol(kernel, storage, runs, self._clock, value)
            self._clock = clock

    def _new_runs(self, storage: Storage) -> Array:
        return storage.insertions.reaching(self._clock) if self._clock else _all_runs(storage)

    def _highest(self, kernel: ModuleType, storage: Storage, new_runs: Array) -> float:
        table = storage.table
        self._enrol(kernel, storage, new_runs, self._clock, 0.0)
        if table.generation is not self._generation:
            self._drop_watchers()
            self.for_kernel[2]["owner"] = 0
            self._enrol(kernel, storage, _all_runs(storage), 0, -1.0)
            self._generation = table.generation
        return float(kernel.highest(self.for_kernel, self._bounds, table.array))

    def _enrol(
        self, kernel: ModuleType, storage: Storage, runs: Array, since: int, value: float
    ) -> None:
        steps = storage.table.array[: storage.table.hi], runs, since, value
        while (taken := kernel.enrol(self.for_kernel, self._bounds, *steps, self._taken)) is None:
            self._make_room(storage)
        self._taken = taken

    def _make_room(self, storage: Storage) -> None:
        """Frees the pages that no step is on. Samplers then start afresh, so it leaves spares."""
        entries, (bits, pages, slots, _) = storage.table.held(), self.for_kernel
        first, last = entries[:, ROW] >> bits, entries[:, [ROW, STEPS]].sum(1) >> bits
        needed = np.unique(expand(first, last - first + 1))
        is_needed = np.isin(pages, needed)
        for view in self.changes.watching():  # New steps will get these slots.
            freed = np.flatnonzero(~is_needed & (pages != FREE))
            view.keep_rows(expand(pages[freed] << bits, np.full(len(freed), 1 << bits)))
        pages = np.where(is_needed, pages, FREE)
        if (more := len(needed) + len(needed) // 8 + 16 - len(pages)) > 0:
            pages = np.append(pages, np.full(more, FREE))
            slots = _slots(self.values, len(pages) << bits)
            self._generation = None
        self._hold(pages, slots)

    def update(self, kernel: ModuleType, storage: Storage, keys: Array, given: Array) -> None:
        """Sets the priorities of the steps that are held. A repeated key takes its last value."""
        self.catch_up(kernel, storage)
        table = storage.table.array
        (log := self.changes).pending = keys
        if log.log:
            log.note(keys, 2 * len(self.values))
        own = self.for_kernel, self._bounds, table, keys, given, self._watchers, self._threads
        try:
            is_valid = kernel.prioritize(*own)
        except BaseException:  # The fallback can be interrupted half way.
            kernel.prioritize(*own)
            raise
        log.pending = None
        if not is_valid:
            raise _invalid(given)


class FrozenPriorities(changes.Frozen):
    """The priorities at a snapshot's moment, in two columns: the pages, and the slots' values."""

    examples = np.zeros(0, np.int64), np.zeros(0)

    def __init__(self, live: Priorities, snapshot: Snapshot) -> None:
        mark, (self._bits, _, _, cells) = live.mark(), live.for_kernel
        pages, self._clock = mark.state
        self._runs, self._cells = snapshot.runs, cells.copy()
        self._columns = pages, live.values
        self.description = {"pages": len(pages), "page_rows": 1 << self._bits, "clock": self._clock}
        super().__init__(mark)

    def held(self, column: int) -> Array:
        return np.array([[0, len(self._columns[column])]], np.int64)

    def read(self, column: int, ranges: Array) -> Array:
        return np.asarray(self._columns[column][changes.indexes_of(ranges)])

    def _slots_of(self, rows: Array) -> Array:
        slots = slots_of(self._bits, self._columns[0], self._cells, rows)
        return np.asarray(slots[slots >= 0])

    def keep_rows(self, rows: Array) -> None:
        self.keep(1, self._slots_of(rows))

    def _differing(self, rows: Array, state: Any) -> list[Array]:
        (before, clock), pages = state, self._columns[0]
        before = np.append(before, np.full(len(pages) - len(before), FREE))
        first = max(bisect.bisect_right(self._runs.seq, clock) - 1, 0)
        runs = np.stack([own[first:] for own in self._runs], axis=1)
        runs = insertions.clipped(runs, clock, self._clock)
        slots = self._slots_of(np.append(rows, expand(runs[:, RUN_ROW], runs[:, RUN_COUNT])))
        return [changes.ranges_of(np.flatnonzero(pages != before)), changes.ranges_of(slots)]


def _all_runs(storage: Storage) -> Array:
    """Returns a run for each held trajectory, with a sequence number of 0."""
    return np.ascontiguousarray(storage.table.held()[:, [ID, ROW, STEPS, ID]] * [1, 1, 1, 0])


def _slots(values: Array, n: int) -> Array:
    slots = memory.zeros(n * np.dtype(SLOT).itemsize).view(SLOT)
    slots["value"][: len(values)] = values
    return slots


def checked(keys: Any, priorities: Any) -> tuple[Array, Array]:
    """Returns what a user gave as contiguous uint32[..., 2], and floats of its leading shape."""
    own = keys if type(keys) is ndarray else fields.as_array(keys, "keys")
    values = (
        priorities if type(priorities) is ndarray else fields.as_array(priorities, "priorities")
    )
    if own.dtype is row_keys.DTYPE and values.dtype in _FLOATS and own.shape == (*values.shape, 2):
        return ascontiguousarray(own), ascontiguousarray(values)
    rows, array = row_keys.checked(keys), fields.as_array(values, "priorities")
    if array.dtype.kind == "c" or array.shape not in (rows.shape, ()):
        remedy = (
            f"that is {array.dtype}{list(array.shape)}, and keys of shape {[*rows.shape, 2]} "
            f"need real numbers of shape {list(rows.shape)}. "
            "For slices, pass keys[:, 0], or keys[:, burn_in] if they have one."
        )
        raise checks.refuse("priorities", priorities, remedy)
    return rows.ravel().view(row_keys.DTYPE), np.full(rows.shape, array, np.float64)


def check_range(values: Array) -> None:
    if not ((values >= 0) & (values <= LARGEST)).all():
        raise _invalid(values)


def _invalid(values: Array) -> InvalidArgument:
    at = np.unravel_index(np.argmin((values >= 0) & (values <= LARGEST)), values.shape)
    remedy = "a priority must be 0 or more, and finite in float32. None was changed."
    return checks.refuse(f"priorities{[int(i) for i in at] or ''}", float(values[at]), remedy)


def restored(loaded: changes.Loaded, storage: Storage) -> Priorities:
    """Returns loaded priorities. Raises ValueError unless they fit the storage."""
    n, size, clock = (loaded.description[name] for name in ("pages", "page_rows", "clock"))
    runs = storage.insertions.between(
        0, checks.integer("clock", clock, 0, storage.insertions.clock)
    )
    memory.check_room(32 * checks.integer("pages", n, 0) * checks.integer("page_rows", size))
    pages, values = columns = np.full(n, FREE, np.int64), np.zeros(n * size)

    def put(column: int, ranges: Array, given: Array) -> None:
        if ranges.max(initial=0) > len(columns[column]):
            raise ValueError("its priorities lie beyond their slots")
        columns[column][changes.indexes_of(ranges)] = given

    loaded.read(FrozenPriorities.examples, put)
    if (
        size in [1 << bits for bits in range(13)]
        and 0 <= values.min(initial=0) <= values.max(initial=0) <= LARGEST
        and len(np.unique(used := pages[pages != FREE])) == len(used)
    ):
        priorities, runs = Priorities(Saved(pages, values, 0, clock)), runs[runs[:, RUN_COUNT] > 0]
        rows = runs[:, RUN_ROW]
        firsts, lasts = rows // size, (rows + runs[:, RUN_COUNT] - 1) // size
        if np.isin(expand(firsts, lasts - firsts + 1), used).all():
            return priorities
    raise ValueError("its priorities do not fit its steps")


def checked_priorities(keys: Any, priorities: Any) -> tuple[Array, Array]:
    """As `checked`, with their range too, which otherwise the kernel checks."""
    keys, values = checked(keys, priorities)
    check_range(values)
    return keys, values
