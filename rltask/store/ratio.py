"""A replay ratio: draws wait for writes, and writes for draws."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Container
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

from rltask.errors import Deadlock, InvalidData, NotEnoughData, TimedOut
from rltask.store.balance import ITEM, Balance
from rltask.store.limiter import Limiter, checked_timeout
from rltask.store.storage import Storage
from rltask.store.waits import Outlook, Side
from rltask.system import ahead
from rltask.system.atomic import at_once, setting
from rltask.values import checks, summaries

Result = TypeVar("Result")

PATIENCE = 10.0  # The seconds for which a wait goes on with no thread known that could end it.
_POLL_SECONDS = 0.1  # Nothing wakes a waiter when a thread ends.


class Terms(NamedTuple):
    """The arguments of `limit_ratio`."""

    ratio: float
    min_steps: int
    slack: float
    timeout: float | None

    @classmethod
    def checked(cls, ratio: object, min_steps: object, slack: object, timeout: object) -> "Terms":
        terms = cls(
            checks.positive("ratio", ratio),
            checks.integer("min_steps", min_steps, least=0),
            checks.positive("slack", slack),
            checked_timeout(timeout),
        )
        for name, value in (("ratio", terms.ratio), ("slack", terms.slack)):
            if not 1e-6 <= value <= 1e18:
                raise checks.refuse(name, value, "it must lie between 1e-6 and 1e18.")
        return terms


class RatioLimit(Limiter):
    """What `limit_ratio` returns. Users have `close`, `excess`, `may_draw` and `may_write`.

    Args:
        older: The threads that were there before the store.
        detach: Has the store forget it, once it is closed.
    """

    _terms: Terms
    _slack: int  # In a balance's units.

    def __init__(
        self,
        lock: Any,
        balance: Balance,
        older: Container[threading.Thread],
        detach: Callable[[], None],
    ) -> None:
        super().__init__(lock)
        self._balance, self._older, self._detach = balance, older, detach
        self._writers, self._drawers = Side(self._may_write), Side(self._may_draw)
        self._writers.other, self._drawers.other = self._drawers, self._writers
        self._starved_at = -1  # How many steps were written when a stream last found nothing.
        self._process = os.getpid()

    def set_terms(self, terms: Terms) -> None:
        rating = self._balance.rating(round(terms.ratio * ITEM), terms.min_steps)
        at_once([*rating, *setting(self, _terms=terms, _slack=round(terms.slack * ITEM))])
        self.wake()

    @property
    def excess(self) -> float:
        """The items drawn, less `ratio` times the steps written beyond `min_steps`."""
        with self._lock:
            return self._balance.excess / ITEM

    @property
    def may_draw(self) -> bool:
        """Whether the ratio lets a draw go on now."""
        with self._lock:
            return self._may_draw()

    @property
    def may_write(self) -> bool:
        """Whether the ratio lets a write go on now."""
        with self._lock:
            return self._may_write()

    def _may_draw(self) -> bool:
        balance = self._balance
        is_due = balance.excess < self._slack and balance.written >= balance.min_steps
        return is_due or self._is_lifted()

    def _may_write(self) -> bool:
        balance = self._balance
        is_due = balance.excess > -self._slack or balance.written == self._starved_at
        return is_due or balance.written < balance.min_steps or self._is_lifted()

    def _is_lifted(self) -> bool:
        """A fork has a copy of the store, but none of the threads that shared it."""
        return self.is_closed or self._process != os.getpid()

    def may_have_batch(self, storage: Storage) -> bool:
        return self._drawers.is_awaited and self._may_draw()

    def wait_for_room(self, storage: Callable[[], Storage]) -> None:
        self._writers.join()
        if not self._may_write():
            self._wait(self._writers, self._may_write)

    def draw(self, n: int, draw: Callable[..., Result], *arguments: Any) -> Result:
        """Waits, under the store's lock, until it may call `draw` for n items and that has any."""
        drawn: list[Result] = []
        shortage = ""

        def attempt() -> bool:
            nonlocal shortage
            if not self._may_draw():
                shortage = ""
                return False
            try:
                drawn.append(self._counted(n, draw, arguments))
            except NotEnoughData as error:
                if self._is_lifted():
                    raise
                shortage = str(error)
                if self._starved_at != self._balance.written:
                    self._starved_at = self._balance.written  # That lets one more write in.
                    self.wake()
            return bool(drawn)

        self._drawers.join()
        if not attempt():
            self._wait(self._drawers, attempt, lambda: shortage)
        if self._writers.is_awaited and self._may_write():
            self.wake()
        return drawn.pop()

    def _counted(self, n: int, draw: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
        is_asked = (thread := ahead.thread).is_asked
        try:
            thread.is_asked = None  # Or a stream with nothing to draw would wait, unknown to this.
            batch = draw(*arguments)
        finally:
            thread.is_asked = is_asked
        self._balance.drawn += 0 if self.is_closed else n * ITEM
        return batch

    def undo(self, n: int) -> None:
        """Takes back the count of a draw whose batch was not handed over."""
        self._balance.drawn -= n * ITEM
        self.wake()

    def _wait(self, side: Side, is_over: Callable[[], bool], why: Callable[[], str] = str) -> None:
        began = helped = judge_at = time.monotonic()
        has_warned = False
        while not is_over():
            now, timeout, is_asked = time.monotonic(), self._terms.timeout, ahead.thread.is_asked
            if ahead.thread.is_stopped():
                raise NotEnoughData("The prefetch has been closed.")
            if is_asked and not is_asked():  # Its consumer is busy, and perhaps writing.
                began = helped = now
                side.sleep(None, self._sleep, _POLL_SECONDS)
                continue
            if now >= judge_at:
                side.join()
                outlook, judge_at = side.outlook(self._older), now + _POLL_SECONDS
                helped = now if outlook is Outlook.HELPED else helped
                is_long = timeout is None and (side.is_given_up or now - helped >= PATIENCE)
                if outlook is Outlook.HOPELESS or (outlook is Outlook.DOUBTFUL and is_long):
                    side.is_given_up = True
                    raise self._stuck(side, why(), outlook)
                if outlook is Outlook.EARLY and is_long and not has_warned:
                    has_warned, problem = True, self._problem(side, why())
                    logging.getLogger("rltask").warning("%s No thread has done so yet.", problem)
            if (left := began - now + (math.inf if timeout is None else timeout)) <= 0:
                waited = f"That has lasted {timeout:g} s. Raise timeout to wait longer."
                raise TimedOut(f"{self._problem(side, why())} {waited}")
            side.sleep(ahead.caller(), self._sleep, min(left, judge_at - now))
        side.is_given_up = False

    def wake(self) -> None:
        with self._lock:
            super().wake()
            self._writers.is_awaited = self._drawers.is_awaited = False

    def _problem(self, side: Side, shortage: str) -> str:
        ratio, min_steps, slack, _ = self._terms
        lead = f"ratio={ratio:g} by {abs(self.excess):g} items, with slack={slack:g}"
        if side is self._writers:
            return f"Draws are behind {lead}. A write waits for a thread to draw."
        if (written := self._balance.written) < min_steps:
            shortage = f"The store has had {written} steps of min_steps={min_steps}."
        return f"{shortage or f'Draws are ahead of {lead}.'} A draw waits for a thread to write."

    def _stuck(self, side: Side, shortage: str, outlook: Outlook) -> Exception:
        is_write = side is self._writers
        asking = f"Ask the limit's {'may_write' if is_write else 'may_draw'} first, or close it."
        if shortage:
            asking = "Raise min_steps until the stream has an item by then, or write on."
        remedy = f"No other thread does, so this one would wait for itself. {asking}"
        if outlook is Outlook.DOUBTFUL:
            remedy += (
                f" If a thread takes over {PATIENCE:g} s to begin, give limit_ratio a timeout."
            )
        message = f"{self._problem(side, shortage)} {remedy}"
        return Deadlock(message) if is_write else NotEnoughData(message)

    def close(self) -> None:
        """Lifts the limit. Every draw and write that waits then goes on."""
        with self._lock:
            if not self.is_closed:
                at_once([*self._balance.rating(0, 0), *setting(self, is_closed=True)])
            self._detach()
            self.wake()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise InvalidData("A limit cannot be pickled or copied. Call limit_ratio on the new store.")

    def __repr__(self) -> str:
        state = "closed" if self.is_closed else f"excess {self.excess:g}"
        return f"<RatioLimit of {summaries.options(**self._terms._asdict())}: {state}>"
