"""Playing an agent's episodes for their returns."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rltask import envs
from rltask.envs import layers
from rltask.episodes.trajectory import Trajectory
from rltask.learners.agent import Agent


class Episode(NamedTuple):
    total_return: float  # Of the environment's own rewards, before any wrapper scales or clips.
    steps: int
    is_stopped: bool  # Whether `max_steps` ended it, and not the environment or the run's limit.


def episodes(agent: Agent, max_steps: int, watch: Callable[[], None]) -> Iterator[Episode]:
    """Plays one greedy episode after another. It calls `watch` at each of their observations."""
    task = agent.task
    limits = [task.time_limit, *map(envs.time_limit_of, layers.of(task.env))]

    def policy(trajectory: Trajectory) -> Any:
        if len(trajectory) == 1:  # A wrapper's reset may take steps.
            rewards.clear()
        watch()
        return agent.policy(trajectory)

    while True:
        with layers.own_rewards(task.env) as rewards:
            played = task.play(policy, max_steps)
        watch()
        steps = len(played) - 1
        is_stopped = played.truncated and steps == max_steps and steps not in limits
        yield Episode(sum(rewards) if rewards else played.total_return, steps, is_stopped)
