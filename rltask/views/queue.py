"""The queue: slices, first in and first out, between actor threads and a learner."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rltask.episodes import stacks
from rltask.errors import InvalidArgument
from rltask.kernel.layout import FLAGS, ID, LIVE, ROW, RUN_COUNT, RUN_ID, RUN_ROW, SPAN_FIRST, STEPS
from rltask.samplers.index import Index, Query, Source
from rltask.samplers.passes import padded
from rltask.samplers.sampler import Sampler
from rltask.store import removal
from rltask.store.columns.batch import Recipe
from rltask.store.limiter import RateLimiter
from rltask.store.storage import Storage
from rltask.store.store import Store
from rltask.values.fields import Array, expand
from rltask.views import ahead, batches
from rltask.views.batches import SliceBatch
from rltask.views.streams import SliceStream


def _check_is_used() -> None:
    if ahead.thread.is_asked:
        raise InvalidArgument(
            "prefetch is drawing from a queue through another iterator, so the steps that it "
            "draws ahead would be lost when it closes or the store is saved. Give it the "
            "queue itself, and change the batches after it."
        )


class Offer(NamedTuple):
    """A queue's next batch, whose steps are still held."""

    batch: SliceBatch
    storage: Storage
    slices: list[list[int]]  # Their trajectories' IDs and first rows, and their own ends.


class Oldest(Sampler):
    def _source(self, store: Store, query: Query) -> Source:
        return _Oldest(store, query)


class _Oldest(Source):
    """Finds the slices that were completed first."""

    def __init__(self, store: Store, query: Query) -> None:
        self.index = Index(store.kernel, query.from_any_step())

    def find(self, store: Store, n: int, takes_open_ends: bool) -> bool:
        """Looks for n slices, and says whether there are so many."""
        self.index.refresh(store)
        storage, length = store.storage, self.index.query.length
        reach = (n + len(storage.lanes.array)) * length
        while True:
            runs = storage.insertions.first(reach)
            rows = expand(runs[:, RUN_ROW], runs[:, RUN_COUNT])
            at = np.repeat(storage.table.find_all(runs[:, RUN_ID]), runs[:, RUN_COUNT])
            table, items = storage.table.array, rows - self.index.spans[at, SPAN_FIRST]
            is_end = rows + 1 == table[at, ROW] + table[at, STEPS]
            is_end &= takes_open_ends | (table[at, FLAGS] & LIVE == 0)
            lasts = np.flatnonzero(is_end | ((items >= 0) & (items % length == length - 1)))
            is_slice = items[lasts] >= 0  # The others lack frames for a stack, and only leave.
            if np.count_nonzero(is_slice) >= n or reach >= storage.n_steps:
                break
            reach *= 2
        lasts = lasts[is_slice.cumsum() - is_slice < n]
        self.taken = at[lasts], rows[lasts] + 1, int(lasts.max(initial=-1)) + 1
        lasts = lasts[items[lasts] >= 0]
        self.found = np.stack([at[lasts], items[lasts] - items[lasts] % length])
        return len(lasts) == n

    def draw(self, store: Store, generator: np.random.Generator, n: int) -> Array:
        return padded(self.found, n)

    def undo(self, generator: np.random.Generator, n: int) -> None:
        """Nothing has been taken yet."""


class Queue(SliceStream):
    """What `ReplayStore.queue` returns."""

    _source: _Oldest

    def __init__(
        self, store: Store, batch_size: int, length: int, max_steps: int, timeout: float | None
    ) -> None:
        stack = store.storage.stack
        query = Query.of_slices(None, length, 1, 0, stacks.history(stack))
        super().__init__(store, query, Oldest(), Recipe(batches.SLICE, stack), batch_size, length)
        with store.lock:
            for name in ("n_replay_epochs", "max_replay_steps"):
                if (limit := getattr(store, name)) is not None:
                    problem = f"The store has {name}={limit}, and so could evict steps unread."
                    raise InvalidArgument(f"{problem} A queue needs {name}=None.", name)
            if store.limiter and not store.limiter.is_closed:
                raise InvalidArgument("The store has a queue already. Close that one first.")
            self._limiter = store.limiter = RateLimiter(
                store.lock, batch_size, length, max_steps, timeout
            )
        weakref.finalize(self, self._limiter.close)  # Or its writers would wait for ever.

    def __next__(self) -> SliceBatch:
        _check_is_used()
        with self._store.entered():
            batch = self._await_batch(lambda: False)
            self._consume()
            return batch

    def _wake(self) -> None:
        with self._store.lock:
            self._limiter.changed.notify_all()

    def _await_batch(self, is_cancelled: Callable[[], bool]) -> SliceBatch:
        """Waits for a batch, unless it is cancelled and then woken. Hold the engine's lock."""
        limiter = self._limiter
        limiter.wait(
            lambda: is_cancelled() or self._has_batch(),
            "The queue has had no whole batch",
            "Write to the store",
        )
        if is_cancelled() or (limiter.is_closed and not self._has_batch()):
            raise StopIteration
        return SliceBatch._make(self._gather()[0])

    def _offer(self, is_cancelled: Callable[[], bool]) -> Offer:
        with self._store.lock:
            return Offer(self._await_batch(is_cancelled), self._store.storage, self._found())

    def _accept(self, offer: Offer) -> bool:
        """Takes an offer's steps, unless the store has changed so that they are not the next."""
        _check_is_used()
        with self._store.entered():
            is_next = offer.storage is self._store.storage and self._has_batch()
            if is_next := is_next and self._found() == offer.slices:
                self._consume()
            return is_next

    def _has_batch(self) -> bool:
        store, limiter, oldest = self._store, self._limiter, self._source
        if not limiter.is_closed:
            return limiter.may_have_batch(store.storage) and oldest.find(
                store, limiter.batch_size, False
            )
        oldest.find(store, limiter.batch_size, takes_open_ends=True)
        return store.limiter is limiter and bool(oldest.found.size)

    def _found(self) -> list[list[int]]:
        at, stops, _ = self._source.taken
        return [*self._store.storage.table.array[at][:, [ID, ROW]].T.tolist(), stops.tolist()]

    def _consume(self) -> None:
        removal.consume(self._store.storage, *self._source.taken)
        self._limiter.changed.notify_all()

    def close(self) -> None:
        """Makes every write raise. The queue gives the steps that are left, and then ends."""
        self._limiter.close()

    def __enter__(self) -> "Queue":
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()
