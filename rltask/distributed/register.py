"""Which shard has which trajectory, in the order of arrival. It decides what is the oldest."""

import collections
from collections.abc import Callable, Container, Iterable

import numpy as np

from rltask.values.fields import Array

ID, SHARD, EPOCH, STEPS = range(4)  # A line is one trajectory.

Front = tuple[int, int]  # The oldest trajectory's ID, and how many of its steps are left.


class Register:
    def __init__(self, n_shards: int, lines: Iterable[list[int]] = ()) -> None:
        self._lines: collections.deque[list[int]] = collections.deque()
        self.steps = [0] * n_shards
        self.epochs: collections.Counter[int] = collections.Counter()  # Each one's trajectories.
        for line in sorted(lines):
            self.add(line)

    def __len__(self) -> int:
        return len(self._lines)

    def add(self, line: list[int]) -> None:
        self._lines.append(line)
        self.steps[line[SHARD]] += line[STEPS]
        self.epochs[line[EPOCH]] += 1

    def _uncount(self, line: list[int]) -> None:
        self.steps[line[SHARD]] -= line[STEPS]
        self.epochs[line[EPOCH]] -= 1
        if not self.epochs[line[EPOCH]]:
            del self.epochs[line[EPOCH]]

    def remove(self, is_gone: Callable[[list[int]], bool]) -> list[list[int]]:
        """Returns the lines that it has removed."""
        gone = list(filter(is_gone, self._lines))
        self._lines = collections.deque(line for line in self._lines if not is_gone(line))
        for line in gone:
            self._uncount(line)
        return gone

    def evict(self, max_steps: int | None) -> list[list[int]]:
        """Keeps the newest so many steps. Returns the lines that have lost any."""
        excess, touched = sum(self.steps) - (max_steps or 2**62), []
        while excess > 0:
            touched.append(line := self._lines[0])
            if line[STEPS] <= excess:
                self._uncount(self._lines.popleft())
                excess -= line[STEPS]
            else:
                self.steps[line[SHARD]] -= excess
                line[STEPS], excess = line[STEPS] - excess, 0
        return touched

    @property
    def front(self) -> Front:
        return (self._lines[0][ID], self._lines[0][STEPS]) if self._lines else (0, 0)

    def ids_on(self, shard: int) -> Array:
        return np.array([line[ID] for line in self._lines if line[SHARD] == shard], np.int64)

    def home_of_longest(self, epochs: Container[int] | None) -> int:
        """Returns the shard with the longest trajectory in these epochs, or in all."""
        lines = (line for line in self._lines if epochs is None or line[EPOCH] in epochs)
        return max(lines, key=lambda line: line[STEPS], default=[0] * 4)[SHARD]

    def newest(self, n: int) -> list[int]:
        """Returns how many of the newest n steps each shard has."""
        counts = [0] * len(self.steps)
        for line in reversed(self._lines):
            counts[line[SHARD]] += min(line[STEPS], n)
            if (n := n - line[STEPS]) <= 0:
                break
        return counts
