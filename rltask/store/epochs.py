"""The epochs that a store holds."""

import bisect
import dataclasses
from collections.abc import Hashable, Sequence

from rltask.store.reading import Trajectories


@dataclasses.dataclass(slots=True, eq=False)
class Epoch:
    id: int
    n_trajectories: int = 0
    n_steps: int = 0
    first_id: int = 0  # Its entries' IDs lie from this one ...
    last_id: int = 0  # ... to this one, perhaps among other epochs'.
    first_stamp: int = 0  # Likewise for its steps' stamps.
    last_stamp: int = -1
    saved: set[Hashable] = dataclasses.field(default_factory=set)  # Files known to hold a part.
    remains: Trajectories | None = None  # What it held when removed, for views that outlive it.


class Epochs(dict[int, Epoch]):
    """Change it only by `put` and `remove`, which are harmless to repeat."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: list[int] = []  # Sorted.

    @property
    def newest(self) -> int:
        """The epoch that a write goes to by default."""
        return self.ids[-1] if self.ids else 0

    def put(self, epoch: Epoch) -> None:
        self[epoch.id] = epoch
        at = bisect.bisect_left(self.ids, epoch.id)
        if self.ids[at : at + 1] != [epoch.id]:
            self.ids.insert(at, epoch.id)

    def remove(self, epoch: Epoch) -> None:
        """Does nothing if another epoch has taken this one's id."""
        if self.get(epoch.id) is epoch:
            at = bisect.bisect_left(self.ids, epoch.id)
            if self.ids[at : at + 1] == [epoch.id]:
                del self.ids[at]
            del self[epoch.id]

    def up_to(self, last: int) -> list[Epoch]:
        return [self[epoch] for epoch in self.ids[: bisect.bisect_right(self.ids, last)]]

    def choose(self, epochs: Sequence[int]) -> list[Epoch]:
        """Returns the held epochs among these, in order. -1 is the newest; none means all."""
        if not epochs or not self.ids:
            return [self[epoch] for epoch in self.ids]
        ids = {epoch if epoch >= 0 else self.ids[-1] + 1 + epoch for epoch in epochs}
        return [self[epoch] for epoch in sorted(ids) if epoch in self]
