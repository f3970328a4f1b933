"""`prefetch`: drawing batches and putting them on devices ahead of time, in a thread."""

import atexit
import collections
import contextlib
import copy
import os
import queue
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import jax

from rltask.device import hosts
from rltask.device.placing import Placer
from rltask.errors import InvalidArgument
from rltask.system import ahead
from rltask.system.atomic import at_once, setting
from rltask.values import checks
from rltask.views import states
from rltask.views.queue import Offer, Queue
from rltask.views.streams import Stream

Batch = TypeVar("Batch")

_JOIN_SECONDS = 1
_PAUSE_SECONDS = 5e-4  # A shorter one between two batches hides less than a change of thread costs.
_HURRIED = 4  # After so many batches with no such pause, the consumer draws for itself.


def prefetch(stream: Iterable[Batch], size: int = 2, sharding: Any = None) -> "Prefetched[Batch]":
    """Returns the stream's batches in order, drawn and put on the device by a thread of its own.

    On a CPU, a loop that leaves the thread no time to work draws a store's batches itself.

    Args:
        size: At most so many are drawn ahead, which is how stale one can be. Of a queue it is one,
            whose steps stay in the store until you take it.
        sharding: A `jax.sharding.Sharding` or a device for every array. By default, JAX's default
            device at this call. If it spans several hosts, the stream gives this host's share.
    """
    size = checks.integer("size", size, most=2**20)
    if not isinstance(stream, Iterable) or isinstance(stream, tuple):
        raise checks.refuse(
            "stream", stream, "it must be an iterator of batches, such as store.transitions(256)."
        )
    if sharding is not None and not isinstance(sharding, jax.sharding.Sharding | jax.Device):
        raise checks.refuse("sharding", sharding, "it must be a jax.sharding.Sharding or a device.")
    return Prefetched(
        _Stage(own := iter(stream), size, Placer(sharding, not isinstance(own, Stream)))
    )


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
    place: Any = None  # The stream's, after it.


class _Stage:
    """All that the thread uses. It does not refer to the iterator, which can then be dropped."""

    def __init__(self, stream: Iterator[Any], size: int, placer: Placer) -> None:
        self.stream, self._placer = stream, placer
        self.given = self._place()  # The stream's place after the last batch that was taken.
        self.agreement = hosts.Agreement() if self._placer.is_global else None
        self.queue = stream if isinstance(stream, Queue) else None
        self._size = 1 if self.queue else size
        self.ready: collections.deque[_Drawn] = collections.deque()
        self.has_room, self.has_news = _Bell(), _Bell()
        self.has_failed = False  # A store's stream may work again, but not before it is asked.
        self.is_awaited = False  # Whether the consumer is waiting.
        self._consumer: threading.Thread | None = None
        self.is_drawing = True  # False only while the thread waits for room.
        # A queue must be woken, and the user's own iterator may rely on its thread.
        self._is_shared = self._placer.is_cpu and isinstance(stream, Stream) and not self.queue
        self.taken_at, self._haste = 0.0, 0
        self._unplaced: collections.deque[Any] = collections.deque()  # Left by a Ctrl-C.
        self.is_stopped, self.process = False, os.getpid()
        self.thread = threading.Thread(
            target=self._placer.settings()(self._run), name="rltask-prefetch", daemon=True
        )

    def _run(self) -> None:
        ahead.thread.is_asked = lambda: self.is_stopped or (self.is_awaited and not self.ready)
        ahead.thread.is_stopped = lambda: self.is_stopped
        ahead.thread.consumer = lambda: self._consumer
        while not self.is_stopped:
            self.is_drawing = True  # Before it looks, so that the two never both draw.
            if len(self.ready) >= self._size or self.has_failed or self.is_hurried:
                self.is_drawing = False
                if self.is_awaited:
                    self.has_news.ring()
                self.has_room.wait()
                continue
            try:
                self.ready.append(self._draw())
            except BaseException as error:
                failed = _Drawn(None, error, None, self._place())
                at_once([(self.ready.append, failed), *setting(self, has_failed=True)])
                del failed
            self.has_news.ring()

    @property
    def is_hurried(self) -> bool:
        return self._haste >= _HURRIED

    def note_request(self) -> None:
        self._consumer = ahead.caller()
        is_soon = self._is_shared and time.perf_counter() - self.taken_at < _PAUSE_SECONDS
        # One pause alone, such as a garbage collection's, does not end a long hurry.
        self._haste = min(max(self._haste + (1 if is_soon else -_HURRIED), 0), 2 * _HURRIED)

    def _draw(self) -> _Drawn:
        if self.queue is not None:
            offer = self.queue.offer(lambda: self.is_stopped)
            return _Drawn(self._placer.placed(offer.batch), offer=offer)
        batch = self._unplaced.popleft() if self._unplaced else next(self.stream)
        try:
            return _Drawn(self._placer.placed(batch), None, None, self._place())
        except KeyboardInterrupt:
            self._unplaced.append(batch)
            raise

    def draw_here(self) -> _Drawn:
        """Draws in the consumer's thread."""
        try:
            with self._placer.settings():
                return self._draw()
        except Exception as error:
            return _Drawn(None, error, None, self._place())

    def _place(self) -> Any:
        """Returns where the stream stands, or else the error that `get_state` is to raise."""
        stream: Any = self.stream
        try:
            if isinstance(stream, Stream):
                return stream._place()  # noqa: SLF001
            return stream.get_state() if hasattr(stream, "get_state") else None
        except Exception as error:
            return error.with_traceback(None)

    def state(self) -> Any:
        """Returns the stream's state after the last batch that was taken."""
        if not (hasattr(stream := self.stream, "get_state") and hasattr(stream, "set_state")):
            remedy = "it has no get_state and set_state. Give prefetch a store's stream, or a mix."
            raise checks.refuse("stream", stream, remedy)
        if isinstance(self.given, Exception):
            raise copy.copy(self.given)
        if isinstance(stream, Stream):
            return states.sealed(stream._facts(), self.given)  # noqa: SLF001
        return self.given

    def successor(self) -> "_Stage":
        return _Stage(self.stream, self._size, self._placer)

    def stop(self) -> None:
        self.is_stopped = True
        self.has_room.ring()
        self.has_news.ring()
        if self.queue:
            self.queue.wake()


