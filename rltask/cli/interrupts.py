"""Makes Ctrl-C end the command every time, with status 130. A save is safe at any moment."""

import os
import signal
import sys
from typing import Any, NoReturn


def leave(*_: Any) -> NoReturn:
    """Skips the interpreter's shutdown, which crashes while XLA is still compiling."""
    os.write(2, b"\nInterrupted. A run resumes from its last save if you repeat the command.\n")
    os._exit(130)


def leave_at_once() -> None:
    """For start-up: there is nothing to tidy, and an import may swallow a KeyboardInterrupt."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, leave)


def unwind_first() -> None:
    """For training: lets `finally` blocks draw the curve and close the environment."""
    if signal.getsignal(signal.SIGINT) is not leave:
        return
    report = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        # Python discards an exception that lands in JAX's garbage-collection callback.
        if unraisable.exc_type is KeyboardInterrupt:
            leave()
        report(unraisable)

    sys.unraisablehook = hook
    signal.signal(signal.SIGINT, signal.default_int_handler)
