"""Looking beneath an environment's wrappers."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np


def of(env: Any) -> list[Any]:
    """Returns it and all that it wraps, outermost first. A vector wraps its first environment."""
    found: list[Any] = []
    while env is not None and not any(env is own for own in found):
        found.append(env)
        own = getattr(env, "__dict__", {})
        is_wrapper = getattr(env, "unwrapped", env) is not env
        is_vector = type(env).__name__ == "SyncVectorEnv"
        env = own["envs"][0] if is_vector else own.get("env") if is_wrapper else None
    return found


def in_this_process(env: Any) -> Any:
    """Returns the environment, with a SyncVectorEnv in place of any AsyncVectorEnv."""
    import gymnasium

    *wrappers, base = of(env)
    if not isinstance(base, gymnasium.vector.AsyncVectorEnv):
        return env
    base.close()
    mode = {name: vars(base)[name] for name in vars(base).keys() & {"autoreset_mode"}}
    same = gymnasium.vector.SyncVectorEnv(base.env_fns, **mode)
    if not wrappers:
        return same
    wrappers[-1].env = same
    return env


@contextlib.contextmanager
def own_rewards(env: Any) -> Iterator[list[float]]:
    """Gives a list that gathers the rewards before any wrapper changes them, if there is one.

    What `make` got from the registry is the environment itself, even if that is a wrapper.
    """
    rewards: list[float] = []
    layers = of(env)
    made = [own for own in layers if type(own).__name__ == "OrderEnforcing"]
    inner = (made or layers)[-1]
    if inner is env:
        yield rewards
        return
    step = inner.step

    def noting(action: Any) -> Any:
        rewards.append(float(np.ravel((outcome := step(action))[1])[0]))
        return outcome

    inner.step = noting
    try:
        yield rewards
    finally:
        inner.step = step