_stages = weakref.WeakSet[_Stage]()


@atexit.register
def _end_threads() -> None:
    """Stops every prefetching thread, since one inside JAX would abort the process at exit."""
    for stage in (stages := list(_stages)):
        stage.stop()
    deadline = time.monotonic() + _JOIN_SECONDS
    for stage in stages:
        stage.thread.join(deadline - time.monotonic())


class Prefetched(Iterator[Batch], Generic[Batch]):
    """What `prefetch` returns. An error of the stream's is raised here, in its turn."""

    def __init__(self, stage: _Stage) -> None:
        self._start(stage)

    def _start(self, stage: _Stage) -> None:
        self._stage = stage
        self._stop = weakref.finalize(self, stage.stop)
        stage.thread.start()
        _stages.add(stage)

    def __next__(self) -> Batch:
        stage = self._stage
        if stage.process != os.getpid():
            raise InvalidArgument("A fork has no prefetching thread. Call prefetch in the worker.")
        stage.note_request()
        batch, error, _, stage.given = self._take()
        stage.taken_at = time.perf_counter()
        if error is None:
            return batch  # type: ignore[no-any-return]
        if isinstance(error, StopIteration):
            self._stop()
        try:
            raise error
        finally:
            del error  # Its traceback has this frame, and the cycle would keep the thread alive.

    def _take(self) -> _Drawn:
        """Returns the next batch or error, and waits for it if need be.

        It goes by the stage's state alone, so wherever it is interrupted, the next goes on.
        """
        stage = self._stage
        while not stage.is_stopped:
            drawn = None
            if stage.is_hurried and not stage.is_drawing and not stage.ready:
                drawn = stage.draw_here()
            else:
                with contextlib.suppress(IndexError):
                    drawn = stage.ready.popleft()
            if drawn and stage.agreement and drawn.error is None:
                stage.agreement.check(drawn.batch)  # Before a queue gives up its steps.
            is_good = drawn and (
                not (drawn.offer and stage.queue) or stage.queue.accept(drawn.offer)
            )
            if drawn is None and stage.has_failed and not stage.ready:
                stage.has_failed = False
            if drawn is None:
                try:
                    stage.is_awaited = True
                    stage.has_room.ring()  # The thread answers, with a batch or by standing back.
                    stage.has_news.wait()
                finally:
                    stage.is_awaited = False
                continue
            if not stage.is_hurried:
                stage.has_room.ring()
            if is_good:
                stage.has_news.ring()  # For another thread that waits.
                return drawn
        stage.has_news.ring()
        raise StopIteration

    def get_state(self) -> Any:
        """Returns the stream's state after the last batch that you took, not the last drawn."""
        return self._stage.state()

    def set_state(self, state: Any) -> None:
        """Drops the batches that were drawn ahead, and goes on from a state of the stream."""
        stage, before = self._stage, self.get_state()
        stream: Any = stage.stream
        self._stop()
        stage.thread.join()
        try:
            stream.set_state(before)  # If the new one is refused, no batch is skipped.
            stream.set_state(state)
        finally:
            self._start(stage.successor())

    def close(self) -> None:
        """Stops the thread, and drops the batches that were drawn ahead. A queue keeps theirs."""
        self._stop()
        self._stage.thread.join(_JOIN_SECONDS)  # A stream of the user's own may block.

    def __enter__(self) -> "Prefetched[Batch]":
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()
