"""Returns: of an array of rewards, and of a writer's trajectories as they are drawn."""

import functools
import math
from typing import Any

import numpy as np

from rltask.kernel import layout
from rltask.kernel.fallback.gathering import pieces, rows_of
from rltask.kernel.layout import FLAGS, FRESH, LAZY, ROW, START, STEPS
from rltask.returns import backward_sums
from rltask.values.fields import Array

SEGMENT = 32


def discount(rewards: Array, returns: Array, gamma: float, gaps: Array | None = None, /) -> None:
    """Writes G[t] = rewards[t] + gamma * (1 - gaps[t]) * G[t + 1], with G[T] = 0."""
    factors = gamma * (1 - (np.zeros(len(rewards)) if gaps is None else gaps))
    with np.errstate(over="ignore"):
        returns[:] = backward_sums(rewards.tolist(), factors.tolist())[:-1]


def refresh(
    columns: Any,
    table: Array,
    positions: Array,
    sums: dict[int, Array],
    gamma: float,
    returns: int,
    rewards: int,
    gaps: int = -1,
    /,
) -> None:
    """Writes the returns of the positions' steps in LAZY entries. The last three are columns.

    It may write all of an entry's, and then sets FRESH. Here it always does. The C keeps the
    stretches of each lane's open trajectory in `sums`, and so need not.
    """

    def parts(column: int, dtype: type, row: int, steps: int) -> list[Array]:
        found = pieces(columns, row, row + steps)
        return [
            rows_of(columns, at, column)[first : first + n].view(dtype) for at, first, n in found
        ]

    drawn = positions[positions[:, layout.POSITION_STEPS] > 0, layout.POSITION_ENTRY]
    for at in np.unique(drawn[drawn >= 0]).tolist():
        row, steps, flags, start, fresh = table[at, [ROW, STEPS, FLAGS, START, FRESH]].tolist()
        if not flags & LAZY or fresh == row + steps:
            continue
        own = np.concatenate(parts(rewards, np.float32, row, steps)).ravel()
        less = np.concatenate(parts(gaps, np.float64, row, steps)) if gaps >= 0 else np.zeros(steps)
        values = _by_segments(own.tolist(), (gamma * (1 - less.ravel())).tolist(), start)
        for part in parts(returns, np.float32, row, steps):
            part[:, 0], values = values[: len(part)], values[len(part) :]
        table[at, FRESH] = row + steps


def _by_segments(rewards: list[float], factors: list[float], start: int) -> Array:
    """Returns the returns of an episode's steps from number `start` on.

    The steps are cut into segments, and each 2 ** k segments from a multiple of 2 ** k are a
    stretch. The return at a segment's end is made of the fewest stretches after it. So any one
    return takes few sums, and its rounding depends only on the rewards from its step on.
    """
    last = (start + len(rewards)) // SEGMENT

    def steps_of(segment: int) -> tuple[list[float], list[float]]:
        own = slice(max(segment * SEGMENT - start, 0), (segment + 1) * SEGMENT - start)
        return rewards[own], factors[own]

    def joined(a: tuple[float, float], b: tuple[float, float]) -> tuple[float, float]:
        return a[0] + a[1] * b[0], a[1] * b[1]

    @functools.cache
    def stretch(segment: int, size: int) -> tuple[float, float]:
        """Returns (sum, factor), where G[first] = sum + factor * G[after the last]."""
        if size > 1:
            return joined(stretch(segment, size // 2), stretch(segment + size // 2, size // 2))
        own = steps_of(segment)
        return backward_sums(*own)[0], math.prod(own[1][::-1])

    values: list[float] = []
    for segment in range(start // SEGMENT, last + 1):
        later, at = (0.0, 1.0), segment + 1
        while at <= last:
            size = min(at & -at, 1 << max((last - at).bit_length() - 1, 0))
            later, at = joined(later, stretch(at, size)), at + size
        values += backward_sums(*steps_of(segment), later[0])[:-1]
    return np.array(values)
