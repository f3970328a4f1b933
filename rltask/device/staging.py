"""Getting batches onto devices: ahead of time, and split among several."""

import queue
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rltask import checks
from rltask.device import leaves
from rltask.errors import InvalidData
from rltask.queue import Queue
from rltask.ragged import RaggedBatch

Batch = TypeVar("Batch")

_JOIN_SECONDS = 1


def prefetch(stream: Iterable[Batch], size: int = 2, sharding: Any = None) -> "Prefetched[Batch]":
    """Returns the stream's batches in order, drawn and put on the device by a thread of its own.

    Args:
        size: At most so many are drawn ahead, which is how stale one can be.
        sharding: A `jax.sharding.Sharding` or a device for every array. By default, JAX's own.
    """
    size = checks.integer("size", size, most=2**20)
    if not isinstance(stream, Iterable) or isinstance(stream, tuple):
        raise checks.refuse("stream", stream, "it must be an iterator of batches.")
    if sharding is not None and not isinstance(sharding, jax.sharding.Sharding | jax.Device):
        raise checks.refuse("sharding", sharding, "it must be a jax.sharding.Sharding or a device.")
    return Prefetched(_Stage(iter(stream), size, sharding))


class _Stage:
    """All that the thread uses. It does not refer to the iterator, which can then be dropped."""

    def __init__(self, stream: Iterator[Any], size: int, sharding: Any) -> None:
        self._stream, self._sharding = stream, sharding
        self.ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self.free = threading.Semaphore(size)
        self.retry = threading.Semaphore(0)
        self.is_stopped = False
        self.thread = threading.Thread(target=self._run, name="rltask-prefetch", daemon=True)

    def _run(self) -> None:
        while self.free.acquire() and not self.is_stopped:
            try:
                self.ready.put((self._placed(self._draw()), None))
                continue
            except BaseException as error:
                self.ready.put((None, error))
            self.retry.acquire()  # A store's stream may work again, but not before it is asked.

    def _draw(self) -> Any:
        if isinstance(self._stream, Queue):  # A batch that is taken from it after a stop is lost.
            return self._stream._next_unless(lambda: self.is_stopped)
        return next(self._stream)

    def _placed(self, batch: Any) -> Any:
        leaves.check_integers_survive(batch, "batch")
        structure: Any
        flat, structure = jax.tree_util.tree_flatten(batch)
        is_text = [_is_text(leaf) for leaf in flat]
        arrays = [leaf for leaf, stays in zip(flat, is_text, strict=True) if not stays]
        placed = iter(jax.device_put(arrays, self._sharding))
        return structure.unflatten(
            x if stays else next(placed) for x, stays in zip(flat, is_text, strict=True)
        )

    def stop(self) -> None:
        self.is_stopped = True
        self.ready.put((None, StopIteration()))
        self.free.release()
        self.retry.release()
        if isinstance(self._stream, Queue):
            self._stream._wake()


class Prefetched(Iterator[Batch], Generic[Batch]):
    """What `prefetch` returns. An error of the stream's is raised here, in its turn."""

    def __init__(self, stage: _Stage) -> None:
        self._stage, self._has_failed = stage, False
        self._stop = weakref.finalize(self, stage.stop)
        stage.thread.start()

    def __next__(self) -> Batch:
        stage = self._stage
        if stage.is_stopped:
            raise StopIteration
        if self._has_failed:
            self._has_failed = False
            stage.retry.release()
        batch, error = stage.ready.get()
        stage.free.release()
        if error is None:
            return batch  # type: ignore[no-any-return]
        self._has_failed = True
        if isinstance(error, StopIteration):
            self._stop()
        try:
            raise error
        finally:
            del error  # Its traceback has this frame, and the cycle would keep the thread alive.

    def close(self) -> None:
        """Stops the thread, and drops the batches that were drawn ahead."""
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
        checks.integer("n", n),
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
