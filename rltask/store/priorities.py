"""Each step's raw priority. A store has these only once it is drawn from or updated by priority."""

import weakref
from typing import NamedTuple, Protocol

import numpy as np

from rltask import checks, fields
from rltask.fields import Array
from rltask.store.atomic import atomically
from rltask.store.layout import FLAGS, GONE, ROW, RUN_COUNT, RUN_ID, RUN_ROW, STEPS
from rltask.store.ledger import expand
from rltask.store.storage import Storage

# A page is 2 ** PAGE_BITS consecutive rows, which get as many consecutive slots.
PAGE_BITS = 8
LARGEST = float(np.finfo(np.float32).max)
_FREE = -1


class Watcher(Protocol):
    def reprice(self, priorities: "Priorities", slots: Array) -> None: ...


class Saved(NamedTuple):
    """All that decides the next draws. That includes which slot each step has."""

    pages: Array
    values: Array
    highest: float
    clock: int


class Priorities:
    """Holds them in slots, which a sum tree can lie over however far apart the lanes are."""

    def __init__(self, saved: Saved | None = None) -> None:
        saved = saved or Saved(np.zeros(0, np.int64), np.zeros(0), 1.0, 0)
        self.pages = saved.pages  # The page that each run of slots is for, or _FREE.
        self.values = saved.values  # By slot.
        self.highest = saved.highest
        self._clock = saved.clock  # Steps with earlier stamps have their slots.
        self.owners = np.zeros(0, np.int64)  # By slot: the index of an entry that may hold it.
        self._sort_pages()
        self._table_generation: object = None
        self.generation = object()  # Replaced whenever a slot changes hands.
        self.watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()

    def saved(self) -> Saved:
        return Saved(self.pages.copy(), self.values.copy(), self.highest, self._clock)

    def _sort_pages(self) -> None:
        order = np.argsort(self.pages, kind="stable")
        self._sorted = np.append(self.pages[order], 2**62), np.append(order, 0)

    def slots_of(self, rows: Array) -> Array:
        """Returns each row's slot, or -1."""
        pages, places = self._sorted
        wanted = rows >> PAGE_BITS
        at = pages.searchsorted(wanted)
        slots = rows + ((places[at] - wanted) << PAGE_BITS)
        return np.where((pages[at] == wanted) & (rows > 0), slots, -1)

    def rows_of(self, slots: Array) -> Array:
        return np.asarray((self.pages[slots >> PAGE_BITS] << PAGE_BITS) + slots % 2**PAGE_BITS)

    def catch_up(self, storage: Storage) -> None:
        """Gives new steps the highest priority. That has not changed since they arrived."""
        table, clock = storage.table, storage.arrivals.clock
        runs = table.array[:0, :4]
        if self._clock < clock:
            runs = storage.arrivals.between(self._clock, clock)
            rows = expand(runs[:, RUN_ROW], runs[:, RUN_COUNT])
            slots = self.slots_of(rows)
            if (slots < 0).any():
                self._take_pages(storage, np.unique(rows[slots < 0] >> PAGE_BITS))
                slots = self.slots_of(rows)
            self.values[slots] = self.highest
        if table.generation is not self._table_generation:
            self._table_generation, self.generation = None, object()
            self.owners = np.zeros(len(self.values), np.int64)
            runs = storage.arrivals.held()
            slots = self.slots_of(expand(runs[:, RUN_ROW], runs[:, RUN_COUNT]))
        if len(runs):
            self.owners[slots] = np.repeat(table.find_all(runs[:, RUN_ID]), runs[:, RUN_COUNT])
        self._clock, self._table_generation = clock, table.generation

    def _take_pages(self, storage: Storage, new: Array) -> None:
        pages, values = self.pages.copy(), self.values
        if np.count_nonzero(pages == _FREE) < len(new):
            # The samplers then start afresh, so this leaves enough room for it to be rare.
            self._table_generation = None
            entries = storage.table.held()
            first, last = entries[:, ROW] >> PAGE_BITS, entries[:, [ROW, STEPS]].sum(1) >> PAGE_BITS
            pages[~np.isin(pages, expand(first, last - first + 1))] = _FREE
            needed = np.count_nonzero(pages != _FREE) + len(new)
            if (more := needed + needed // 8 + 4 - len(pages)) > 0:
                pages = np.append(pages, np.full(more, _FREE))
                values = np.append(values, np.zeros(more << PAGE_BITS))
        pages[np.flatnonzero(pages == _FREE)[: len(new)]] = new

        def commit() -> None:
            self.pages, self.values = pages, values
            self._sort_pages()

        atomically(commit)

    def update(self, storage: Storage, rows: Array, values: Array) -> None:
        """Sets the priorities of the steps that are held. A repeated row takes its last value."""
        self.catch_up(storage)
        if not len(self.values):
            return
        slots = self.slots_of(rows)
        entries = storage.table.array[self.owners[slots]]
        offsets = rows - entries[:, ROW]
        is_held = (slots >= 0) & (offsets >= 0) & (offsets < entries[:, STEPS])
        is_held &= entries[:, FLAGS] & GONE == 0
        slots, values = slots[is_held], values[is_held]

        def commit() -> None:
            self.values[slots] = values  # NumPy documents that the last value is the one kept.
            self.highest = float(self.values[slots].max(initial=self.highest))
            for watcher in self.watchers:
                watcher.reprice(self, slots)

        atomically(commit)


def checked(priorities: object, rows: Array) -> Array:
    """Returns the priorities that a user gave for these rows, as float64."""
    array = fields.as_array(priorities, "priorities")
    if array.dtype.kind == "c" or array.shape not in (rows.shape, ()):
        remedy = (
            f"that is {array.dtype}{list(array.shape)}, and keys of shape {[*rows.shape, 2]} "
            f"need real numbers of shape {list(rows.shape)}. For slices, pass keys[:, 0]."
        )
        raise checks.refuse("priorities", priorities, remedy)
    values = array.astype(np.float64) if array.ndim else np.full(rows.shape, array, np.float64)
    is_valid = (values >= 0) & (values <= LARGEST)
    if not is_valid.all():
        at = np.unravel_index(np.argmin(is_valid), values.shape)
        name = f"priorities{[int(i) for i in at] or ''}"
        remedy = "a priority must be 0 or more, and finite in float32. None was changed."
        raise checks.refuse(name, float(values[at]), remedy)
    return values


def restored(saved: Saved, storage: Storage) -> Priorities:
    """Returns loaded priorities. Raises ValueError unless they fit the storage."""
    pages, values, highest, clock = saved
    priorities = Priorities(saved)
    runs = storage.arrivals.between(0, checks.integer("clock", clock, 0, storage.arrivals.clock))
    if not (
        (pages.dtype.name, values.dtype.name, pages.ndim) == ("int64", "float64", 1)
        and values.shape == (len(pages) << PAGE_BITS,)
        and 0 <= values.min(initial=0) <= values.max(initial=0) <= highest <= LARGEST
        and (priorities.slots_of(expand(runs[:, RUN_ROW], runs[:, RUN_COUNT])) >= 0).all()
    ):
        raise ValueError("its priorities do not fit its steps")
    return priorities
