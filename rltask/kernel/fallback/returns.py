"""Bringing a growing trajectory's returns up to date."""

import numpy as np

from rltask.returns import backward_sums
from rltask.values.fields import Array


def discount(
    rewards: Array,
    returns: Array,
    gamma: float,
    now: float,
    before: float,
    gaps: Array | None = None,
    /,
) -> tuple[float, float]:
    """Writes G[t] = rewards[t] + gamma * (1 - gaps[t]) * G[t + 1] backwards, from G[T] = `now`.

    `before` is the G[T] from which `returns` was last written, or NaN. Once the two sums meet,
    the earlier returns are right already, and the C stops. Returns both sums where it has stopped.
    """
    factors = (gamma * (1 - (np.zeros(len(rewards)) if gaps is None else gaps))).tolist()
    new, old = (backward_sums(rewards.tolist(), factors, last) for last in (now, before))
    met = max((t for t in range(len(new)) if new[t] == old[t]), default=0)
    with np.errstate(over="ignore"):
        returns[met:] = new[met:-1]
    return new[met], old[met]
