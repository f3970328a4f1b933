"""Changes that a Ctrl-C cannot cut in half, which would leave a broken store to be saved."""

from collections.abc import Callable


def atomically(*actions: Callable[[], None]) -> None:
    """Runs every action in turn, also if interrupted. Each must be harmless to run again."""
    done = 0
    try:
        while done < len(actions):
            actions[done]()
            done += 1
    except BaseException:
        for action in actions[done:]:
            action()
        raise
