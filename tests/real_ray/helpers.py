"""Runners import this, so it leaves JAX alone."""

import os
import signal
import time

import gin
import gymnasium
import numpy as np


@gin.configurable
class Walk(gymnasium.Env):
    """Observes (its episode's random number, t)."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (2,))

    def __init__(self, length=7):
        self.action_space, self.length = gymnasium.spaces.Discrete(1000), length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.float32([self.np_random.integers(2**23), 0])
        return self.state, {}

    def step(self, action):
        if action == 999:
            raise KeyError("the wheels came off")
        if action == 998:
            os.kill(os.getpid(), signal.SIGKILL)
        self.state[1] += 1
        return self.state, 1.0, bool(self.state[1] == self.length), False, {"t": self.state[1]}


@gin.configurable
class Wide(gymnasium.ObservationWrapper):
    """A Walk with a frame that is wide enough to be compressed, and with t as its goal."""

    def __init__(self, length=7):
        super().__init__(Walk(length))
        example = self.observation(np.zeros(2, np.float32))
        spaces = {key: gymnasium.spaces.Box(0, np.inf, own.shape) for key, own in example.items()}
        self.observation_space = gymnasium.spaces.Dict(spaces)

    def observation(self, seen):
        return {"frame": np.tile(seen, 32), "achieved_goal": seen[1:], "desired_goal": 0 * seen[1:]}


class Numbered:
    """Its action spells how many runners there are, and which one this is."""

    def for_runner(self, index, n_runners):
        return lambda _, __, context, ___: (
            np.full(len(context.first), 10 * n_runners + index),
            None,
        )

    def __call__(self, *arguments):
        raise AssertionError("Each runner has its own.")


def obeying(params, observations, context, generator):
    """Takes the action that the params name. Its dist_inputs are random."""
    time.sleep(params.get("sleep", {}).get(os.getpid(), 0))
    return np.full(len(observations), params["action"]), generator.random(len(observations))


def ask(actor, function):
    import ray

    return ray.get(actor.__ray_call__.options(max_task_retries=9).remote(lambda _: function()))


def kill(actor):
    os.kill(ask(actor, os.getpid), signal.SIGKILL)


def node_of(actor):
    import ray

    return ask(actor, lambda: ray.get_runtime_context().get_node_id())


def normalized():
    return gymnasium.wrappers.NormalizeObservation(Walk())


class Witness:
    """Notes where JAX may run in the process that unpickles it."""

    def __reduce__(self):
        return os.getenv, ("JAX_PLATFORMS",)
