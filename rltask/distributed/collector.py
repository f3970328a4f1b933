"""RayCollector: a task's environments, stepped by actors."""

import contextlib
import inspect
import logging
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import gin

from rltask.distributed import cluster
from rltask.distributed.runner import Haul, Policy, Recipe, Runner
from rltask.distributed.store import ShardedStore
from rltask.episodes.trajectory import OPEN, Record
from rltask.replay import core_of
from rltask.task import RLTask, player_of
from rltask.values import checks, settings


class _Flight(NamedTuple):
    runner: int
    version: int
    call: tuple[Any, ...]


def _check_policy(policy: Policy) -> None:
    wanted = "(params, observations, context, generator) -> (actions, dist_inputs)"
    checks.function("policy", policy, wanted)
    try:
        with contextlib.suppress(ValueError):  # Some built-ins have no signature.
            inspect.signature(policy).bind(*range(4))
    except TypeError:
        raise checks.refuse("policy", policy, f"it must take four arguments: {wanted}.") from None


def _check_store(store: object, task: RLTask) -> None:
    gamma, stack = task.gamma, task.store.stack
    theirs = store if isinstance(store, ShardedStore) else None
    if store is not None and not (theirs and (theirs.gamma, theirs.stack) == (gamma, stack)):
        remedy = f"it must be a ShardedStore with gamma={gamma} and stack={stack}."
        raise checks.refuse("store", store, remedy)
    if theirs and task.dtypes and theirs.dtypes != task.dtypes:
        raise checks.refuse("store", store, "its dtypes differ. Make it with dtypes=task.dtypes.")


@gin.configurable(module="rltask", denylist=["task", "policy", "store"])
@settings.fixed_arguments
class RayCollector:
    """Runners that each step `task.n_envs` copies of a task's environment.

    Args:
        task: Its settings are the runners', its generator seeds them, and it gets their steps.
        policy: Takes `(params, observations, context, generator)`, and returns what a batched
            policy does. Each runner has a copy, and should take all randomness from `generator`.
        n_runners: How many actors play.
        max_staleness: 0 is synchronous. With more, the runners play on between calls, and a step
            comes from parameters at most so many calls old. `extras["policy_version"]` says which.
        store: A ShardedStore, to get the steps in place of the task's own store.
        actor_options: Ray's, for each runner, such as `{"num_cpus": 1}`.
        timeout: The seconds after which waiting for a runner raises. None waits for ever.
    """

    def __init__(
        self,
        task: RLTask,
        policy: Policy,
        n_runners: int = 2,
        *,
        max_staleness: int = 0,
        store: ShardedStore | None = None,
        actor_options: Mapping[str, Any] | None = None,
        timeout: float | None = cluster.TIMEOUT,
    ) -> None:
        if not isinstance(task, RLTask):
            raise checks.refuse("task", task, "it must be a rltask.RLTask.")
        _check_policy(policy)
        _check_store(store, task)
        self._task, self._store, self._core = task, store, core_of(store or task.store)
        self._n_runners = checks.integer("n_runners", n_runners)
        self._max_staleness = checks.integer("max_staleness", max_staleness, least=0)
        self.version = 0  # Of the last parameters: how often `collect` has been called.
        self.restarts = 0
        self._flights: dict[Any, _Flight] = {}  # By the reference to its Haul.
        # Each runner's open episodes: their ids there, and in the store.
        self._open: list[dict[int | None, int]] = [{} for _ in range(self._n_runners)]
        self._recipe = [cluster.ray().put(Recipe.of(task, policy))]
        self._runners = cluster.Actors(Runner, self._n_runners, actor_options, timeout)
        try:
            calls = [(at, "start", self._recipe) for at in range(self._n_runners)]
            sent = [self._runners.send(*call) for call in calls]
            self._lives = [self._runners.call(*call, sent=sent[call[0]]) for call in calls]
        except BaseException:
            self.close()
            raise

    @property
    def n_runners(self) -> int:
        return self._n_runners

    def collect(self, params: Any, n_steps: int, epoch_id: int = 1) -> list[float]:
        """Sends new parameters, and stores about `n_steps` steps in an epoch.

        Returns the total returns of the episodes that ended. The others are cut, and go on. Each
        round of a runner's is `collect_steps` of `n_steps / n_runners`.
        """
        n_steps = -(-checks.integer("n_steps", n_steps) // self._n_runners)
        epoch_id = self._core.checked_epoch("epoch_id", epoch_id)
        self._runners.check_open()
        jax = sys.modules.get("jax")
        shared = cluster.ray().put(jax.device_get(params) if jax else params)
        self.version += 1
        oldest = self.version - self._max_staleness
        # Older ones are left only by a call that raised.
        self._flights = {a: own for a, own in self._flights.items() if own.version >= oldest}
        busy = {flight.runner for flight in self._flights.values()}
        for runner in range(self._n_runners):
            if runner not in busy:
                self._launch(runner, shared, n_steps)
        if not self._max_staleness:
            return self._land(list(self._flights), epoch_id)
        returns, rounds = [], 0
        while awaited := [
            answer
            for answer, flight in self._flights.items()
            if rounds < self._n_runners or flight.version == oldest  # Later it would be too stale.
        ]:
            [answer] = self._runners.wait(awaited, 1)
            runner, rounds = self._flights[answer].runner, rounds + 1
            returns += self._land([answer], epoch_id)
            self._launch(runner, shared, n_steps)
        return returns

    def _launch(self, runner: int, params: Any, n_steps: int) -> None:
        seed = int(player_of(self._task).generators.collecting.integers(2**63))
        recorded = self.version if self._max_staleness else None
        statistics = player_of(self._task).normalizers.read()
        call = runner, "play", self._recipe, params, n_steps, seed, recorded, statistics
        self._flights[self._runners.send(*call)] = _Flight(runner, self.version, call)

    def _land(self, answers: list[Any], epoch: int) -> list[float]:
        """Stores these rounds in this order, all or none."""
        flights = {answer: self._flights.pop(answer) for answer in answers}
        hauls: list[Haul] = [self._runners.call(*f.call, sent=a) for a, f in flights.items()]
        runners = [flight.runner for flight in flights.values()]
        records = [r for pair in zip(runners, hauls, strict=True) for r in self._adopted(*pair)]
        returns, task = [total for haul in hauls for total in haul.returns], self._task
        player_of(task).observer.narrowed.update(*(haul.narrowed for haul in hauls))
        self._core.allow_narrowing(player_of(task).observer.narrowed)
        if records:
            (self._store or self._core).write(epoch, records)
        player_of(task).n_interactions += sum(record.steps for record in records)
        player_of(task).n_trajectories += len(returns)
        player_of(task).normalizers.write(hauls[0].statistics)  # For its saves, and for `play`.
        return returns

    def _adopted(self, runner: int, haul: Haul) -> list[Record]:
        """Returns a haul's records under the ids that their episodes have in the store."""
        before, self._open[runner] = self._open[runner], {}
        if haul.life != self._lives[runner]:
            self._lives[runner], before, self.restarts = haul.life, {}, self.restarts + 1
            message = "Runner %d died and was restarted. Its open episodes end where they were cut."
            logging.getLogger("rltask").warning(message, runner)
        core, records = self._core, []
        for record in haul.records:
            own = before[record.episode_id] = before.get(record.episode_id) or core.new_episode_id()
            if record.ending == OPEN:
                self._open[runner][record.episode_id] = own
            records.append(record._replace(episode_id=own))
        return records

    def close(self) -> None:
        """Ends the runners. Steps that they have not handed over are dropped."""
        self._flights = {}
        self._runners.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
