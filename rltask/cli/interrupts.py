"""Makes Ctrl-C and SIGTERM end the command every time. A save is safe at any moment.

The exit status is 128 plus the signal's number: 130 or 143.
"""

import os
import signal
import sys
from typing import Any, NoReturn

from rltask.system.alive import at_fork

_DEFAULTS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
_received: list[int] = [signal.SIGINT]  # The last is the one that is ending the command.


def leave(number: int | None = None, *_: Any) -> NoReturn:
    """Skips the interpreter's shutdown, which crashes while XLA is still compiling."""
    os.write(2, b"\nInterrupted. A run resumes from its last save if you repeat the command.\n")
    os._exit(128 + (number or _received[-1]))


def _unwind(number: int, *_: Any) -> NoReturn:
    _received.append(number)
    raise KeyboardInterrupt


def leave_at_once() -> None:
    """Has both signals end the process on the spot.

    For start-up: there is nothing to tidy, and an import may swallow a KeyboardInterrupt.
    """
    for number, default in _DEFAULTS.items():
        if signal.getsignal(number) is default:  # Or whoever started the command has it ignored.
            signal.signal(number, leave)
    at_fork(after_in_child=_as_worker)


def _as_worker() -> None:
    """Gives a forked child the default SIGTERM, with which a vector environment ends it."""
    if signal.getsignal(signal.SIGTERM) in (leave, _unwind):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def unwind_first() -> None:
    """Has both signals raise, so `finally` blocks finish a save and close environments."""
    if not (ours := [number for number in _DEFAULTS if signal.getsignal(number) is leave]):
        return
    report = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        # Python discards an exception that lands in JAX's garbage-collection callback.
        if unraisable.exc_type is KeyboardInterrupt:
            leave()
        report(unraisable)

    sys.unraisablehook = hook
    for number in ours:
        signal.signal(number, _unwind)
