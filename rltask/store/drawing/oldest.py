"""A queue's index: the slices that were completed first. It reads the insertion log just once."""

import numpy as np

from rltask.kernel.layout import FLAGS, GONE, ID, LIVE, ROW, SPAN_FIRST, STEPS
from rltask.store import removal
from rltask.store.drawing.steps import Steps
from rltask.store.storage import Storage
from rltask.store.store import Store
from rltask.values.fields import Array, expand

# An end, int64[3], is a step with which a slice or a trajectory ends.
_ENTRY, _STOP, _SEQ = range(3)  # Its entry, the row after it, and its sequence number.


class Oldest(Steps):
    """It lists the ends among the steps that it has read, until they are consumed."""

    found: Array
    _state: object = None  # While the store's stays the same, the lists hold.

    def _start(self, store: Store) -> None:
        self._state, self._read_to = None, 0  # The sequence number of the next step to read.
        self._ends = np.zeros((3, 0), np.int64)  # Oldest first.
        # For each entry, the last step read, unless that is an end. It becomes one if the episode
        # is then truncated or cut.
        self._latest = np.zeros((3, len(self.spans)), np.int64)

    def _weigh(self, store: Store, where: Array) -> None:
        table = store.storage.table.array
        at = where[table[where, FLAGS] & (LIVE | GONE) == 0]
        at = at[self._latest[_STOP, at] == table[at, ROW] + table[at, STEPS]]
        if len(at):
            ends = np.hstack([self._ends, self._latest[:, np.unique(at)]])
            self._ends, self._latest[_STOP, at] = ends[:, ends[_SEQ].argsort()], 0
        super()._weigh(store, where)

    def find(self, n: int, takes_open_ends: bool) -> bool:
        """Puts up to n slices into `found`, and says whether there are so many."""
        self.refresh()
        storage, length = (store := self._store()).storage, self.query.length
        self._takes_open_ends = takes_open_ends
        if self._state != (state := self._state_of(storage)):
            self._start(store)
        self._state, reach = None, 4 * n * length  # If this is interrupted, the next starts anew.
        while True:
            # One below 0 only leaves: it has no steps, or lacks the frames for a stack.
            items = self._ends[_STOP] - 1 - self.spans[self._ends[_ENTRY], SPAN_FIRST]
            slices = np.flatnonzero(items >= 0)[:n]
            if len(slices) == n or self._read_to == storage.insertions.clock:
                break
            self._read_on(storage, reach)
            reach *= 2
        self._taken = self._ends[:, : slices[-1] + 1] if len(slices) == n else self._ends
        self.found = np.array([self._ends[_ENTRY, slices], items[slices] // length * length])
        self._state = state
        return len(slices) == n

    def _state_of(self, storage: Storage) -> object:
        """Returns a value that changes when steps leave, which may move where slices begin."""
        return storage.insertions.clock - storage.n_steps, self._takes_open_ends

    def _read_on(self, storage: Storage, n: int) -> None:
        """Reads the next n steps of the log. A trajectory of no steps is an end by itself."""
        log, table, length = storage.insertions, storage.table.array, self.query.length
        ids, rows, counts, seqs = log.between(self._read_to, log.clock, n).T
        entries, sizes = storage.table.find_all(ids), np.maximum(counts, 1)
        own, firsts = table.take(entries, 0), self.spans[entries, SPAN_FIRST]
        is_last = rows + counts == own[:, ROW] + own[:, STEPS]
        is_last &= self._takes_open_ends | (own[:, FLAGS] & LIVE == 0)
        # The whole slices of each one's trajectory that end before a run, and by its own end.
        before, after = (np.maximum(row - firsts, 0) // length for row in (rows, rows + counts))
        is_whole = (after > before) & (firsts + after * length == rows + counts)
        n_ends = after - before + (is_last & ~is_whole)
        at = np.repeat(np.arange(len(ids)), n_ends)
        stops = np.minimum(firsts[at] + expand(before + 1, n_ends) * length, (rows + counts)[at])
        ends = np.array([entries[at], stops, seqs[at] + np.maximum(stops - 1 - rows[at], 0)])
        self._ends = np.hstack([self._ends, ends])
        self._latest[_ENTRY, entries] = entries
        np.maximum.at(self._latest[_SEQ], entries, seqs + sizes - 1)
        is_latest = self._latest[_SEQ, entries] == seqs + sizes - 1
        stops = (rows + counts) * ~(is_last | is_whole)
        self._latest[_STOP, entries[is_latest]] = stops[is_latest]
        self._read_to = int(seqs[-1] + sizes[-1]) if counts.sum() == n else log.clock

    def identity(self) -> object:
        """Returns a value that is the same only for the same steps of the same store."""
        storage, (at, stops, _) = self._store().storage, self._taken
        return storage.token, storage.table.array[at][:, [ID, ROW]].tolist(), stops.tolist()

    def consume(self) -> None:
        """Removes the steps that it has found."""
        storage, (at, stops, seqs), self._state = self._store().storage, self._taken, None
        removal.consume(storage, at, stops, int(seqs[-1]))
        self._ends = self._ends[:, len(at) :]
        self._state = self._state_of(storage)
