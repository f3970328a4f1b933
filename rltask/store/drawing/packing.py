"""Sources that build on others, and those whose rows have several positions, end to end."""

from typing import Any, NamedTuple

import numpy as np

from rltask.errors import InvalidData
from rltask.kernel.fallback.positions import clipped
from rltask.kernel.layout import ID, POSITION_COUNT, POSITION_SIZE, ROW, SPAN_FIRST, STEPS
from rltask.store.drawing.index import Index, Placed
from rltask.store.drawing.source import Source
from rltask.store.store import Store
from rltask.values.fields import Array


class Wrapping(Source):
    """Draws from another source. A subclass does more in `place`."""

    def __init__(self, source: Source) -> None:
        self._source, self.index = source, source.index
        for name in ("is_over", "why_not", "get_state", "set_state"):
            setattr(self, name, getattr(source, name))

    def place(
        self, table: Array, generator: np.random.Generator, positions: Array
    ) -> Placed | None:
        self._source.positions = positions
        if placed := self._source.place(table, generator, positions):
            self.positions, self.weights = self._source.positions, self._source.weights
        return placed

    def undo(self, generator: np.random.Generator, n: int) -> None:
        self._source.undo(generator, n)


class Packing(Source):
    """Begins each row with an item of `heads`, and fills it with those of `followers`.

    With no heads, the followers stay whole. Both sources' positions are at most a row wide.
    """

    def __init__(self, store: Store, heads: Source | None, followers: Source) -> None:
        self._store, self._heads, self._followers = store, heads, followers
        self.index, self.why_not = (heads or followers).index, (heads or followers).why_not  # type: ignore[method-assign]

    def is_over(self) -> bool:
        return (self._heads or self._followers).is_over()

    def place(
        self, table: Array, generator: np.random.Generator, positions: Array
    ) -> Placed | None:
        heads, storage = self._heads, self._store.storage
        n, width = len(positions), self.index.query.length
        self._before = generator.bit_generator.state, self._followers.get_state()
        if not (placed := heads.place(table, generator, positions) if heads else (0, 0, False)):
            return None
        try:
            given, is_stale = positions[: n * bool(heads)], placed[-1]
            # As many as it mostly takes. Those that are left over change no odds.
            k = n + 8 + 5 * n * width * storage.n_trajectories // (4 * storage.n_rows + 1)
            self._followers.index.refresh()
            while True:
                given, more = np.empty((len(given) + k, POSITION_SIZE), np.int64), given
                given[:-k] = more
                if not (placed := self._followers.place(table, generator, given[-k:])):
                    self.undo(generator, n)
                    return None
                is_stale, k, laid = is_stale or placed[-1], 2 * k, np.empty_like(given)
                if size := self._store.kernel.pack(given, n, width, not heads, laid):
                    break
            if not heads and self._followers.weights is not None:
                raise InvalidData(
                    "The sampler's draw gave weights, but a row of whole trajectories has no one "
                    "weight. Give none, or pass whole=False."
                )
        except BaseException:
            self.undo(generator, n)
            raise
        self.positions, weights = laid[:size], heads and heads.weights
        self.weights = given[:n, POSITION_COUNT] > 0 if weights is None else weights  # type: ignore[assignment]
        return width, width, is_stale

    def undo(self, generator: np.random.Generator, n: int) -> None:
        if self._heads:
            self._heads.undo(generator, n)
        generator.bit_generator.state, followers = self._before
        self._followers.set_state(followers)

    def get_state(self) -> Any:
        return self._heads and self._heads.get_state(), self._followers.get_state()

    def set_state(self, state: Any) -> None:
        if self._heads:
            self._heads.set_state(state[0])
        self._followers.set_state(state[1])


class Segments(NamedTuple):
    """Stretches of trajectories, in the order in which they lie in rows. Each is int64[m]."""

    ids: Array  # Of their trajectories.
    rows: Array  # Of their first steps.
    steps: Array
    counts: Array  # One more than the steps, if the observation after them takes a position.
    lines: Array  # The batch's row that each lies in.

    def only(self, chosen: Array | slice) -> "Segments":
        return Segments(*(member[chosen] for member in self))


class Laying(Source):
    """A source that works out its rows' segments itself. It defines `segments`."""

    def __init__(self, store: Store, index: Index, width: int) -> None:
        self._store, self.index, self.width = store, index, width

    def segments(self, generator: np.random.Generator, n: int) -> Segments | None:
        """Returns some that are `held`, in at most n rows. None if there is nothing to draw."""
        raise NotImplementedError

    def of_items(self, entries: Array, items: Array | int) -> Segments:
        """Returns a segment from each item to its trajectory's end, each in a row of its own."""
        own, margin = self._store.storage.table.array[entries], self.index.query.rule.margin
        rows = self.index.spans[entries, SPAN_FIRST] + items
        steps = own[:, ROW] + own[:, STEPS] - rows
        return Segments(own[:, ID], rows, steps, steps + margin, np.arange(len(rows)))

    def held(self, segments: Segments) -> Segments:
        """Returns those that have lost nothing, and that the query still chooses."""
        table = self._store.storage.table
        own = table.array[entries := table.find_all(segments.ids)]
        is_there = (entries >= 0) & (self.index.counts_of(entries) > 0)
        # After a load, an ID may be another trajectory's.
        is_there &= segments.rows + segments.steps <= own[:, ROW] + own[:, STEPS]
        return segments.only(is_there & (segments.rows >= self.index.spans[entries, SPAN_FIRST]))

    def place(
        self, table: Array, generator: np.random.Generator, positions: Array
    ) -> Placed | None:
        if (segments := self.segments(generator, n := len(positions))) is None:
            return None
        try:
            (ids, rows, steps, counts, lines), m = segments, len(segments.ids)
            entries = self._store.storage.table.find_all(ids)
            found = np.array([entries, rows - self.index.spans[entries, SPAN_FIRST]])
            self.positions = np.empty((max(m, n), POSITION_SIZE), np.int64)
            placed = self.index.place(table, self.positions, self.padded(found, max(m, n)))
            before, is_first = counts.cumsum() - counts, np.append(True, lines[1:] != lines[:-1])
            lines = is_first.cumsum() - 1
            ats = lines * self.width + before - before[is_first][lines]
            clipped(self.positions[:m], steps, counts, ats, self.width)
            self.weights = np.arange(n) <= lines[-1]
            return placed
        except BaseException:
            self.undo(generator, n)
            raise
