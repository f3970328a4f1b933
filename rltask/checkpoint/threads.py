"""The threads that save. No signal is handled in them, and Python waits for them before it exits.

They are `_thread`'s: starting a `threading.Thread` takes locks that a Ctrl-C can leave held, and
that a signal handler can find held by the very code which it has interrupted.
"""

import _thread
import atexit
import concurrent.futures.thread  # noqa: F401  A URL's client needs it, so it must shut down later.
import multiprocessing
import sys
import threading
from collections.abc import Callable
from typing import Any

from rltask.system import terminal
from rltask.system.alive import at_fork
from rltask.system.atomic import Call, at_once

_QUIET_SECONDS = 0.2

_running: set[Any] = set()  # A lock for each thread, which it holds until it ends.
unheard: dict[tuple[object, str], str] = {}  # Failures that no caller knows of, by saver and path.


def held_lock() -> Any:
    (lock := threading.Lock()).acquire()
    return lock


def start(work: Callable[[], None], *along: Call) -> Any:
    """Starts a thread, at once with some calls. Returns a lock that is free once it has ended."""
    ended = held_lock()

    def run() -> None:
        try:
            work()
        finally:
            _running.discard(ended)
            ended.release()

    try:
        at_once([*along, (_running.add, ended), (_thread.start_new_thread, run, ())])
    except RuntimeError:  # No thread can be started, as when Python is exiting.
        run()
    return ended


def share(jobs: list[Callable[[], None]], n_threads: int) -> None:
    """Does jobs side by side. Stops at the first error, and raises it once none is running."""
    waiting, errors = iter(jobs), list[BaseException]()

    def work() -> None:
        try:
            while not errors and (job := next(waiting, None)):
                job()
        except BaseException as error:
            errors.append(error)

    helpers = [start(work) for _ in range(min(n_threads, len(jobs)) - 1)]
    work()
    for ended in helpers:
        with ended:
            pass
    if errors:
        raise errors[0]


def _wait_for_all() -> None:
    while running := list(_running):
        if not running[0].acquire(timeout=_QUIET_SECONDS):
            print("rltask: Finishing a save. If you interrupt this, it is lost.", file=sys.stderr)
            running[0].acquire()
        running[0].release()


class _FailingStream:
    """Stands in for stderr. If the last flush of that fails, Python exits with status 120.

    An exception in `atexit` would change no status, and `os._exit` would skip others' tidying up.
    """

    def __init__(self, stream: Any) -> None:
        self._stream, self._has_failed = stream, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing() and not self._has_failed:
            self._has_failed = True
            raise OSError("A save has failed.")


def _before_threads_end() -> None:
    _wait_for_all()
    if unheard and multiprocessing.parent_process():  # Such a process runs no `atexit`.
        raise OSError(" ".join(unheard.values()))


def _at_exit() -> None:
    _wait_for_all()
    for failure in unheard.values():
        terminal.say(f"rltask: error: {failure}", sys.stderr)
    if unheard:
        sys.stderr = _FailingStream(sys.stderr)


def _forget() -> None:
    _running.clear()
    unheard.clear()


if threading.main_thread().is_alive():
    # No public hook runs before the interpreter waits for its threads.
    threading._register_atexit(_before_threads_end)  # type: ignore[attr-defined]  # noqa: SLF001
atexit.register(_at_exit)
at_fork(after_in_child=_forget)
