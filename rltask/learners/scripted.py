"""Demonstrations by a rule of thumb, for the config mountaincar_sac."""

import contextlib
from typing import Any

import gin
import gymnasium
import numpy as np

from rltask.episodes.trajectory import Trajectory
from rltask.task import play
from rltask.values import checks


@gin.configurable(module="rltask")
def rocking_car(episodes: int = 5) -> list[Trajectory]:
    """Plays MountainCarContinuous-v0 at full force, in whichever direction the car is rolling."""

    def push(trajectory: Trajectory) -> tuple[Any, None]:
        return np.copysign(np.float32(1), trajectory.last_observation[1:]), None

    with contextlib.closing(gymnasium.make("MountainCarContinuous-v0")) as env:
        env.reset(seed=0)
        return [play(env, push) for _ in range(checks.integer("episodes", episodes))]
