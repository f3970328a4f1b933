"""Adam with clipped gradients, at a rate that falls with the steps played."""

from typing import Any

import jax
import numpy as np
import optax

from rltask.learners.networks import Params
from rltask.values import checks


class AnnealedAdam:
    def __init__(
        self, learning_rate: float, annealing_steps: int | None, max_norm: float, eps: float = 1e-8
    ) -> None:
        self._learning_rate = checks.positive("learning_rate", learning_rate)
        self._steps = checks.optional_integer("annealing_steps", annealing_steps) or np.inf
        self._chain = optax.chain(optax.clip_by_global_norm(max_norm), optax.scale_by_adam(eps=eps))

    def init(self, params: Params) -> Any:
        return self._chain.init(params)

    def progress(self, steps: int) -> float:
        """Returns how far the annealing has gone after so many steps, from 0 to 1."""
        return float(min(steps / self._steps, 1))

    def check_not_spent(self, steps: int) -> None:
        if steps >= self._steps:
            remedy = (
                f"the run has played {steps:,} steps, so its learning rate has fallen to 0 and it "
                "would learn nothing. Raise annealing_steps along with train.n_epochs."
            )
            raise checks.refuse("annealing_steps", self._steps, remedy)

    def rate(self, steps: int) -> np.float32:
        return np.float32(self._learning_rate * (1 - self.progress(steps)))

    def step(self, params: Params, state: Any, gradients: Params, rate: jax.Array) -> Any:
        """Returns the next params and state."""
        directions, state = self._chain.update(gradients, state)
        return jax.tree_util.tree_map(lambda p, d: p - rate * d, params, directions), state
