"""Getting batches onto devices: ahead of time, and split among several."""

import collections
import contextlib
import os
import queue
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rltask.device import leaves
from rltask.errors import InvalidArgument, InvalidData
from rltask.system import ahead
from rltask.system.atomic import at_once, setting
from rltask.values import checks, nest
from rltask.values.ragged import RaggedBatch
from rltask.views.queue import Offer, Queue
from rltask.views.streams import Stream

Batch = TypeVar("Batch")

_JOIN_SECONDS = 1


def prefetch(stream: Iterable[Batch], size: int = 2, sharding: Any = None) -> "Prefetched[Batch]":
    """Returns the stream's batches in order, drawn and put on the device by a thread of its own.

    Args:
        size: At most so many are drawn ahead, which is how stale one can be. Of a queue it is one,
            whose steps stay in the store until you take it.
        sharding: A `jax.sharding.Sharding` or a device for every array. By default, JAX's own.
    """
    size = checks.integer("size", size, most=2**20)
    if not isinstance(stream, Iterable) or isinstance(stream, tuple):
        raise checks.refuse("stream", stream, "it must be an iterator of batches.")
    if sharding is not None and not isinstance(sharding, jax.sharding.Sharding | jax.Device):
        raise checks.refuse("sharding", sharding, "it must be a jax.sharding.Sharding or a device.")
    return Prefetched(_Stage(iter(stream), size, sharding))


class _Bell:
    """Wakes a waiter, who then looks for itself. It has no Python lock for a Ctrl-C to break."""

    def __init__(self) -> None:
        self._rings: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.wait = self._rings.get

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(None)


class _Drawn(NamedTuple):
    batch: Any
    error: BaseException | None = None
    offer: Offer | None = None


class _Stage:
    """All that the thread uses. It does not refer to the iterator, which can then be dropped."""

    def __init__(self, stream: Iterator[Any], size: int, sharding: Any) -> None:
        self._stream, self._sharding = stream, sharding
        self.queue = stream if isinstance(stream, Queue) else None
        self._size = 1 if self.queue else size
        self.ready: collections.deque[_Drawn] = collections.deque()
        self.has_room, self.has_news = _Bell(), _Bell()
        self.has_failed = False  # A store's stream may work again, but not before it is asked.
        self.is_awaited = False  # Whether the consumer is waiting.
        self.is_stopped, self.process = False, os.getpid()
        self.thread = threading.Thread(target=self._run, name="rltask-prefetch", daemon=True)

    def _run(self) -> None:
        ahead.thread.is_asked = lambda: self.is_stopped or (self.is_awaited and not self.ready)
        while not self.is_stopped:
            if len(self.ready) >= self._size or self.has_failed:
                self.has_room.wait()
                continue
            try:
                self.ready.append(self._draw())
            except BaseException as error:
                at_once([(self.ready.append, _Drawn(None, error)), *setting(self, has_failed=True)])
            self.has_news.ring()

    def _draw(self) -> _Drawn:
        if self.queue is None:
            return _Drawn(self._placed(next(self._stream)))
        offer = self.queue.offer(lambda: self.is_stopped)
        return _Drawn(self._placed(offer.batch), offer=offer)

    def _placed(self, batch: Any) -> Any:
        leaves.check_integers_survive(batch, "batch")
        structure: Any
        flat, structure = jax.tree_util.tree_flatten(batch)
        if not isinstance(self._stream, Stream):  # It may refill arrays that JAX is still reading.
            flat = [x.copy() if isinstance(x, np.ndarray) else x for x in flat]
        stays = [_is_text(leaf) or nest.is_dataclass(leaf) for leaf in flat]
        arrays = [leaf for leaf, own in zip(flat, stays, strict=True) if not own]
        placed = iter(jax.device_put(arrays, self._sharding))
        return structure.unflatten(
            next(placed) if not own else x if _is_text(x) else self._placed_within(x)
            for x, own in zip(flat, stays, strict=True)
        )

    def _placed_within(self, dataclass: Any) -> Any:
        """For one that JAX does not know."""
        structure, flat = nest.flatten(dataclass, "batch")
        return structure.build(iter(self._placed(flat)))

    def stop(self) -> None:
        self.is_stopped = True
        self.has_room.ring()
        self.has_news.ring()
        if self.queue:
            self.queue.wake()


