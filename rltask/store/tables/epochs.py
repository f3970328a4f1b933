"""The epochs that a store holds."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

from rltask.kernel.layout import Tally
from rltask.store.reading import Trajectories
from rltask.system import counters
from rltask.system.counters import Counter

new_edition = itertools.count().__next__


class Epoch:
    """The counts and bounds of one epoch's trajectories."""

    n_trajectories, n_steps = Counter(Tally.TRAJECTORIES), Counter(Tally.STEPS)
    # Its entries' IDs and its steps' sequence numbers lie in these ranges, among other epochs'.
    first_id, last_id = Counter(Tally.FIRST_ID), Counter(Tally.LAST_ID)
    last_seq = Counter(Tally.LAST_SEQ)

    def __init__(self, epoch_id: int) -> None:
        self.counters = counters.zeros(len(Tally))
        self.id = self.counters[Tally.ID] = epoch_id
        self.last_seq = -1
        # While this stays, the epoch only gains steps, and loses the store's oldest.
        self.edition = new_edition()
        self.remains: Trajectories | None = None  # What it held when removed, for views that last.


class Epochs(dict[int, Epoch]):
    """The held epochs by id. Change it only by `put` and `remove`, which are harmless to repeat."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: list[int] = []  # Sorted.
        self._kept: set[int] = set()
        self._prunable: list[int] = []  # The ids that are not kept, sorted.
        # The lowest id that is not kept, the first epoch's counters, the highest id and its own.
        self.ends: tuple[int, Any, int, Any] = 0, None, 0, None

    @property
    def newest(self) -> int:
        """The epoch that a write goes to by default."""
        return self.ids[-1] if self.ids else 0

    @property
    def kept(self) -> frozenset[int]:
        """The ids that pruning spares."""
        return frozenset(self._kept)

    @kept.setter
    def kept(self, ids: frozenset[int]) -> None:
        self._kept, self._prunable = set(ids), [at for at in self.ids if at not in ids]
        self._note_ends()

    def _note_ends(self) -> None:
        if not self.ids:
            self.ends = 0, None, 0, None
            return
        first, last = self[self.ids[0]], self[self.ids[-1]]
        lowest = self._prunable[0] if self._prunable else last.id
        self.ends = lowest, first.counters, last.id, last.counters

    def put(self, epoch: Epoch) -> None:
        self[epoch.id] = epoch
        for ids in [self.ids] if epoch.id in self._kept else [self.ids, self._prunable]:
            ids[_place_of(ids, epoch.id)] = [epoch.id]
        self._note_ends()

    def remove(self, epoch: Epoch) -> None:
        """Does nothing if another epoch has taken this one's id."""
        if self.get(epoch.id) is epoch:
            self._kept.discard(epoch.id)
            for ids in (self._prunable, self.ids):
                del ids[_place_of(ids, epoch.id)]
            del self[epoch.id]
        self._note_ends()

    def up_to(self, last: int) -> list[Epoch]:
        """Returns those that are not kept."""
        return [self[at] for at in self._prunable[: bisect.bisect_right(self._prunable, last)]]

    def choose(self, epochs: Sequence[int] | None = None) -> list[Epoch]:
        """Returns the held epochs among these, or all, in order. -1 is the newest."""
        if epochs is None or not self.ids:
            return [self[epoch] for epoch in self.ids]
        ids = {epoch if epoch >= 0 else self.ids[-1] + 1 + epoch for epoch in epochs}
        return [self[epoch] for epoch in sorted(ids) if epoch in self]


def _place_of(ids: list[int], epoch_id: int) -> slice:
    """Returns where a sorted list has an id, or else where it belongs."""
    return slice(bisect.bisect_left(ids, epoch_id), bisect.bisect_right(ids, epoch_id))
