"""What makes a store's writers wait, and how a queue does that."""

import contextlib
import math
import operator
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from rltask.errors import QueueClosed, TimedOut
from rltask.kernel.layout import FLAGS, GONE, LIVE, STEPS, Count
from rltask.store.storage import Storage
from rltask.values import checks

_STEPS, _TRAJECTORIES = int(Count.STEPS), int(Count.TRAJECTORIES)


def checked_timeout(timeout: object) -> float | None:
    seconds = None if timeout is None else checks.number("timeout", timeout)
    if seconds is not None and not 0 <= seconds <= threading.TIMEOUT_MAX:
        raise checks.refuse("timeout", timeout, "it must be 0 or more seconds, or None.")
    return seconds


class Limiter:
    """Has writers and streams wait for each other, on the store's lock. A store has at most one."""

    def __init__(self, lock: Any) -> None:
        self._lock = lock
        self._bells: set[queue.SimpleQueue[None]] = set()  # One for each thread that sleeps.
        self.is_closed = False
        self.waits_from = 0  # With fewer steps in the store, a writer need not ask.
        self.is_awaited = False  # Whether a thread may have begun to wait since the last `wake`.

    def wait_for_room(self, storage: Callable[[], Storage]) -> None:
        """Returns once a write may begin."""
        raise NotImplementedError

    def may_have_batch(self, storage: Storage) -> bool:
        """Says whether a write is worth waking a stream for."""
        raise NotImplementedError

    def _sleep(self, seconds: float) -> None:
        """Lets go of the lock until a `wake`. It has it again afterwards, also after a Ctrl-C.

        A `Condition` can be interrupted between letting go and its `try`, and then has not.
        """
        lock, bell, held = self._lock, queue.SimpleQueue[None](), list[Any]()
        try:
            self._bells.add(bell)
            self.is_awaited = True
            if self.is_closed:  # By a signal handler, since its caller looked.
                return
            held.extend(map(operator.call, [lock._release_save]))  # noqa: SLF001  In one bytecode.
            with contextlib.suppress(queue.Empty):
                bell.get(timeout=None if seconds == math.inf else seconds)
        finally:
            if held:
                lock._acquire_restore(held[0])  # noqa: SLF001  As Condition does.
            self._bells.discard(bell)

    def wake(self) -> None:
        with self._lock:
            for bell in list(self._bells):
                bell.put(None)
            self.is_awaited = False


class QueueLimiter(Limiter):
    """Makes writers wait while a queue is full, and the queue while it has no whole batch."""

    def __init__(
        self,
        lock: Any,
        batch_size: int,
        length: int,
        max_steps: int,
        timeout: float | None,
    ) -> None:
        super().__init__(lock)
        self.batch_size, self.length = batch_size, length
        self._max_steps, self._timeout = max_steps, timeout
        self.waits_from = max_steps

    def _is_full(self, storage: Storage) -> bool:
        """Half-written slices do not count, so a full queue always has a batch to give."""
        if storage.n_steps < self._max_steps:
            return False
        entries = storage.table.array[storage.table.lo : storage.table.hi]
        waiting = entries[entries[:, FLAGS] & (LIVE | GONE) == LIVE, STEPS] % self.length
        return bool(storage.n_steps - np.sum(waiting) >= self._max_steps)

    def wait_for_room(self, storage: Callable[[], Storage]) -> None:
        if not self.is_closed and self._is_full(storage()):
            full = f"The queue has stayed full, at max_steps={self._max_steps},"
            self.wait(lambda: not self._is_full(storage()), full, "Draw from it")
        if self.is_closed:
            raise QueueClosed("The store's queue is closed, so nothing more can be written.")

    def wait(self, is_ready: Callable[[], object], problem: str, remedy: str) -> None:
        deadline = math.inf if self._timeout is None else time.monotonic() + self._timeout
        while not (self.is_closed or is_ready()):
            if (left := deadline - time.monotonic()) <= 0:
                raise TimedOut(f"{problem} for {self._timeout} s. {remedy}, or raise timeout.")
            self._sleep(left)

    def may_have_batch(self, storage: Storage) -> bool:
        counters = storage.counters  # A step asks this, and attributes would take as long as it.
        return counters[_STEPS] // self.length + counters[_TRAJECTORIES] >= self.batch_size

    def close(self) -> None:
        with self._lock:
            self.waits_from, self.is_closed = 0, True
            self.wake()
