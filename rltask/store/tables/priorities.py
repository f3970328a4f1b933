"""Each step's raw priority. A store has these only once it is drawn from or updated by priority."""

import weakref
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import numpy as np

from rltask.errors import InvalidArgument
from rltask.kernel.fallback.priorities import slots_of
from rltask.kernel.layout import ROW, RUN_COUNT, RUN_ROW, SLOT, STEPS, Count
from rltask.store.finishing import atomically
from rltask.store.storage import Storage
from rltask.system import memory
from rltask.system.atomic import at_once, setting
from rltask.values import checks, fields
from rltask.values import keys as row_keys
from rltask.values.fields import Array, expand

# A page is 2 ** PAGE_BITS consecutive rows, which get as many consecutive slots.
PAGE_BITS = 8
LARGEST = float(np.finfo(np.float32).max)
_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
_FREE, _CLOCK = -1, int(Count.CLOCK)


class Watcher(Protocol):
    def reprice(self, priorities: "Priorities", slots: Array, values: Array) -> None: ...


class Saved(NamedTuple):
    """Priorities as a save has them: all that decides the next draws, each step's slot too."""

    pages: Array
    values: Array
    bound: float  # No value is higher.
    clock: int


class Priorities:
    """Each step's priority, in a dense array of slots that a sum tree can lie over."""

    pages: Array  # The page that each run of slots is for, or _FREE.
    values: Array
    owners: Array
    for_kernel: tuple[int, Array, Array]
    _order: Array  # The pages sorted, and where each is.

    def __init__(self, saved: Saved | None = None) -> None:
        saved = saved or Saved(np.zeros(0, np.int64), np.zeros(0), 1.0, 0)
        self._bounds = np.zeros(0)  # The kernel finds the highest priority by these.
        self._hold(saved.pages, _slots(saved.values, len(saved.values)))
        self._clock = saved.clock  # Steps with lower sequence numbers have their slots.
        self._table_generation: object = None
        self.generation = object()  # Replaced whenever a slot changes hands.
        self.watchers: list[weakref.ref[Watcher]] = []

    def _hold(self, pages: Array, slots: Array) -> None:
        at = np.argsort(pages, kind="stable")[np.count_nonzero(pages == _FREE) :]
        order = np.stack([np.append(pages[at], 2**62), np.append(at, -1)])
        views = {"pages": pages, "values": slots["value"], "owners": slots["owner"]}
        if len(self._bounds) != 2 * len(pages):
            views["_bounds"] = np.full(2 * len(pages), slots["value"].max(initial=0))
        at_once(setting(self, **views, for_kernel=(PAGE_BITS, pages, slots), _order=order))

    def watch(self, watcher: Watcher) -> None:
        others = [other for other in self.watchers if other() not in (None, watcher)]
        self.watchers = [*others, weakref.ref(watcher)]

    def saved(self, copy: bool = True) -> Saved:
        values = self.values.copy() if copy else self.values
        return Saved(self.pages.copy(), values, float(values.max(initial=0)), self._clock)

    def slots_of(self, rows: Array) -> Array:
        """Returns each row's slot, or -1."""
        return slots_of(PAGE_BITS, self._order, rows)

    def moved(self, kernel: ModuleType, old: Array, new: Array) -> Array:
        """Returns the slots of the rows that have joined some spans, or left them."""
        return kernel.moved(*self.for_kernel, self._order, old, new)  # type: ignore[no-any-return]

    def highest(self, kernel: ModuleType, storage: Storage) -> float:
        """Returns the highest priority that a held step has, or 0. New steps have none yet."""
        table, clock = storage.table, storage.counters[_CLOCK]
        if not self._enrol(kernel, storage, self._clock, 0.0):
            runs = storage.insertions.between(self._clock, clock)
            rows = expand(runs[:, RUN_ROW], runs[:, RUN_COUNT])
            self._take_pages(storage, np.unique(rows[self.slots_of(rows) < 0] >> PAGE_BITS))
            self._enrol(kernel, storage, self._clock, 0.0)
        if table.generation is not self._table_generation:
            self._table_generation, self.generation = None, object()
            self.owners[:] = 0
            self._enrol(kernel, storage, 0, -1.0)
            self._table_generation = table.generation
        return float(kernel.highest(*self.for_kernel, self._bounds, table.array))

    def catch_up(self, kernel: ModuleType, storage: Storage, elsewhere: float = 0.0) -> None:
        """Gives new steps the highest priority that is held here or `elsewhere`, or else 1."""
        clock = storage.counters[_CLOCK]
        if clock != self._clock or storage.table.generation is not self._table_generation:
            value = max(self.highest(kernel, storage), elsewhere) or 1.0
            self._enrol(kernel, storage, self._clock, value)
            self._clock = clock

    def _enrol(self, kernel: ModuleType, storage: Storage, since: int, value: float) -> Any:
        entries, runs = storage.table.array[: storage.table.hi], storage.insertions.reaching(since)
        return kernel.enrol(
            *self.for_kernel, self._bounds, self._order, entries, runs, since, value
        )

    def _take_pages(self, storage: Storage, new: Array) -> None:
        pages, slots = self.pages.copy(), self.for_kernel[2]
        if np.count_nonzero(pages == _FREE) < len(new):
            # The samplers then start afresh, so this leaves enough room for it to be rare.
            self._table_generation = None
            entries = storage.table.held()
            first, last = entries[:, ROW] >> PAGE_BITS, entries[:, [ROW, STEPS]].sum(1) >> PAGE_BITS
            pages[~np.isin(pages, expand(first, last - first + 1))] = _FREE
            needed = np.count_nonzero(pages != _FREE) + len(new)
            if (more := needed + needed // 8 + 4 - len(pages)) > 0:
                pages = np.append(pages, np.full(more, _FREE))
                slots = _slots(self.values, len(pages) << PAGE_BITS)
        pages[np.flatnonzero(pages == _FREE)[: len(new)]] = new
        self._hold(pages, slots)

    def update(self, kernel: ModuleType, storage: Storage, keys: Array, given: Array) -> None:
        """Sets the priorities of the steps that are held. A repeated key takes its last value."""
        self.catch_up(kernel, storage)
        slots, values = np.empty(given.size, np.int64), np.empty(given.size)

        def commit() -> None:
            own = *self.for_kernel, self._bounds, self._order, storage.table.array
            if (n := kernel.prioritize(*own, keys, given, slots, values)) is None:
                raise _invalid(given)
            for reference in self.watchers:
                if watcher := reference():
                    watcher.reprice(self, slots[:n], values[:n])

        atomically(commit)


def _slots(values: Array, n: int) -> Array:
    slots = memory.zeros(n * np.dtype(SLOT).itemsize).view(SLOT)
    slots["value"][: len(values)] = values
    return slots


def checked(keys: Any, priorities: Any) -> tuple[Array, Array]:
    """Returns what a user gave as contiguous uint32[..., 2], and floats of its leading shape."""
    if (
        type(keys) is type(priorities) is np.ndarray
        and keys.dtype is row_keys.DTYPE
        and priorities.dtype in _FLOATS
        and keys.shape == (*priorities.shape, 2)
        and keys.flags.carray
        and priorities.flags.carray
    ):
        return keys, priorities
    rows, array = row_keys.checked(keys), fields.as_array(priorities, "priorities")
    if array.dtype.kind == "c" or array.shape not in (rows.shape, ()):
        remedy = (
            f"that is {array.dtype}{list(array.shape)}, and keys of shape {[*rows.shape, 2]} "
            f"need real numbers of shape {list(rows.shape)}. For slices, pass keys[:, 0]."
        )
        raise checks.refuse("priorities", priorities, remedy)
    values = np.empty(rows.shape)
    values[...] = array
    return rows.ravel().view(row_keys.DTYPE), values


def check_range(values: Array) -> None:
    if not ((values >= 0) & (values <= LARGEST)).all():
        raise _invalid(values)


def _invalid(values: Array) -> InvalidArgument:
    at = np.unravel_index(np.argmin((values >= 0) & (values <= LARGEST)), values.shape)
    remedy = "a priority must be 0 or more, and finite in float32. None was changed."
    return checks.refuse(f"priorities{[int(i) for i in at] or ''}", float(values[at]), remedy)


def restored(saved: Saved, storage: Storage) -> Priorities:
    """Returns loaded priorities. Raises ValueError unless they fit the storage."""
    pages, values, _, clock = saved
    if values.ndim != 1:
        raise ValueError("its priorities are not one list")
    priorities = Priorities(saved)
    runs = storage.insertions.between(
        0, checks.integer("clock", clock, 0, storage.insertions.clock)
    )
    if not (
        (pages.dtype.name, values.dtype.name, pages.ndim) == ("int64", "float64", 1)
        and values.shape == (len(pages) << PAGE_BITS,)
        and 0 <= values.min(initial=0) <= values.max(initial=0) <= LARGEST
        and (priorities.slots_of(expand(runs[:, RUN_ROW], runs[:, RUN_COUNT])) >= 0).all()
    ):
        raise ValueError("its priorities do not fit its steps")
    return priorities


def checked_for_shards(keys: Any, priorities: Any) -> tuple[Array, Array]:
    """As `checked`, with their range too, which otherwise the kernel checks."""
    keys, values = checked(keys, priorities)
    check_range(values)
    return keys, values
