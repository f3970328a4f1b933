"""Which shard has which piece, in the order of arrival. It decides what is the oldest."""

import collections
from collections.abc import Callable, Container, Iterable

import numpy as np

from rltask.distributed.parcels import Shipment
from rltask.values.fields import Array

# A line is one piece. A trajectory is known by the NUMBER of its first, which is its ID.
NUMBER, SHARD, TRAJECTORY, EPOCH, STEPS = range(5)


class Register:
    def __init__(self, n_shards: int, lines: Iterable[list[int]] = ()) -> None:
        self._lines: collections.deque[list[int]] = collections.deque()
        self.steps = [0] * n_shards
        self.epochs: collections.Counter[int] = collections.Counter()  # Each one's pieces.
        # By source and episode, the last line of each that is open.
        self._open: dict[str | None, dict[int, list[int]]] = {}
        for line in sorted(lines):
            self._add(line)

    @property
    def n_trajectories(self) -> int:
        return n_trajectories(self._lines)

    def enter(self, shipment: Shipment, epoch: int, first_number: int) -> list[list[int]]:
        """Adds a line for each piece, and returns those."""
        lines, unended = [], self._open.setdefault(shipment.source, {})
        for number, label in enumerate(shipment.labels, first_number):
            home, steps, episode, may_join, is_open = label
            last = unended.pop(episode, None)
            trajectory = last[TRAJECTORY] if may_join and last and last[EPOCH] == epoch else number
            self._add(line := [number, home, trajectory, epoch, steps])
            lines.append(line)
            if is_open:
                unended[episode] = line
        return lines

    def leave(self, sources: Iterable[str]) -> None:
        for source in sources:
            self._open.pop(source, None)

    def end_episodes_on(self, shard: int) -> None:
        for source, unended in self._open.items():
            self._open[source] = {e: line for e, line in unended.items() if line[SHARD] != shard}

    def _add(self, line: list[int]) -> None:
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

    def lines_on(self, shard: int) -> Array:
        own = [line for line in self._lines if line[SHARD] == shard]
        return np.array(own, np.int64).reshape(-1, 5)

    def home_of_longest(self, epochs: Container[int] | None) -> int:
        """Returns the shard with the longest trajectory in these epochs, or in all."""
        lengths = collections.Counter[tuple[int, int]]()
        for _, shard, trajectory, epoch, steps in self._lines:
            if epochs is None or epoch in epochs:
                lengths[shard, trajectory] += steps
        return max(lengths, key=lengths.__getitem__, default=(0, 0))[0]

    def newest(self, n: int) -> list[int]:
        """Returns how many of the newest n steps each shard has."""
        counts = [0] * len(self.steps)
        for line in reversed(self._lines):
            counts[line[SHARD]] += min(line[STEPS], n)
            if (n := n - line[STEPS]) <= 0:
                break
        return counts


def n_trajectories(lines: Iterable[list[int]]) -> int:
    return len({line[TRAJECTORY] for line in lines})
