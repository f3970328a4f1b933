"""Lanes: separate ranges of the tape, so that episodes written side by side are each contiguous."""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

from rltask.errors import InvalidData
from rltask.store.tape import LANE_ROWS, Range

MAX_LANES = 2**16  # This leaves a key's top 8 bits free, for the number of a shard.


@dataclasses.dataclass(slots=True, eq=False)
class Episode:
    """An episode that a writer has begun and not ended."""

    writer: "weakref.ref[Any]"
    origin: int  # The row of its first observation, ...
    row: int  # ... of its last, ...
    floor: int  # ... and of the earliest that a stack may read.
    id: int = 0
    entry_id: int = 0  # Of its last trajectory, which may have left.


class Lanes:
    """Each open episode has a lane to itself. Within a lane, rows are in order of arrival."""

    def __init__(self, ends: Sequence[int] = ()) -> None:
        self.ends = list(ends) or [1]  # Each lane's next unused row. Row 0 is padding's key.
        self.open: dict[int, Episode] = {}

    def free_row(self) -> int:
        """Returns the next row of the first lane that is not in use, and not half spent."""
        for lane, end in enumerate(self.ends):
            if (episode := self.open.get(lane)) is not None and episode.writer() is None:
                del self.open[lane]
            if lane not in self.open and end % LANE_ROWS < LANE_ROWS // 2:
                return end
        if len(self.ends) == MAX_LANES:
            raise InvalidData(f"{MAX_LANES:,} episodes are open. End some, or drop their writers.")
        self.ends.append(len(self.ends) * LANE_ROWS + 1)
        return self.ends[-1]

    def raise_floor(self, row: int, episode_id: int, floor: int) -> None:
        """Takes the frames before `floor` away from an episode, if it is open in this lane."""
        episode = self.open.get(row // LANE_ROWS)
        if episode is not None and episode.id == episode_id:
            episode.floor = max(episode.floor, floor)

    def ranges(self) -> list[Range]:
        """Returns the rows that open episodes need in order to go on."""
        return [(episode.floor, episode.row + 1) for episode in self.open.values()]
