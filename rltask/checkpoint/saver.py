"""The one owner of a store's saves. It does them in turn, in a thread of its own.

The caller only takes a snapshot, hands it over in one step, and waits. So whatever interrupts the
caller leaves no lock held and no state half changed: the save just goes on.
"""

import collections
import itertools
import logging
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future

from rltask.checkpoint import threads
from rltask.errors import CheckpointError
from rltask.store import Store
from rltask.system import terminal
from rltask.system.alive import at_fork

Say = Callable[[str], None]
Action = Callable[[Say], None]

_log = logging.getLogger("rltask")
_savers: "weakref.WeakKeyDictionary[Store, Saver]" = weakref.WeakKeyDictionary()
at_fork(after_in_child=_savers.clear)  # Their threads are the parent's.


class _Job:
    def __init__(self, number: int, path: str, action: Action | None) -> None:
        self.number, self.path, self.action = number, path, action
        self.error: BaseException | None = None
        self.future: _Pending | None = None
        self.is_awaited, self.turn_over = True, threads.held_lock()
        # A handler's save must not wait for a thread that needs the interrupted code's log lock.
        self.notes: collections.deque[str] = collections.deque()

    def log(self) -> None:
        while self.notes:
            _log.warning("%s", terminal.safe(self.notes.popleft()))


class _Pending(Future[None]):
    """A background save's future, which notes whether anyone has asked how it ended."""

    def __init__(self, key: tuple[object, str]) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.key, self.has_ended = key, False

    def done(self) -> bool:
        return self.has_ended  # The next save may return before this one's result has been set.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if error := super().exception(timeout):
            threads.unheard.pop(self.key, None)
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()


class Saver:
    """The queue of one store's saves."""

    def __init__(self) -> None:
        self._jobs: collections.deque[_Job] = collections.deque()  # The first may be running.
        self._numbers = itertools.count()
        # Only its threads take this, and change the rest.
        self._turn, self._worker = threading.Lock(), 0
        self._newest: dict[str, int] = {}  # The number of the last save to each path.

    def save(self, path: str, prepare: Callable[[], Action], wait: bool) -> Future[None] | None:
        """Calls `prepare` once the earlier saves have ended, and has its action done."""
        self.wait()
        failed = {(who, at): why for (who, at), why in list(threads.unheard.items()) if who is self}
        job = _Job(next(self._numbers), path, prepare())
        if not wait and not failed:
            job.future, job.is_awaited = _Pending((self, path)), False
            threads.start(self._work, (self._jobs.append, job))
            return job.future
        self._await(job)  # Also after a failure: this may be a preempted job's last chance.
        for key in [*failed, (self, path)]:
            threads.unheard.pop(key, None)
        if job.error:
            raise job.error
        if failed:
            raise CheckpointError(f"{' '.join(failed.values())} This later save has succeeded.")
        return None

    def wait(self) -> None:
        """Returns once every save that has begun has ended."""
        if self._worker == threading.get_ident():
            raise CheckpointError(
                "This call comes from within a save of the same store, and would wait for ever. "
                "Save from your own code or from a signal handler, and not from a finalizer."
            )
        if self._jobs:
            self._await(_Job(0, "", None))

    def _await(self, job: _Job) -> None:
        try:
            threads.start(self._work, (self._jobs.append, job))
            job.turn_over.acquire()
        finally:
            job.is_awaited = False
            job.log()

    def _work(self) -> None:
        """Does the job that is first by now. Each job starts one thread for this."""
        with self._turn:
            job, self._worker = self._jobs[0], threading.get_ident()
            self._run(job)
            self._jobs.popleft()
            self._worker = 0
        is_awaited = job.is_awaited
        job.turn_over.release()
        if not is_awaited:
            job.log()
        if job.future and job.error:
            _log.error("A save in the background failed: %s", job.error)
            job.future.set_exception(job.error)
        elif job.future:
            job.future.set_result(None)

    def _run(self, job: _Job) -> None:
        action, job.action = job.action, None  # So that its snapshot is freed.
        try:
            # A save that began later, as in a handler that interrupted this one, has it all.
            if action and job.number >= self._newest.get(job.path, 0):
                action(job.notes.append)
                self._newest[job.path] = job.number
                threads.unheard.pop((self, job.path), None)
        except BaseException as error:
            job.error = error
            threads.unheard[self, job.path] = f"A save in the background failed: {error}"
        if job.future:
            job.future.has_ended = True


def of(store: Store) -> Saver:
    return _savers.get(store) or _savers.setdefault(store, Saver())


def wait(store: Store) -> None:
    """Returns once the store's saves have ended, well or not."""
    of(store).wait()
