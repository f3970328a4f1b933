"""Discounted returns: pure functions on arrays."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rltask import checks, fields


def discounted_returns(rewards: ArrayLike, gamma: float) -> NDArray[np.float32]:
    """Returns G[t] = rewards[t] + gamma * G[t + 1], with G[T] = 0. Shapes: [T] -> [T].

    The sums are accumulated in float64 and then rounded to float32.
    """
    gamma = checks.fraction("gamma", gamma)
    values = np.asarray(rewards, np.float64)
    if values.ndim != 1:
        raise checks.refuse("rewards", rewards, f"its shape is {values.shape}; it must be [T].")
    total = 0.0
    backwards = [total := reward + gamma * total for reward in values[::-1].tolist()]
    return fields.as_float32("returns", np.array(backwards)[::-1])
