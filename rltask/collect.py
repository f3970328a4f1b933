"""Playing episodes."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from rltask import checks, envs, fields
from rltask.errors import InvalidData
from rltask.trajectory import Trajectory

Policy = Callable[[Trajectory], tuple[Any, Any]]

_SUSPICIOUSLY_LONG = 1_000_000


def play(
    env: envs.EnvSource, policy: Policy, dm_suite: bool = False, max_steps: int | None = None
) -> Trajectory:
    """Plays one episode. Its returns are not calculated, since that takes a gamma.

    Args:
        env: An id, an environment, or a function that makes one.
        policy: Takes the trajectory so far, and returns `(action, dist_inputs)`.
        dm_suite: Whether the environment follows dm_env. One that has specs is recognised.
        max_steps: Truncates the episode after so many steps.
    """
    check_policy(policy)
    max_steps = checks.optional_integer("max_steps", max_steps)
    environment = envs.make(env, checks.flag("dm_suite", dm_suite))
    if not envs.can_make(env):  # The caller's, who has seeded it or not.
        return play_episode(environment, policy, max_steps, seed=None)
    try:
        return play_episode(environment, policy, max_steps, checks.seed(None) % 2**31)
    finally:
        environment.close()


def check_policy(policy: Policy) -> None:
    checks.function("policy", policy, "trajectory -> (action, dist_inputs)")


def play_episode(
    environment: envs.Environment, policy: Policy, max_steps: int | None, seed: int | None
) -> Trajectory:
    trajectory = Trajectory(environment.reset(seed))
    while not (trajectory.terminated or trajectory.truncated):
        steps = len(trajectory)  # Counting the one about to be taken.
        decision = policy(trajectory)
        if not isinstance(decision, tuple) or len(decision) != 2:
            raise InvalidData(
                f"The policy returned {checks.brief(decision)}, but it must return a pair "
                "(action, dist_inputs). Use None if there are no dist_inputs."
            )
        if (action := fields.split("action", decision[0])) is None:
            raise InvalidData(f"The policy's action is {decision[0]!r}. Return a number or array.")
        outcome = _step(environment, action)
        try:
            trajectory.extend(
                action.structure.build(iter(action.columns)),
                decision[1],
                outcome.reward,
                outcome.observation,
                terminated=outcome.terminated,
                truncated=steps == max_steps or outcome.truncated,
            )
        except InvalidData as error:
            raise InvalidData(f"At step {steps - 1} of the episode, {error}") from None
        if steps == _SUSPICIOUSLY_LONG and max_steps is None:
            message = f"An episode has run for {steps:,} steps. If it never ends, set max_steps."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return trajectory


def _step(environment: envs.Environment, action: fields.Field) -> envs.Outcome:
    # The environment gets a copy, since some clip their action in place.
    given = action.structure.build(leaf.copy()[()] for leaf in action.columns)
    if isinstance(given, np.bool_) and hasattr(environment.action_space, "n"):
        given = np.int64(given)  # A Discrete space takes Python's booleans, but not NumPy's.
    try:
        return environment.step(given)
    except Exception as error:
        error.add_note(
            f"The environment was given the action {checks.brief(given)}. "
            f"Its action space is {environment.action_space}."
        )
        raise


def play_seeded(
    environment: envs.Environment,
    policy: Policy,
    max_steps: int | None,
    generator: np.random.Generator,
    action_space: Any,
) -> Trajectory:
    """Seeds the episode and the action space's samples, and plays.

    The generator's state is then all that a save needs to play the same next episodes.
    """
    episode_seed, action_seed = generator.integers(2**31, size=2).tolist()
    if hasattr(action_space, "seed"):
        action_space.seed(action_seed)
    return play_episode(environment, policy, max_steps, episode_seed)