class Prefetched(Iterator[Batch], Generic[Batch]):
    """What `prefetch` returns. An error of the stream's is raised here, in its turn."""

    def __init__(self, stage: _Stage) -> None:
        self._stage = stage
        self._stop = weakref.finalize(self, stage.stop)
        stage.thread.start()

    def __next__(self) -> Batch:
        stage = self._stage
        if stage.process != os.getpid():
            raise InvalidArgument("A fork has no prefetching thread. Call prefetch in the worker.")
        batch, error, _ = self._take()
        if error is None:
            return batch  # type: ignore[no-any-return]
        if isinstance(error, StopIteration):
            self._stop()
        try:
            raise error
        finally:
            del error  # Its traceback has this frame, and the cycle would keep the thread alive.

    def _take(self) -> _Drawn:
        """It goes by the stage's state alone, so wherever it is interrupted, the next goes on."""
        stage = self._stage
        while not stage.is_stopped:
            drawn = None
            with contextlib.suppress(IndexError):
                drawn = stage.ready.popleft()
            is_good = drawn and (
                not (drawn.offer and stage.queue) or stage.queue.accept(drawn.offer)
            )
            if drawn is None and stage.has_failed and not stage.ready:
                stage.has_failed = False
            stage.has_room.ring()
            if drawn is None:
                try:
                    stage.is_awaited = True
                    stage.has_news.wait()
                finally:
                    stage.is_awaited = False
            elif is_good:
                stage.has_news.ring()  # For another thread that waits.
                return drawn
        stage.has_news.ring()
        raise StopIteration

    def close(self) -> None:
        """Stops the thread, and drops the batches that were drawn ahead. A queue keeps theirs."""
        self._stop()
        self._stage.thread.join(_JOIN_SECONDS)  # A stream of the user's own may block.

    def __enter__(self) -> "Prefetched[Batch]":
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()


def _is_text(leaf: Any) -> bool:
    return isinstance(leaf, str) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OUT")


def shard(batch: Batch, n: int, remainder: str = "raise") -> Batch:
    """Splits every leaf into n contiguous shards, for `pmap`. Shapes: [B, ...] -> [n, B / n, ...].

    Args:
        remainder: If n does not divide B: "raise", "drop" the last rows, or "pad" with zeros.
    """
    n, remainder = (
        checks.integer("n", n, most=2**16),
        checks.choice("remainder", remainder, ("raise", "drop", "pad")),
    )
    if any(
        isinstance(x, RaggedBatch)
        for x in jax.tree_util.tree_leaves(batch, lambda x: isinstance(x, RaggedBatch))
    ):
        raise InvalidData("The batch has lists laid end to end. Draw it with a ragged_size.")
    [size] = leaves.leading_shape(batch, "batch", 1)
    rows = -(-size // n) if remainder == "pad" else size // n
    if not rows or (size % n and remainder == "raise"):
        remedy = (
            'Use a multiple of it, or pass remainder="drop" or "pad".' if rows else "Draw more."
        )
        raise checks.refuse("n", n, f"the batch has {size} rows. {remedy}")

    def split(leaf: Any) -> Any:
        if n * rows > size:
            padding = [(0, n * rows - size)] + [(0, 0)] * (leaf.ndim - 1)
            pad: Any = jnp.pad if isinstance(leaf, jax.Array) else np.pad
            leaf = pad(leaf, padding, constant_values="" if _is_text(leaf) else 0)
        return leaf[: n * rows].reshape(n, rows, *leaf.shape[1:])

    return jax.tree_util.tree_map(split, batch)  # type: ignore[no-any-return]
