"""Gymnasium wrappers for users."""

from typing import Any

import gymnasium

from rltask.values import checks, fields


class ObserveActionMask(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Observes {"observation": as before, "action_mask": info[key]}, for Discrete actions.

    So a policy has the mask before it acts, and it is stored with the step that it applies to.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], key: str = "action_mask") -> None:
        if not isinstance(getattr(env, "action_space", None), gymnasium.spaces.Discrete):
            raise checks.refuse(
                "env", env, "it must be one Gymnasium environment, with Discrete actions."
            )
        super().__init__(env)
        self._key, self._space = key, gymnasium.spaces.MultiBinary([int(env.action_space.n)])  # type: ignore[attr-defined]
        self.observation_space = gymnasium.spaces.Dict(
            observation=env.observation_space, action_mask=self._space
        )

    def reset(self, **options: Any) -> Any:
        return self._joined(*self.env.reset(**options))

    def step(self, action: Any) -> Any:
        return self._joined(*self.env.step(action))

    def _joined(self, observation: Any, *rest: Any) -> tuple[Any, ...]:
        if self._key not in (info := rest[-1]):
            raise checks.refuse("key", self._key, f"the environment's info has only {list(info)}.")
        mask = fields.as_flags(f"info[{self._key!r}]", info[self._key]).astype(self._space.dtype)
        return {"observation": observation, "action_mask": mask}, *rest
