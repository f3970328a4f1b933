"""How far a store's draws are ahead of its writes."""

import array

from rltask.kernel.layout import Count
from rltask.system.atomic import Call, setting

ITEM = 10**9  # The units in one item. Sums of integers are exact, so a resumed run repeats itself.

_CLOCK = int(Count.CLOCK)

Saved = tuple[int, int]  # `written` and `excess`.


class Balance:
    """The counts behind a ratio. They outlast a limit, and saves and pickles keep them.

    Steps are counted by the store's clock, so a write and its count cannot come apart.
    """

    def __init__(self, counters: "array.array[int]") -> None:
        self._counters = counters
        self.elsewhere = 0  # The steps that the clock has missed, such as those of shards.
        self.drawn = 0  # In units.
        self.per_step = 0  # The units that each step pays for, ...
        self.start = 0  # ... once so many are written.
        self.min_steps = 0

    @property
    def written(self) -> int:
        """All the steps that the store has ever had."""
        return self._counters[_CLOCK] + self.elsewhere

    @property
    def excess(self) -> int:
        """The units drawn, less those that steps have paid for."""
        beyond = self.written - self.start
        return self.drawn - self.per_step * beyond if beyond > 0 else self.drawn

    def saved(self) -> Saved:
        return self.written, self.excess

    def resuming(self, saved: Saved, counters: "array.array[int] | None" = None) -> list[Call]:
        """Returns the calls that go on from saved counts, perhaps by another storage's clock."""
        counters = counters or self._counters
        written = max(saved[0], clock := counters[_CLOCK])
        start = max(written, self.min_steps)
        return setting(
            self, _counters=counters, elsewhere=written - clock, drawn=saved[1], start=start
        )

    def rating(self, per_step: int, min_steps: int) -> list[Call]:
        """Returns the calls that have the steps from now on pay at another rate."""
        start = max(self.written, min_steps)
        return setting(self, drawn=self.excess, per_step=per_step, start=start, min_steps=min_steps)
