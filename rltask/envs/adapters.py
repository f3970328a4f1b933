"""Gymnasium, gym of any age, duck-typed environments and dm_env behind one interface."""

import abc
import functools
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rltask.envs import dtypes
from rltask.envs.spaces import widest_bounds, with_declared_parts
from rltask.errors import InvalidData
from rltask.values import checks, fields, nest


class Outcome(NamedTuple):
    """What follows an action."""

    observation: Any
    reward: Any
    terminated: Any
    truncated: Any
    info: Any = None
    discount: float | None = None  # Only from an environment that has given one other than 1.


class Environment(abc.ABC):
    """What playing needs of an environment."""

    _has_discounts = False

    def __init__(self, env: Any) -> None:
        self.env = env

    @abc.abstractmethod
    def reset(self, seed: int | None) -> Any:
        """Starts an episode, seeded if the environment can be, and returns its observation."""

    @abc.abstractmethod
    def step(self, action: Any) -> Outcome: ...

    def begin(self, seed: int | None) -> Any:
        """Resets, and returns the first observation in the structure that later ones will have."""
        observation = self.reset(seed)
        if not isinstance(observation, Mapping):
            return observation
        return with_declared_parts(self.observation_space, observation)

    def act(self, action: Any) -> Outcome:
        """Takes a step. Give it a copy of the action, since some environments clip it in place."""
        given = self._in_own_dtypes(action)
        try:
            return self.step(given)
        except Exception as error:
            error.add_note(
                f"The environment was given the action {checks.brief(given)}. "
                f"Its action space is {self.action_space}."
            )
            raise

    def _in_own_dtypes(self, action: Any) -> Any:
        return dtypes.for_environment(self.action_space, action)

    def _dm_outcome(self, timestep: Any) -> Outcome:
        is_last = int(timestep.step_type) == 2  # dm_env.StepType.LAST
        parts = (
            fields.as_array(x, "discount") for x in nest.flatten(timestep.discount, "discount")[1]
        )
        values = {value for part in parts for value in part.ravel().tolist()}
        if not all(abs(value) <= 1 for value in values) or (len(values) > 1 and not is_last):
            raise InvalidData(
                f"The environment's discount is {checks.brief(timestep.discount)}, but it must be "
                "one number from -1 to 1. Have a wrapper choose one."
            )
        terminated = is_last and not any(values)
        discount = values.pop() if len(values) == 1 else 1.0
        self._has_discounts |= discount != 1 and not terminated
        ending = terminated, is_last and not terminated
        return Outcome(
            timestep.observation,
            timestep.reward,
            *ending,
            None,
            discount if self._has_discounts else None,
        )

    @property
    def action_space(self) -> Any:
        return getattr(self.env, "action_space", None)

    @property
    def observation_space(self) -> Any:
        return getattr(self.env, "observation_space", None)

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


class _Gym(Environment):
    """Gymnasium and gym, with five values from `step` or four."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._takes_seed = _takes_seed(env)

    def reset(self, seed: int | None) -> Any:
        if seed is not None and self._takes_seed:
            result = self.env.reset(seed=seed)
        else:
            if seed is not None and callable(getattr(self.env, "seed", None)):
                self.env.seed(seed)
            result = self.env.reset()
        if _is_dm_timestep(result):
            return result.observation
        return result[0] if self._has_info(result) else result

    def _has_info(self, result: Any) -> bool:
        """Tells `(observation, info)` from an old gym's observation that looks the same."""
        if type(result) is not tuple or len(result) != 2:
            return False
        if not isinstance(result[1], Mapping | None):
            return False
        parts = getattr(self.observation_space, "spaces", None)
        if isinstance(parts, tuple) and len(parts) == 2:
            keys = getattr(parts[1], "spaces", None)
            return not isinstance(keys, Mapping) or set(keys) != set(result[1] or ())
        return True

    def step(self, action: Any) -> Outcome:
        result = self.env.step(action)
        if _is_dm_timestep(result):  # Also four values, so look for it first.
            return self._dm_outcome(result)
        if not isinstance(result, tuple | list) or len(result) not in (4, 5):
            raise InvalidData(
                f"The environment's step returned {checks.brief(result)}, but it must return "
                "(observation, reward, terminated, truncated, info) or "
                "(observation, reward, done, info)."
            )
        if len(result) == 5:
            return Outcome(*result)
        observation, reward, done, info = result
        said = info.get("TimeLimit.truncated") if isinstance(info, Mapping) else None
        timed_out = fields.as_flag("info['TimeLimit.truncated']", said or False)
        return Outcome(observation, reward, False if timed_out else done, timed_out and done, info)


