"""What a stream must know when `prefetch` draws from it, perhaps through other iterators."""

import threading
from collections.abc import Callable
from typing import Any

_POLL_SECONDS = 0.005


class _Thread(threading.local):
    # In a thread that draws ahead: whether its consumer is waiting for this very batch.
    is_asked: Callable[[], bool] | None = None
    is_stopped: Callable[[], bool] = bool
    # Whom it works for. None until a batch has been asked for.
    consumer: Callable[[], threading.Thread | None] | None = None


thread = _Thread()


def caller() -> threading.Thread | None:
    """Returns this thread, or else the one for which it draws ahead."""
    return thread.consumer() if thread.consumer else threading.current_thread()


def wait_until_asked(lock: Any) -> bool:
    """Lets go of a store's lock until the batch is wanted. Returns False if it is so already.

    A stream that has nothing to draw now may have by then, and an error would end a generator.
    """
    if thread.is_asked is None or thread.is_asked():
        return False
    while not thread.is_asked():
        threading.Condition(lock).wait(_POLL_SECONDS)
    return True
