"""Lanes: separate ranges of row numbers, which keep episodes written side by side contiguous."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rltask.errors import InvalidData
from rltask.kernel.layout import (
    LANE_END,
    LANE_EPISODE,
    LANE_FLOOR,
    LANE_ORIGIN,
    LANE_ROWS,
    LANE_SIZE,
    LANE_SPENT,
    LANE_STATE,
    State,
)
from rltask.system.atomic import at_once, setting
from rltask.values.fields import Array

MAX_LANES = 2**16  # This leaves a key's top 8 bits free, for the number of a shard.


class Lanes:
    """The state of each lane. An open episode has one to itself, and fills its rows in order."""

    def __init__(self, ends: Sequence[int] = ()) -> None:
        self.array = self._room = np.zeros((max(len(ends), 1), LANE_SIZE), np.int64)
        self.array[:, LANE_END] = ends or 1  # Row 0 is padding's key.
        self._takers = bytearray(len(self.array))  # 0, or its writer's lanes, up to 255.
        self.first_row = 1  # Where in its range a new lane begins.
        self.writers: dict[str, Any] = {}  # Each named writer's `Progress`.

    @property
    def ends(self) -> list[int]:
        """Each lane's next row after a load, which drops a first observation with no step."""
        return list((self.array[:, LANE_END] - (self.array[:, LANE_STATE] == State.READY)).tolist())

    def free(self, n: int) -> list[int]:
        """Returns the first n lanes that no writer uses, and that are not half spent."""
        found: list[int] = []
        lane = -1
        while (lane := self._takers.find(0, lane + 1)) >= 0:
            if self.array.item(lane, LANE_END) % LANE_ROWS < LANE_ROWS // 2:
                found.append(lane)
                if len(found) == n:
                    return found
        new = range(len(self.array), len(self.array) + n - len(found))
        if new.stop > MAX_LANES:
            raise InvalidData(f"{MAX_LANES:,} episodes are open. End some, or drop their writers.")
        found += new
        # Writers that come one by one find theirs ready, with its first rows.
        new = range(new.start, min(new.stop + new.start // 8 * (16 * n < new.start), MAX_LANES))
        lines = np.zeros((len(new), LANE_SIZE), np.int64)
        lines[:, LANE_END] = np.array(new) * LANE_ROWS + self.first_row
        if new.stop > len(self._room):
            room = np.concatenate([self.array, lines, self.array])
            at_once(setting(self, _room=room, array=room[: new.start]))
        self._room[new.start : new.stop] = lines
        at_once(setting(self, array=self._room[: new.stop], _takers=self._takers + bytes(len(new))))
        return found

    def claim(self, n: int) -> Array:
        return self.take(np.array(self.free(n), np.int64))

    def are_free(self, own: Array) -> bool:
        return all(lane < len(self._takers) and not self._takers[lane] for lane in own.tolist())

    def take(self, own: Array) -> Array:
        self.array[own, LANE_ORIGIN], self._kinds[own] = 0, min(len(own), 255)
        return own

    @property
    def _kinds(self) -> Array:
        return np.frombuffer(self._takers, np.uint8)

    def wanted(self, own: Array, rows: Array) -> Array:
        """Returns the ranges that a write takes, and empty ones for the lanes of like writers."""
        ends, kinds = self.array[:, LANE_END], self._kinds
        ranges, is_wanted = np.empty((len(ends), 2), np.int64), kinds == self._takers[own[0]]
        if 16 * len(own) < len(kinds):
            is_wanted |= (kinds == 0) & (ends % LANE_ROWS == self.first_row)
        ranges[:, 0] = ranges[:, 1] = ends
        ranges[:, 1][own] += rows
        return ranges.compress(is_wanted, axis=0)

    def leave(self, own: Array) -> None:
        self._kinds[own] = 0

    def raise_floor(self, row: int, episode_id: int, floor: int) -> None:
        """Takes the frames before `floor` away from an episode, if it is open in this lane."""
        lane = self.array[row // LANE_ROWS]
        if lane[LANE_EPISODE] == episode_id:
            lane[LANE_FLOOR] = max(lane[LANE_FLOOR], floor)

    def ranges(self) -> Array:
        """Returns the rows that open episodes need in order to go on."""
        lines = self.array[self.array[:, LANE_STATE] != State.CLOSED]
        return np.asarray(lines[:, [LANE_FLOOR, LANE_END]])

    def spent(self) -> Array:
        """Returns for each lane the row before which none is needed."""
        is_empty = self.array[:, LANE_SPENT] >= self.array[:, LANE_END]
        limits = np.arange(1, len(self.array) + 1) * LANE_ROWS
        return np.where(is_empty, limits, self.array[:, LANE_SPENT])
