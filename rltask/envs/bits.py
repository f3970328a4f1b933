"""A task that needs hindsight, with the id "rltask.envs.bits:BitFlipping-v0"."""

from typing import Any

import gymnasium
import numpy as np

from rltask.values import checks


class BitFlipping(gymnasium.Env[Any, Any]):
    """Each action flips one bit. Matching the goal's bits, within as many steps, pays 1 and ends.

    So a mean return is the share of episodes that succeed (Andrychowicz and others, 2017).
    """

    def __init__(self, bits: int = 15) -> None:
        self._n = checks.integer("bits", bits)
        space = gymnasium.spaces.MultiBinary(self._n)
        self.observation_space = gymnasium.spaces.Dict(achieved_goal=space, desired_goal=space)
        self.action_space = gymnasium.spaces.Discrete(self._n)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._steps = 0
        while True:
            self._bits, self._goal = self.np_random.integers(2, size=(2, self._n), dtype=np.int8)
            if (self._bits != self._goal).any():
                return self._observation(), {}

    def step(self, action: Any) -> Any:
        self._bits[action] ^= 1
        self._steps += 1
        is_won = self.compute_terminated(self._bits, self._goal, {})
        return self._observation(), float(is_won), is_won, self._steps == self._n and not is_won, {}

    def _observation(self) -> Any:
        return {"achieved_goal": self._bits.copy(), "desired_goal": self._goal.copy()}

    def compute_reward(self, achieved: Any, desired: Any, info: Any) -> Any:
        return (achieved == desired).all(axis=-1).astype(np.float32)

    def compute_terminated(self, achieved: Any, desired: Any, info: Any) -> bool:
        return bool((achieved == desired).all())


gymnasium.register("BitFlipping-v0", f"{__name__}:BitFlipping")
