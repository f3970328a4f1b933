"""Whether any thread could end a wait, judged by who has written and who has drawn so far."""

import enum
import threading
from collections.abc import Callable, Collection, Container
from threading import Thread

from rltask.system import ahead


class Outlook(enum.Enum):
    HELPED = "A thread of the other side is running."
    EARLY = "Nothing has been on the other side yet, and some thread may be about to be."
    DOUBTFUL = "Other threads are running, but none has been on the other side."
    HOPELESS = "No other thread is running."


class Side:
    """The threads that write to a store, or those that draw from it."""

    other: "Side"

    def __init__(self, may_go_on: Callable[[], bool]) -> None:
        self.may_go_on = may_go_on
        self.threads: frozenset[Thread] = frozenset()  # Those who wait on other stores read it too.
        self.is_awaited = False  # Whether one of them may be asleep.
        self.is_given_up = False  # Whether its last wait has ended for want of the other side.

    def join(self) -> None:
        """Notes that the caller is on this side."""
        if (thread := ahead.caller()) and thread not in self.threads:
            self.threads = self.threads.intersection(threading.enumerate()) | {thread}
            self.other.is_given_up = False

    def sleep(self, held: Thread | None, sleep: Callable[[float], None], seconds: float) -> None:
        """Sleeps on this side, which holds up that thread, if any."""
        try:
            self.is_awaited, _waiting[held] = True, self
            sleep(seconds)
        finally:
            _waiting.pop(held, None)

    def outlook(self, older: Container[Thread]) -> Outlook:
        """Judges a wait of the caller's. The `older` threads were there before the store."""
        main, own = threading.main_thread(), {ahead.caller(), threading.current_thread()}
        # Main must not ask after itself: a Ctrl-C within `is_alive` would mark it as ended.
        others = {t for t in set(threading.enumerate()) - own if t is not main or t.is_alive()}
        if self.is_helped(others):
            return Outlook.HELPED
        running = [t for t in others if (side := _waiting.get(t)) is None or side.may_go_on()]
        if not running:
            return Outlook.HOPELESS
        has_newcomer = any(
            t is main or not (t in older or t.name.startswith("rltask-")) for t in running
        )
        return Outlook.EARLY if has_newcomer and not self.other.threads else Outlook.DOUBTFUL

    def is_helped(self, others: Collection[Thread]) -> bool:
        """A thread that waits too, on this store or another, counts if its own wait can end."""
        helpers = self.other.threads.intersection(others)
        sides = {_waiting.get(thread) for thread in helpers}
        rest = set(others) - helpers
        return any(side is None or side.may_go_on() or side.is_helped(rest) for side in sides)


_waiting: dict[Thread | None, Side] = {}
