"""Finishing a change of several calls, whatever interrupts it."""

from collections.abc import Callable

from rltask.errors import Error


def atomically(*actions: Callable[[], None]) -> None:
    """Runs every action in turn, also if interrupted. Each must be harmless to run again.

    The first may refuse, with an Error of ours, if it has changed nothing.
    """
    done = 0
    try:
        while done < len(actions):
            actions[done]()
            done += 1
    except Error:
        raise
    except BaseException:
        for action in actions[done:]:
            action()
        raise
