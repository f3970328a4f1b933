"""A thread that takes a share of work which releases the GIL. It begins when it is first needed."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable

_jobs: dict[int, queue.SimpleQueue[Callable[[], None]]] = {}  # By process: a fork has no threads.


def share(work: Callable[[], None]) -> None:
    """Calls `work` here and in the helper, and waits for that unless it has not begun.

    So both calls must take their parts from one iterator, and note their own failures.
    """
    is_helping = threading.Lock()

    def job() -> None:
        with is_helping, contextlib.suppress(Exception):
            work()

    if (jobs := _jobs.get(os.getpid())) is None:
        jobs = queue.SimpleQueue()
        with contextlib.suppress(RuntimeError):  # No thread can be started.
            threading.Thread(target=_serve, args=[jobs], name="rltask-helper", daemon=True).start()
            _jobs[os.getpid()] = jobs
    jobs.put(job)
    work()
    with is_helping:
        pass


def _serve(jobs: queue.SimpleQueue[Callable[[], None]]) -> None:
    while True:
        jobs.get()()
