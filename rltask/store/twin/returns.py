"""Bringing a growing trajectory's returns up to date."""

import numpy as np

from rltask.fields import Array


def discount(
    rewards: Array, returns: Array, gamma: float, now: float, before: float, /
) -> tuple[float, float]:
    """Writes G[t] = rewards[t] + gamma * G[t + 1] backwards, from G[T] = `now`.

    `before` is the G[T] from which `returns` was last written, or NaN. Once the two sums meet,
    the earlier returns are right already. Returns both sums as they are at the end.
    """
    with np.errstate(over="ignore"):
        for t in reversed(range(len(rewards))):
            if now == before:
                break
            now, before = float(rewards[t]) + gamma * now, float(rewards[t]) + gamma * before
            returns[t] = now
    return now, before
