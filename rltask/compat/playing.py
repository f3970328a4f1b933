"""Playing, with the policies and the `info` of Trax 1.4.1."""

from collections.abc import Callable, Mapping
from typing import Any

from rltask import envs
from rltask.collection import collect
from rltask.compat.timesteps import EnvInfo
from rltask.compat.trajectory import Trajectory, viewing
from rltask.episodes import trajectory as plain
from rltask.episodes import trax_masks
from rltask.values import checks

Policy = Callable[[Trajectory], Any]


def play(
    env: Any,
    policy: Policy,
    dm_suite: bool = False,
    max_steps: int | None = None,
    last_observation: Any = None,
) -> Trajectory:
    """Plays until the episode is done, or for `max_steps`. The returns are not calculated.

    Args:
        policy: Takes the trajectory so far, and returns `(action, dist_inputs)`.
        last_observation: Goes on from this, without a reset.
    """
    adapted = core_policy(policy)
    max_steps = checks.optional_integer("max_steps", max_steps, least=0)
    with collect.opened(env, dm_suite) as (environment, seed):
        game = collect.Game(
            environment,
            envs.Observer(environment.observation_space),
            cut_after=max_steps,
            extras_of_info=masks_of,
        )
        is_new = last_observation is None
        start = collect.begin(game, seed) if is_new else plain.Trajectory(last_observation)
        return viewing(collect.play_from(start, game, adapted))


def core_policy(policy: Policy) -> collect.Policy:
    collect.check_policy(policy)  # type: ignore[arg-type]

    def adapted(trajectory: plain.Trajectory) -> Any:
        decision = policy(viewing(trajectory, is_shared=True))
        return tuple(decision) if isinstance(decision, list) else decision

    return adapted


def masks_of(info: Any) -> dict[str, Any] | None:
    if not info or not isinstance(info, Mapping):
        return None
    return trax_masks.as_extras(1, *(info.get(name, 1) for name in EnvInfo._fields))
