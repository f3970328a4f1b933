"""The epochs that a store holds."""

import bisect
import copy
from collections.abc import Hashable, Sequence
from typing import Any

from rltask.store import counters
from rltask.store.counters import Counter
from rltask.store.layout import Tally
from rltask.store.reading import Trajectories


class Epoch:
    n_trajectories, n_steps = Counter(Tally.TRAJECTORIES), Counter(Tally.STEPS)
    # Its entries' IDs and its steps' stamps lie in these ranges, perhaps among other epochs'.
    first_id, last_id = Counter(Tally.FIRST_ID), Counter(Tally.LAST_ID)
    last_stamp = Counter(Tally.LAST_STAMP)

    def __init__(self, epoch_id: int, first_stamp: int = 0) -> None:
        self.counters = counters.zeros(len(Tally))
        self.id = self.counters[Tally.ID] = epoch_id
        self.first_stamp, self.last_stamp = first_stamp, -1
        self.saved: set[Hashable] = set()  # Files known to hold a part.
        self.remains: Trajectories | None = None  # What it held when removed, for views that last.


class Epochs(dict[int, Epoch]):
    """Change it only by `put` and `remove`, which are harmless to repeat."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: list[int] = []  # Sorted.
        # The lowest id and its counters, and the same for the highest.
        self.ends: tuple[int, Any, int, Any] = 0, None, 0, None
        self.changed: set[int] | None = None  # The ids put or removed since a save made this.

    @property
    def newest(self) -> int:
        """The epoch that a write goes to by default."""
        return self.ids[-1] if self.ids else 0

    def frozen(self) -> "Epochs":
        """Returns a copy. Each of its epochs shares `saved` with the original."""
        other = Epochs()
        other.ids = self.ids.copy()
        for epoch in self.values():
            other[epoch.id] = own = copy.copy(epoch)
            own.counters = epoch.counters[:]
        return other

    def note_change(self, epoch: Epoch) -> None:
        """For a change to an epoch that its arrivals do not show."""
        if self.changed is not None:
            self.changed.add(epoch.id)
            if len(self.changed) > 2 * len(self.ids) + 64:  # Saving has stopped, or must redo all.
                self.changed = None

    def _note_ends(self) -> None:
        if not self.ids:
            self.ends = 0, None, 0, None
            return
        lowest, highest = self[self.ids[0]], self[self.ids[-1]]
        self.ends = lowest.id, lowest.counters, highest.id, highest.counters

    def put(self, epoch: Epoch) -> None:
        self.note_change(epoch)
        self[epoch.id] = epoch
        at = bisect.bisect_left(self.ids, epoch.id)
        if self.ids[at : at + 1] != [epoch.id]:
            self.ids.insert(at, epoch.id)
        self._note_ends()

    def remove(self, epoch: Epoch) -> None:
        """Does nothing if another epoch has taken this one's id."""
        if self.get(epoch.id) is epoch:
            self.note_change(epoch)
            at = bisect.bisect_left(self.ids, epoch.id)
            if self.ids[at : at + 1] == [epoch.id]:
                del self.ids[at]
            del self[epoch.id]
        self._note_ends()

    def up_to(self, last: int) -> list[Epoch]:
        return [self[epoch] for epoch in self.ids[: bisect.bisect_right(self.ids, last)]]

    def choose(self, epochs: Sequence[int]) -> list[Epoch]:
        """Returns the held epochs among these, in order. -1 is the newest; none means all."""
        if not epochs or not self.ids:
            return [self[epoch] for epoch in self.ids]
        ids = {epoch if epoch >= 0 else self.ids[-1] + 1 + epoch for epoch in epochs}
        return [self[epoch] for epoch in sorted(ids) if epoch in self]
