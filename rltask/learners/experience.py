"""The batches of DQN and SAC: by priority, with hindsight, and mixed with demonstrations."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import gin
import numpy as np

from rltask import samplers
from rltask.checkpoint import StrPath
from rltask.collection import task_state
from rltask.distributed import ShardedStore
from rltask.envs import layers
from rltask.episodes.trajectory import Trajectory
from rltask.errors import InvalidFile, NotEnoughData
from rltask.learners import leaves, networks, report
from rltask.learners.fitting import DataCheck
from rltask.learners.setup import digest_of
from rltask.replay import ReplayStore
from rltask.task import RLTask, player_of
from rltask.values import checks
from rltask.views.hindsight import Hindsight
from rltask.views.mixing import mix

Demonstrations: TypeAlias = ReplayStore | Sequence[Trajectory] | StrPath

_LEAST_PRIORITY = 1e-6  # A step with no error must still be drawn again.
_FIELDS = ("observations", "actions", "rewards", "discounts", "next_observations")
_OF_REWARDS = "RewardWrapper", "NormalizeReward"  # Gymnasium's wrappers that change rewards.
_bound_hindsight: Callable[..., Hindsight]
_bound_hindsight = gin.external_configurable(Hindsight, module="rltask")


class Experience:
    """Draws a learner's batches, of this shape, and takes their errors back.

    The task's save has all of its state: demonstrations are drawn uniformly, by each epoch's seed.

    Args:
        store: Holds the steps in place of the task's own store.
        view: Takes a store, the shape and a `sampler`, and makes a stream in place of transitions.
    """

    def __init__(
        self,
        task: RLTask,
        shape: tuple[int, ...],
        n_step: int,
        prioritized: bool,
        alpha: float,
        beta: float,
        hindsight: bool | Hindsight,
        demonstrations: Demonstrations | None,
        store: ShardedStore | None = None,
        view: Callable[..., Iterator[Any]] | None = None,
    ) -> None:
        sampler = samplers.Prioritized(alpha, beta)
        self._sampler = sampler if checks.flag("prioritized", prioritized) else None
        self._task, self._store, self._first_beta = task, store or task.store, sampler.beta
        given = None if demonstrations is None else _as_store(task, demonstrations)
        self._check = DataCheck(task, given)
        self._content = "none" if given is None else digest_of(list(given.trajectories()))
        self.example = self._check.example.observations
        options: Any = {"fields": _FIELDS, "n_step": n_step, "goals": _goals(task, hindsight)}
        self._played: Any = slice(None)  # The rows that it has played ...
        self.shown: Any = slice(None)  # ... and those to imitate.
        self._given = None
        if given is not None:
            half = checks.integer("batch_size", shape[-1], least=2) // 2
            self._given = functools.partial(
                given.transitions, (*shape[:-1], half), stack=task.store.stack, **options
            )
            self._check(drawn := networks.numeric(next(self._given(seed=0))), "demonstrations")
            if lacking := leaves.named(self.example).keys() - leaves.named(drawn.observations):
                remedy = f"they lack observations/{'/'.join(min(lacking))}, which the task has."
                raise checks.refuse("demonstrations", demonstrations, remedy)
            shape = *shape[:-1], shape[-1] - half
        view = view or functools.partial(type(self._store).transitions, **options)
        self._own: Any = view(self._store, shape, sampler=self._sampler)
        self._batches = self._own

    def begin(self, epoch: int) -> None:
        """Call it before each epoch's draws."""
        notes = self._store.metadata  # A resumed run has the saved ones.
        if (before := notes.get("demonstrations_used", "none")) != self._content:
            notes["demonstrations_used"] = self._content
            if epoch > 1:
                now = f"From epoch {epoch} on they are {self._content}"
                report.say(f"The demonstrations have changed. {now}, in place of {before}.")
        if self._given:
            seed = np.random.SeedSequence([self._task.seed, epoch]).generate_state(1)[0]
            self._batches = mix([self._own, self._given(seed=seed)])
            is_shown = np.atleast_2d(self._batches.sources)[0] == 1
            self._played, self.shown = np.flatnonzero(~is_shown), np.flatnonzero(is_shown)

    def draw(self, progress: float) -> Any:
        """Returns a batch without text, or None if no window is complete. Beta rises to 1 at 1."""
        if self._sampler:
            self._sampler.beta = min(self._first_beta + (1 - self._first_beta) * progress, 1)
        try:
            batch = networks.numeric(next(self._batches))
        except NotEnoughData:
            return None
        self._check(batch)
        if self._sampler and self._given:  # So that each half counts the same.
            batch.weights[..., self.shown] = batch.weights[..., self._played].mean()
        return batch

    def prioritize(self, keys: Any, errors: Any) -> None:
        # After divergence the run loop has the better message.
        if self._sampler and np.isfinite(sizes := np.abs(np.asarray(errors))).all():
            own = self._played
            self._store.update_priorities(keys[..., own, :], sizes[..., own] + _LEAST_PRIORITY)


