"""Values that change in place, as priorities and annotations do: how a save gets what is new.

`Changes` logs the rows that are written to. A `Frozen` shows the values as they were at one moment,
without a copy: until it is released, each write first hands it the old values.
"""

import abc
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rltask.store.tables.table import merged
from rltask.values.fields import Array, expand

NO_RANGES = np.zeros((0, 2), np.int64)
SHORTEST_LOG = 64 << 10  # In bytes.


class Mark(NamedTuple):
    """A moment in the history of some values, from which a later one can tell what has changed."""

    changes: "Changes"
    position: int  # In the log.
    form: Any  # If this differs, all has changed.
    state: Any  # Whatever else their `Frozen` compares.


class Loaded(NamedTuple):
    """Saved values, with the `description` of their `Frozen`."""

    description: dict[str, Any]
    # Given the columns' examples, it calls a function with a column, ranges and values, in turn.
    read: Callable[[Sequence[Array], Callable[[int, Array, Array], Any]], None]


class Changes:
    """The rows that were lately written to. It logs none until it has been asked for a mark.

    A writer sets `pending` to its rows, calls `note` if there is a `log`, writes, and clears
    `pending`. So a signal handler that saves in between knows of them too.
    """

    def __init__(self) -> None:
        self.pending: Array | None = None
        self.log: tuple[int, bytearray] | None = None  # The position of its start, and int64 rows.
        self.views: set[weakref.ref[Frozen]] = set()

    def note(self, rows: Array, room: float) -> None:
        """Logs contiguous rows or keys. Beyond `room` bytes, it forgets the older half."""
        start, data = self.log  # type: ignore[misc]
        if len(data) > room + SHORTEST_LOG:
            half = len(data) // 16 * 8
            self.log = _, data = start + half, data[half:]
        data.extend(rows)
        if self.views:
            for view in self.watching():
                view.keep_rows(np.frombuffer(rows.tobytes(), np.int64))

    def watching(self) -> list["Frozen"]:
        return [view for reference in self.views.copy() if (view := reference())]

    def mark(self, form: Any, state: Any) -> Mark:
        start, data = self.log = self.log or (0, bytearray())
        return Mark(self, start + len(data), form, state)


class Frozen(abc.ABC):
    """Some columns of values at one moment. Make it under the store's lock, and read it without.

    `read` gives the values as they are by then. Those of `kept`, asked afterwards, override them.
    Ranges are int64[n, 2], in order.
    """

    examples: Sequence[Array]  # Each column's dtype and shape, with no rows.
    description: dict[str, Any]  # What else it takes to restore them, in built-in types.

    def __init__(self, mark: Mark) -> None:
        self.mark, self._log = mark, mark.changes.log
        self._kept: list[list[tuple[Array, Array]]] = [[] for _ in self.examples]
        self._sizes = [(0, 0)] * len(self.examples)  # Of those, and when they last had no repeats.
        mark.changes.views.add(weakref.ref(self, mark.changes.views.discard))
        if (pending := mark.changes.pending) is not None:
            mark.changes.note(pending, np.inf)

    @abc.abstractmethod
    def held(self, column: int) -> Array:
        """Returns the ranges that have values."""

    @abc.abstractmethod
    def read(self, column: int, ranges: Array) -> Array:
        """Returns a copy of the values in some ranges."""

    @abc.abstractmethod
    def keep_rows(self, rows: Array) -> None:
        """Calls `keep` for the values of the steps on these rows."""

    @abc.abstractmethod
    def _differing(self, rows: Array, state: Any) -> list[Array]:
        """Returns what `changed` does, given the logged rows and the earlier mark's state."""

    def blank(self, column: int, since: Mark | None) -> Array:
        """Returns the held ranges that a load of the values at a mark, or of none, leaves zero."""
        return NO_RANGES

    def changed(self, since: Mark) -> list[Array] | None:
        """Returns each column's ranges that may differ, besides the blank ones. None is all."""
        (start, data), mark = self._log, self.mark  # type: ignore[misc]
        is_alike = since.changes is mark.changes and since.form == mark.form
        if not (is_alike and start <= since.position <= mark.position):
            return None
        rows = np.frombuffer(data[since.position - start : mark.position - start], np.int64)
        return self._differing(rows, since.state)

    def keep(self, column: int, indexes: Array) -> None:
        """Copies values that are about to change. Of two copies, the first counts."""
        indexes, (size, distinct) = np.unique(indexes), self._sizes[column]
        self._kept[column].append((indexes, self.read(column, ranges_of(indexes))))
        if (size := size + len(indexes)) > 2 * distinct + SHORTEST_LOG:
            self._kept[column] = [own := self.kept(column)]
            size = distinct = len(own[0])
        self._sizes[column] = size, distinct

    def kept(self, column: int) -> tuple[Array, Array]:
        """Returns the indexes that have been written to since, in order, and their old values."""
        nothing = np.zeros(0, np.int64), self.examples[column]
        indexes, values = map(np.concatenate, zip(nothing, *self._kept[column], strict=True))
        indexes, firsts = np.unique(indexes, return_index=True)
        return indexes, values[firsts]

    def release(self) -> None:
        """Frees writers of it. It is of no use afterwards."""
        self.mark.changes.views.discard(weakref.ref(self))
        self._log = None


def ranges_of(indexes: Array) -> Array:
    return merged(indexes, indexes + 1)


def indexes_of(ranges: Array) -> Array:
    return expand(ranges[:, 0], ranges[:, 1] - ranges[:, 0])


def united(*ranges: Array) -> Array:
    return merged(*np.concatenate(ranges).T)


def shared(ranges: Array, others: Array) -> Array:
    """Returns the ranges that both have."""
    firsts = ranges[:, 1].searchsorted(others[:, 0], "right")
    counts = np.maximum(ranges[:, 0].searchsorted(others[:, 1]) - firsts, 0)
    bounds = others.repeat(counts, axis=0)
    both = ranges[expand(firsts, counts)].clip(bounds[:, :1], bounds[:, 1:])
    return np.asarray(both[both[:, 0] < both[:, 1]])