class _DmEnv(Environment):
    """dm_env, whose interface has no seed. Its specs are shown as Gymnasium spaces."""

    def reset(self, seed: int | None) -> Any:
        return self._checked(self.env.reset()).observation

    def step(self, action: Any) -> Outcome:
        return self._dm_outcome(self._checked(self.env.step(action)))

    def _in_own_dtypes(self, action: Any) -> Any:
        """Returns an action in the spec's dtypes, floats too: a spec refuses another width."""
        return dtypes.for_environment(self._action_spec, action, rounds=True)

    @functools.cached_property
    def _action_spec(self) -> Any:
        return self.env.action_spec() if hasattr(self.env, "action_spec") else None

    @staticmethod
    def _checked(result: Any) -> Any:
        if not _is_dm_timestep(result):
            raise InvalidData(
                f"The environment returned {checks.brief(result)}, not a dm_env TimeStep. "
                "For a Gymnasium or gym environment, use dm_suite=False."
            )
        return result

    @functools.cached_property
    def action_space(self) -> Any:
        return self._space("action_spec", super().action_space)

    @functools.cached_property
    def observation_space(self) -> Any:
        return self._space("observation_spec", super().observation_space)

    def _space(self, method: str, default: Any) -> Any:
        return _space_of(getattr(self.env, method)()) if hasattr(self.env, method) else default


def adapt(env: Any, dm_suite: bool) -> Environment:
    """Wraps an environment object in the adapter for its API."""
    if not (callable(getattr(env, "reset", None)) and callable(getattr(env, "step", None))):
        raise checks.refuse(
            "env",
            env,
            "it has no reset and step. Give an id, an environment or a function that makes one.",
        )
    has_agents = hasattr(env, "possible_agents") or hasattr(type(env), "num_agents")  # PettingZoo
    if has_agents and callable(getattr(env, "action_space", None)):
        raise checks.refuse("env", env, f"a task plays one agent. {fields.ONE_AGENT}")
    is_dm = dm_suite or (hasattr(env, "action_spec") and not hasattr(env, "action_space"))
    return _DmEnv(env) if is_dm else _Gym(env)


def _takes_seed(env: Any) -> bool:
    """Says whether an environment's `reset` takes a `seed`.

    Old gym's wrappers accept any keyword and pass it to a reset that may accept none.
    """
    for layer in (env, getattr(env, "unwrapped", env)):
        try:
            parameters = inspect.signature(layer.reset).parameters
        except (TypeError, ValueError):
            return False
        if "seed" in parameters:
            return True
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            return False
    return not callable(getattr(env, "seed", None))


def _is_dm_timestep(result: Any) -> bool:
    return hasattr(result, "step_type") and hasattr(result, "discount")


def _space_of(spec: Any) -> Any:
    from gymnasium import spaces

    if isinstance(spec, Mapping):
        return spaces.Dict({key: _space_of(part) for key, part in spec.items()})
    if isinstance(spec, tuple | list):
        return spaces.Tuple([_space_of(part) for part in spec])
    if hasattr(spec, "num_values"):
        return spaces.Discrete(int(spec.num_values))
    dtype = np.dtype(spec.dtype)
    widest = widest_bounds(dtype)
    low = np.full(spec.shape, getattr(spec, "minimum", widest[0]), dtype)
    high = np.full(spec.shape, getattr(spec, "maximum", widest[1]), dtype)
    return spaces.Box(low, high, spec.shape, dtype.type)
