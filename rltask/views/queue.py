"""The queue: slices, first in and first out, between actor threads and a learner."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rltask.episodes import stacks
from rltask.errors import InvalidArgument
from rltask.store import Laying, Oldest, Query, Reader, Recipe, Segments, Source, Store
from rltask.system import ahead
from rltask.values import checks
from rltask.values.fields import Array
from rltask.views import batches
from rltask.views.batches import PackedBatch, SliceBatch
from rltask.views.streams import Stream


def _check_is_used() -> None:
    if ahead.thread.is_asked:
        raise InvalidArgument(
            "prefetch is drawing from a queue through another iterator, so the steps that it "
            "draws ahead would be lost when it closes or the store is saved. Give it the "
            "queue itself, and change the batches after it."
        )


class Offer(NamedTuple):
    """A queue's next batch, whose steps are still held."""

    batch: Any
    identity: object  # Of those steps.


class _Found(Source):
    """Gives the slices that its index has just found."""

    index: Oldest

    def __init__(self, index: Oldest) -> None:
        self.index = index

    def find(self, n: int, is_closed: bool) -> bool:
        """Has the index find the next batch's slices, and says whether they fill n rows."""
        return self.index.find(n, is_closed)

    def draw(self, generator: np.random.Generator, n: int) -> Array:
        return self.padded(self.index.found, n)

    def undo(self, generator: np.random.Generator, n: int) -> None:
        """Nothing has been taken yet."""

    def __repr__(self) -> str:
        return "Oldest()"


class _Packed(Laying, _Found):
    """Gives each slice the observation after it. A full one fills a row, and the rest share."""

    def find(self, n: int, is_closed: bool) -> bool:
        reach = 4 * n
        while True:
            has_more = self.index.find(reach, is_closed)
            slices = self.of_items(*self.index.found)
            sizes = np.minimum(slices.steps, self.width - 1)
            parts, is_whole = _shared(sizes.tolist(), n, self.width)
            if is_whole or not has_more:
                break
            reach *= 4
        if parts:
            lines, _, at, done, steps = np.array(sorted(parts)).T
            self._found = Segments(slices.ids[at], slices.rows[at] + done, steps, steps + 1, lines)
            self.index.find(int(at.max()) + 1, is_closed)
        return is_whole

    def segments(self, generator: np.random.Generator, n: int) -> Segments:
        return self._found


def _shared(sizes: list[int], n: int, width: int) -> tuple[list[tuple[int, ...]], bool]:
    """Lays slices in n rows until one does not fit, and says whether it has come to that.

    A part is (row, column, slice, first step, steps). A slice is split to fill a shared row.
    """
    parts: list[tuple[int, ...]] = []
    rows = line = room = 0
    for i, steps in enumerate(sizes):
        if steps < room:
            parts.append((line, width - room, i, 0, steps))
            room -= steps + 1
        elif rows == n:
            return parts, True
        elif steps + 1 == width:
            parts.append((rows, 0, i, 0, steps))
            rows += 1
        else:
            if done := max(room - 1, 0):
                parts.append((line, width - room, i, 0, done))
            parts.append((rows, 0, i, done, steps - done))
            line, rows, room = rows, rows + 1, width - (steps - done + 1)
    return parts, rows == n and room < 2


class Queue(Stream[Any]):
    """What `ReplayStore.queue` returns. `offer`, `accept` and `wake` are for `prefetch`."""

    def __init__(
        self,
        store: Store,
        batch_size: object,
        length: object,
        max_steps: object,
        timeout: object,
        packed: object,
    ) -> None:
        n, is_packed = checks.integer("batch_size", batch_size), checks.flag("packed", packed)
        if (width := checks.integer("length", length)) == 1 and is_packed:
            remedy = "a packed row needs room for a step and its next observation. Raise it."
            raise checks.refuse("length", length, remedy)
        if (most := checks.integer("max_steps", max_steps)) < n * width:
            remedy = f"one batch can take {n * width} steps. Raise it to that or more."
            raise checks.refuse("max_steps", max_steps, remedy)
        query = Query.of_slices(None, width - is_packed, 1, 0, stacks.history(store.stack))
        self._store, self._oldest = store, Oldest(store, query)
        self._source = _Packed(store, self._oldest, width) if is_packed else _Found(self._oldest)
        members, kind = (batches.PACKED, PackedBatch) if is_packed else (batches.SLICE, SliceBatch)
        reader = Reader(store, query, self._source, Recipe(members, (n,), store.stack), width)
        super().__init__(reader, self._source, kind)
        self._limiter = store.open_queue(n, query.length, most, timeout)
        weakref.finalize(self, self._limiter.close)  # Or its writers would wait for ever.

    def __next__(self) -> Any:
        _check_is_used()
        with self._store.entered():
            batch = self._await_batch(lambda: False)
            self._consume()
            return batch

    def offer(self, is_cancelled: Callable[[], bool]) -> Offer:
        """Waits for the next batch, and leaves its steps in the store."""
        with self._store.transaction():
            return Offer(self._await_batch(is_cancelled), self._oldest.identity())

    def accept(self, offer: Offer) -> bool:
        """Takes an offer's steps, unless the store has changed so that they are not the next."""
        _check_is_used()
        with self._store.entered():
            if is_next := self._has_batch() and self._oldest.identity() == offer.identity:
                self._consume()
            return is_next

    def _facts(self) -> NoReturn:
        raise InvalidArgument(
            "A queue has no state of its own. The steps that it has not given are in the store, "
            "so save that, and make a new queue after a load."
        )

    def wake(self) -> None:
        """Has an `offer` that waits see whether it is cancelled."""
        self._limiter.wake()

    def _await_batch(self, is_cancelled: Callable[[], bool]) -> Any:
        problem, limiter = "The queue has had no whole batch", self._limiter
        limiter.wait(lambda: is_cancelled() or self._has_batch(), problem, "Write to the store")
        if is_cancelled() or (limiter.is_closed and not self._has_batch()):
            raise StopIteration
        return self._batch_type._make(self._reader.gather())

    def _has_batch(self) -> bool:
        """Says whether a batch is ready. Once the queue is closed, whatever is left makes one."""
        if not self._store.may_fill_queue(self._limiter):
            return False
        is_whole = self._source.find(self._reader.n, self._limiter.is_closed)
        return is_whole or (self._limiter.is_closed and bool(self._oldest.found.size))

    def _consume(self) -> None:
        self._oldest.consume()
        self.wake()

    def close(self) -> None:
        """Makes every write raise. The queue gives the steps that are left, and then ends."""
        self._limiter.close()

    def __enter__(self) -> "Queue":
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()
