"""Playing episodes."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rltask import envs
from rltask.episodes.stacks import Stack
from rltask.episodes.trajectory import Trajectory, add_step, ending_of, show_stacks, split_step
from rltask.errors import InvalidData
from rltask.values import checks, fields

Policy = Callable[[Trajectory], tuple[Any, ...]]

_SUSPICIOUSLY_LONG = 1_000_000


class Game(NamedTuple):
    """An environment, and how it is played."""

    environment: envs.Environment
    observer: envs.Observer
    time_limit: int | None = None  # Truncates an episode after so many steps.
    cut_after: int | None = None  # Stops a trajectory after so many, and leaves its episode open.
    stack: Stack | None = None
    info_keys: tuple[str, ...] = ()
    extras_of_info: Callable[[Any], dict[str, Any] | None] | None = None


def play(
    env: envs.EnvSource, policy: Policy, dm_suite: bool = False, max_steps: int | None = None
) -> Trajectory:
    """Plays one episode. Its returns are not calculated, since that takes a gamma.

    Args:
        env: An id, an environment, or a function that makes one.
        policy: Takes the trajectory so far, and returns `(action, dist_inputs)`, or those and a
            dict of extras.
        dm_suite: Whether the environment follows dm_env. One that has specs is recognised.
        max_steps: Truncates the episode after so many steps.
    """
    check_policy(policy)
    max_steps = checks.optional_integer("max_steps", max_steps)
    with opened(env, dm_suite) as (environment, seed):
        game = Game(environment, envs.Observer(environment.observation_space), max_steps)
        return play_from(begin(game, seed), game, policy)


@contextlib.contextmanager
def opened(env: envs.EnvSource, dm_suite: bool) -> Iterator[tuple[envs.Environment, int | None]]:
    """Gives an environment and a seed for its episode. Closes it unless it is the caller's."""
    environment = envs.make(env, envs.Options(checks.flag("dm_suite", dm_suite)))
    if not envs.can_make(env):  # The caller has seeded it or not.
        yield environment, None
        return
    with contextlib.closing(environment):
        yield environment, checks.seed(None) % 2**31


def check_policy(policy: Policy) -> None:
    checks.function("policy", policy, "trajectory -> (action, dist_inputs)")


def checked_info_keys(keys: object) -> tuple[str, ...]:
    if not isinstance(keys, list | tuple) or not all(isinstance(key, str) for key in keys):
        raise checks.refuse("info_keys", keys, "it must be a list of names, such as ['lives'].")
    return tuple(dict.fromkeys(keys))


def next_seed(generator: np.random.Generator, action_space: Any) -> int:
    """Seeds the action space's samples, and returns a seed for the next episode.

    The generator's state is then all that a save needs to play the same next episodes.
    """
    episode_seed, action_seed = generator.integers(2**31, size=2).tolist()
    if hasattr(action_space, "seed"):
        action_space.seed(action_seed)
    return int(episode_seed)


def begin(game: Game, seed: int | None) -> Trajectory:
    trajectory = Trajectory(game.observer(game.environment.begin(seed)))
    show_stacks(trajectory, game.stack)
    return trajectory


def play_from(trajectory: Trajectory, game: Game, policy: Policy) -> Trajectory:
    """Extends a trajectory until its episode ends or it is cut, and returns it."""
    while not (trajectory.terminated or trajectory.truncated):
        if len(trajectory) - 1 == game.cut_after:
            break
        steps = trajectory.first_step + len(trajectory) - 1
        chosen, dist_inputs, extras = decision_of(policy(trajectory))
        action = fields.required("action", chosen)
        outcome = game.environment.act(action.copy_out(()))
        try:
            extras = joined_extras(extras, _recorded(game, outcome.info))
            gap = (
                None
                if outcome.discount is None
                else fields.as_gaps("discount", outcome.discount, ())
            )
            step = split_step(
                game.observer(outcome.observation), action.as_nest(), dist_inputs, extras, gap
            )
            ending = ending_of(
                outcome.terminated, steps + 1 == game.time_limit or outcome.truncated
            )
            add_step(trajectory, step, outcome.reward, ending, game.observer.narrowed)
        except InvalidData as error:
            raise at_step(steps, error) from None
        if steps + 1 == _SUSPICIOUSLY_LONG and not (game.time_limit or game.cut_after):
            message = (
                f"An episode has run for {steps + 1:,} steps. If it never ends, set max_steps."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return trajectory


def at_step(steps: int, error: InvalidData) -> InvalidData:
    return InvalidData(f"At step {steps} of the episode, {error}")


def decision_of(decision: Any) -> tuple[Any, Any, Any]:
    """Returns the action, dist_inputs and extras that a policy returned."""
    n = len(decision) if isinstance(decision, tuple) else 0
    if n != 2 and not (n == 3 and isinstance(decision[2], Mapping | None)):
        raise InvalidData(
            f"The policy returned {checks.brief(decision)}, but it must return a pair "
            "(action, dist_inputs), or those and a dict of extras. "
            "Use None if there are no dist_inputs."
        )
    if decision[0] is None:
        raise InvalidData(f"The policy's action is {decision[0]!r}. Return a number or array.")
    return decision[0], decision[1], decision[2] if n == 3 else None


def missing_info(key: str) -> InvalidData:
    return InvalidData(
        f"the environment's info has no {key!r}. "
        "Take that out of info_keys, or have a wrapper give it a default."
    )


def _recorded(game: Game, info: Any) -> dict[str, Any]:
    entries = {key: info.get(key) if isinstance(info, Mapping) else None for key in game.info_keys}
    for key, value in entries.items():
        if value is None:
            raise missing_info(key)
    return entries | (game.extras_of_info(info) or {}) if game.extras_of_info else entries


def joined_extras(extras: Any, recorded: dict[str, Any]) -> Any:
    """Returns the policy's extras with the entries that were recorded from the info."""
    if not (extras and recorded):
        return recorded or extras
    if shared := sorted(recorded.keys() & extras.keys()):
        raise InvalidData(f"both info_keys and the policy's extras have {shared}. Rename one.")
    return {**extras, **recorded}
