"""How DQN and SAC take turns at playing and learning, in one process or with runners on Ray."""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from rltask.collection.stepper import Context
from rltask.learners import networks
from rltask.learners.remote import MakeCollector
from rltask.task import RLTask
from rltask.values import checks


class Weights(NamedTuple):
    params: networks.Params
    left: float  # Of the first exploration: at 1 every action is random, and at 0 the final share.


def _epsilon(final: float, left: float) -> float:
    """Returns the share of random actions, with so much `left` of the first exploration."""
    return final + (1 - final) * left


class Explorer(abc.ABC):
    """A policy that takes a share of its actions at random. Each runner has a copy.

    Args:
        final_epsilon: The share once the first exploration is over.
        runner_epsilons: In its place, the first runner's and the last one's. Those between are
            spaced geometrically, as in Ape-X (Horgan and others, 2018; arXiv:1803.00933).
    """

    has_memory = False  # If so, it must see every step, also those with a random action.

    def __init__(self, final_epsilon: float, runner_epsilons: object) -> None:
        self._final, self._ends = final_epsilon, [final_epsilon] * 2
        if runner_epsilons is not None:
            if not (isinstance(runner_epsilons, list | tuple) and len(runner_epsilons) == 2):
                remedy = "it must be the first runner's and the last one's, such as (0.4, 0.001)."
                raise checks.refuse("runner_epsilons", runner_epsilons, remedy)
            self._ends = [checks.fraction("runner_epsilons", end) for end in runner_epsilons]
        self._sent: Any = None
        self._placed: Any = None

    @abc.abstractmethod
    def chosen(
        self, params: Any, observations: Any, context: Context, generator: np.random.Generator
    ) -> tuple[Any, Any]:
        """Returns the network's actions, and the extras to store with them."""

    @abc.abstractmethod
    def random(self, generator: np.random.Generator, n: int) -> Any:
        """Returns n actions."""

    def final_epsilons(self, n_runners: int | None) -> Any:
        """Returns each runner's, or with no runners this process's."""
        if n_runners is None:
            return np.array([self._final])
        (first, last), places = self._ends, np.linspace(0, 1, n_runners)
        return first ** (1 - places) * last**places

    def __call__(
        self, weights: Weights, observations: Any, context: Context, generator: np.random.Generator
    ) -> tuple[Any, None, Any]:
        n, epsilon = len(context.first), _epsilon(self._final, weights.left)
        n_random = int(np.count_nonzero(is_random := generator.random(n) < epsilon))
        if n_random == n and not self.has_memory:
            return self.random(generator, n), None, None
        observations = networks.numeric(observations)
        actions, extras = self.chosen(weights.params, observations, context, generator)
        if n_random:
            actions = np.array(actions)
            actions[is_random] = self.random(generator, n_random)
        return actions, None, extras

    def for_runner(self, index: int, n_runners: int) -> Callable[..., Any]:
        """Returns the policy of the runner that has this copy."""
        self._final = float(self.final_epsilons(n_runners)[index])
        return self._on_runner

    def _on_runner(self, weights: Weights, *arguments: Any) -> Any:
        if weights is not self._sent:  # Or JAX would copy the arrays at every step.
            self._sent, self._placed = (
                weights,
                Weights(jax.device_put(weights.params), weights.left),
            )
        return self(self._placed, *arguments)


class Rounds:
    """Plays a round, and then makes the draws that its steps have earned.

    So there is one draw for every `steps_per_draw` steps, however fast the runners are.

    Args:
        whole_episodes: Whether an epoch goes on to the end of an episode, unless that lasts for
            another whole epoch. A run then resumes exactly even where an open episode cannot be
            played again.
    """

    def __init__(
        self,
        task: RLTask,
        explorer: Explorer,
        collector: MakeCollector | None,
        *,
        steps_per_epoch: int,
        steps_per_round: int,
        steps_per_draw: int,
        learning_starts: int,
        whole_episodes: bool = False,
    ) -> None:
        self._task, self._explorer = task, explorer
        self._period, self._round, self._interval = steps_per_epoch, steps_per_round, steps_per_draw
        self._learning_starts, self._overtime = learning_starts, steps_per_epoch * whole_episodes
        self._collector = collector and collector(explorer)

    def epsilon(self, left: float) -> float:
        """Returns the share of random actions, as a mean over the runners."""
        n_runners = self._collector.n_runners if self._collector else None
        final = self._explorer.final_epsilons(n_runners).mean()
        return float(_epsilon(final, left))

    def run(
        self,
        epoch: int,
        generator: np.random.Generator,
        weights: Callable[[], Weights],
        learn: Callable[[], list[jax.Array]],
    ) -> tuple[list[float], list[jax.Array]]:
        """Returns the total returns of an epoch's episodes, and all that `learn` has returned."""
        task, interval = self._task, self._interval
        goal = (task.n_interactions() // self._period + 1) * self._period
        returns: list[float] = []
        ended: list[float] = []
        history: list[jax.Array] = []
        while (before := task.n_interactions()) < goal + (0 if ended else self._overtime):
            if self._collector:
                ended = self._collector.collect(weights(), self._round, epoch)
            else:
                policy = functools.partial(self._explorer, weights(), generator=generator)
                ended = task.collect_steps(policy, self._round, epoch)
            returns += ended
            since = max(before, self._learning_starts - 1)
            for _ in range(task.n_interactions() // interval - since // interval):
                history += learn()
        return returns, history