def _as_store(task: RLTask, given: Any) -> ReplayStore:
    """Returns the demonstrations in a store that has the task's gamma, and its stack or none."""
    is_path = isinstance(given, str | os.PathLike)
    try:
        store = task_state.read(player_of(task), given) if is_path else given
    except InvalidFile as error:
        raise InvalidFile(
            f"The demonstrations are no sound save. {error} Make a table into a store with "
            "rltask.datasets.from_steps, or flat arrays with from_d4rl, and give that or its save."
        ) from None
    fitting = (task.gamma, None), (task.gamma, task.store.stack)
    if not (isinstance(store, ReplayStore) and (store.gamma, store.stack) in fitting):
        listed = store.trajectories() if isinstance(store, ReplayStore) else store
        if not isinstance(listed, Sequence) or not all(isinstance(t, Trajectory) for t in listed):
            remedy = "it must be a ReplayStore, the path of a saved one, or a list of Trajectory."
            raise checks.refuse("demonstrations", given, remedy)
        (store := ReplayStore(gamma=task.gamma, seed=0)).add(listed)
    if not store.n_steps:
        raise checks.refuse("demonstrations", given, "they have no steps. Give None for none.")
    return store


def _goals(task: RLTask, given: object) -> Hindsight | None:
    """With True, the environment's own functions stand in for those that gin has not bound."""
    if isinstance(given, Hindsight):
        return given
    if given not in (True, False):
        remedy = "it must be True, False or a Hindsight. Bind its settings, as Hindsight.share."
        raise checks.refuse("hindsight", given, remedy)
    if not given:
        return None
    if "reward" in (bound := gin.get_bindings("rltask.Hindsight", resolve_references=False)):
        return _bound_hindsight()
    problem = f"{task.env_name} lacks compute_reward or compute_terminated."
    for env in layers.of(task.env):
        if hasattr(env, "compute_reward") and hasattr(env, "compute_terminated"):
            own = {"terminated": functools.partial(_terminated, env, task.info_keys)}
            return _bound_hindsight(env.compute_reward, **{} if "terminated" in bound else own)
        if any(kind.__name__.endswith(_OF_REWARDS) for kind in type(env).__mro__):
            problem = f"compute_reward does not know of the wrapper {type(env).__name__}."
            break
    remedy = "Bind Hindsight.reward, and Hindsight.terminated if a goal ends an episode."
    raise checks.refuse("hindsight", given, f"{problem} {remedy}")


def _terminated(env: Any, keys: Sequence[str], achieved: Any, desired: Any, extras: Any) -> Any:
    """Asks row by row, since Gymnasium-Robotics gives one answer for a whole batch."""
    infos = ({key: extras[key][i] for key in keys} for i in range(len(achieved)))
    return list(map(env.compute_terminated, achieved, desired, infos))
