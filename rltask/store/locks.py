"""A store's lock, and the two ways round a lock: a fork, and a signal handler."""

import inspect
import itertools
import threading
import traceback
from typing import Any

from rltask.errors import Reentered
from rltask.system.alive import Alive, at_fork

_locks: Alive[Any] = Alive()
_forking = threading.local()


def new() -> Any:
    """Returns a reentrant lock for which a fork waits, so that its child gets a whole store."""
    _locks.add(lock := threading.RLock())
    return lock


def _take_all() -> None:
    _forking.held = []
    for lock in sorted(_locks.all(), key=id):  # In one order, for two threads that fork.
        lock.acquire()
        _forking.held.append(lock)


def _release_all() -> None:
    while _forking.held:
        _forking.held.pop().release()


at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)


def refuse_reentry() -> None:
    """Raises Reentered if the user's code lies between two of rltask's calls on the stack.

    Call it if this thread holds a store's lock already as it begins a write or a draw.
    """
    frames = traceback.walk_stack(inspect.currentframe())
    is_ours = (f.f_globals.get("__name__", "").startswith("rltask.") for f, _ in frames)
    if sum(ours for ours, _ in itertools.groupby(is_ours)) > 1:  # The user's code lies between.
        raise Reentered(
            "This call is within another on the same store, as in a signal handler, a sampler or "
            "a converter. There you can save the store and read its trajectories, but not write "
            "or draw. Set a flag, and do that once the other call has returned."
        )
