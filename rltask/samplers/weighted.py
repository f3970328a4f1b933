"""A sampler that weighs whole trajectories. It uses only what any user's sampler can."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rltask.errors import InvalidData, NotEnoughData
from rltask.samplers.sampler import Draw, Sampler
from rltask.store import Items
from rltask.values import checks


class Weighted(Sampler):
    """Draws each item of trajectory i with odds in proportion to `weigh(items)[i]`.

    `weigh` is called for each batch. A weight of 0 leaves a trajectory out.
    """

    def __init__(self, weigh: Callable[[Items], Any]) -> None:
        checks.function("weigh", weigh, "items -> one weight for each trajectory")
        self._weigh = weigh

    def draw(self, items: Items, generator: np.random.Generator, n: int) -> Draw:
        weights = np.asarray(self._weigh(items))
        is_numbers = weights.shape == items.counts.shape and weights.dtype.kind in "biuf"
        if not (is_numbers and np.isfinite(weights).all() and weights.min() >= 0):
            raise InvalidData(
                f"{self!r} got back the weights {checks.brief(weights)}, but it needs "
                f"{len(items.counts)} finite numbers of 0 or more: one for each trajectory."
            )
        if not weights.any():
            raise NotEnoughData(f"{self!r} gives every trajectory a weight of 0.")
        odds = weights.astype(np.float64) / weights.max() * items.counts
        trajectories = generator.choice(len(odds), n, p=odds / odds.sum())
        return Draw(trajectories, generator.integers(items.counts[trajectories]))

    def __repr__(self) -> str:
        return f"Weighted({getattr(self._weigh, '__name__', self._weigh)})"
