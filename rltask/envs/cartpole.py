"""A task that needs memory, with the id "rltask.envs.cartpole:HiddenVelocityCartPole-v1"."""

from typing import Any

import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv


class HiddenVelocityCartPole(gymnasium.ObservationWrapper[Any, Any, Any]):
    """CartPole-v1, of which only the cart's position and the pole's angle are seen."""

    metadata = CartPoleEnv.metadata

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(CartPoleEnv(render_mode=render_mode))
        whole: Any = self.env.observation_space
        self.observation_space = gymnasium.spaces.Box(whole.low[::2], whole.high[::2])

    def observation(self, observation: Any) -> Any:
        return observation[::2].copy()


gymnasium.register(
    "HiddenVelocityCartPole-v1", f"{__name__}:HiddenVelocityCartPole", max_episode_steps=500
)
