"""RayCollector: a task's environments, stepped by actors."""

import contextlib
import inspect
import logging
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import gin

from rltask.distributed import cluster, parcels
from rltask.distributed.parcels import Shipment
from rltask.distributed.runner import Haul, Policy, Post, Recipe, Runner, Turn
from rltask.distributed.store import ShardedStore
from rltask.errors import ClusterError
from rltask.replay import core_of
from rltask.store import Joiner, Store
from rltask.task import RLTask, player_of
from rltask.values import checks, settings


class _Flight(NamedTuple):
    runner: int
    version: int
    call: tuple[Any, ...]


class _Chain(NamedTuple):
    """A runner's consecutive rounds that have all been stored. Only those join their episodes."""

    source: str  # Its name in the store.
    last: tuple[str, int]  # The life and the round.


class _OwnStore:
    """Takes rounds into the task's own store, as a ShardedStore does into its shards."""

    def __init__(self, core: Store) -> None:
        self._core, self._joiner = core, Joiner(core)

    def receive(self, epoch: int, shipments: Sequence[Shipment], _: set[str]) -> list[int]:
        given = [(own.source, parcel) for own in shipments for parcel in own.parcels.values()]
        with self._core.entered():
            self._joiner.write(epoch, [p for own in parcels.opened(given) for p in own or ()])
        return []

    def leave(self, sources: Iterable[str]) -> None:
        with self._core.entered():
            self._joiner.leave(sources)


def _check_policy(policy: Policy) -> None:
    wanted = "(params, observations, context, generator) -> (actions, dist_inputs)"
    checks.function("policy", policy, wanted)
    try:
        with contextlib.suppress(ValueError):  # Some built-ins have no signature.
            inspect.signature(policy).bind(*range(4))
    except TypeError:
        raise checks.refuse("policy", policy, f"it must take four arguments: {wanted}.") from None


def _check_store(store: object, task: RLTask) -> None:
    if store is None:
        return
    if not isinstance(store, ShardedStore):
        raise checks.refuse("store", store, "it must be a ShardedStore, or None.")
    store.check_open()
    for name in ["gamma", "stack"] + ["dtypes"] * bool(task.dtypes):
        if (own := getattr(store, name)) != (wanted := getattr(task.store, name)):
            remedy = f"it has {name}={own}. Make it with the task's {name}={wanted}."
            raise checks.refuse("store", store, remedy)


@gin.configurable(module="rltask", denylist=["task", "policy", "store"])
@settings.fixed_arguments
class RayCollector:
    """Runners that each step `task.n_envs` copies of a task's environment.

    Args:
        task: Its settings are the runners', its generator seeds them, and it gets their steps.
        policy: Takes `(params, observations, context, generator)`, and returns what a batched
            policy does. Each runner has a copy, and should take all randomness from `generator`.
            If it has a method `for_runner(index, n_runners)`, each plays what that returns.
        n_runners: How many actors play.
        max_staleness: 0 is synchronous. With more, the runners play on between calls, and a step
            comes from parameters at most so many calls old. `extras["policy_version"]` says which.
        store: A ShardedStore, to get the steps in place of the task's own store. They then go
            from the runners to the shards, and not through this process.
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
        self._task, self._core = task, core_of(store or task.store)
        self._store = store or _OwnStore(self._core)
        self._n_runners = checks.integer("n_runners", n_runners)
        self._max_staleness = checks.integer("max_staleness", max_staleness, least=0)
        self.version = 0  # Of the last parameters: how often `collect` has been called.
        self.restarts = 0
        self.lost_steps = 0  # Of rounds whose runners died before the shards had fetched them.
        self._flights: dict[Any, _Flight] = {}  # By the reference to its Haul.
        self._chains: dict[int, _Chain] = {}  # By runner.
        self._sources: set[str] = set()  # Those that may have open episodes in the store.
        recipe = Recipe.of(task, policy, self._n_runners, store.n_shards if store else 0)
        self._recipe = cluster.ray().put(recipe)
        self._runners = cluster.Actors(Runner, self._n_runners, actor_options, timeout)
        try:
            calls = [(at, "start", Post(at, self._recipe)) for at in range(self._n_runners)]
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

        Returns the total returns of the episodes that ended. The others go on in the next call,
        and in the same trajectories if the epoch is the same. Each round of a runner's is
        `collect_steps` of `n_steps / n_runners`.
        """
        n_steps = -(-checks.integer("n_steps", n_steps) // self._n_runners)
        epoch_id = self._core.checked_epoch("epoch_id", epoch_id)
        self._runners.check_open()
        self._core.admit_write()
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
            return self._land([self._arrival(answer) for answer in list(self._flights)], epoch_id)
        hauls: list[tuple[int, Haul]] = []
        try:
            while awaited := [
                answer
                for answer, flight in self._flights.items()
                # Later the oldest would be too stale.
                if len(hauls) < self._n_runners or flight.version == oldest
            ]:
                hauls.append(self._arrival(*self._runners.wait(awaited, 1)))
                self._launch(hauls[-1][0], shared, n_steps)
        finally:
            returns = self._land(hauls, epoch_id) if hauls else []
        return returns

    def _launch(self, runner: int, params: Any, n_steps: int) -> None:
        player = player_of(self._task)
        seed = int(player.generators.collecting.integers(2**63))
        recorded = self.version if self._max_staleness else None
        turn = Turn(n_steps, seed, recorded, player.normalizers.read(), self._core.compression)
        call = runner, "play", Post(runner, self._recipe), params, turn
        self._flights[self._runners.send(*call)] = _Flight(runner, self.version, call)

    def _arrival(self, answer: Any) -> tuple[int, Haul]:
        """Returns a round's runner and its haul. One that dies plays the round again."""
        flight = self._flights.pop(answer)
        haul, life = self._runners.call(*flight.call, sent=answer), self._lives[flight.runner]
        if haul.life != life:
            self._lives[flight.runner], self.restarts = haul.life, self.restarts + 1
            message = "Runner %d died and was restarted. Its open episodes are truncated."
            logging.getLogger("rltask").warning(message, flight.runner)
        return flight.runner, haul

    def _land(self, hauls: list[tuple[int, Haul]], epoch: int) -> list[float]:
        """Stores these rounds in this order, all or none, but for any that died with its runner."""
        player, chains, shipments = player_of(self._task), dict(self._chains), []
        for runner, haul in hauls:
            source, last = chains.get(runner, ("", None))
            source = source if last == (haul.life, haul.round - 1) else f"{haul.life}.{haul.round}"
            chains[runner] = _Chain(source, (haul.life, haul.round))
            shipments.append(haul.shipment._replace(source=source))
            self._sources.add(source)
            player.observer.narrowed.update(haul.narrowed)
        lost, returns = self._store.receive(epoch, shipments, player.observer.narrowed), []
        for at, (runner, haul) in enumerate(hauls):
            if at in lost:
                self.lost_steps += haul.shipment.n_steps
                chains.pop(runner, None)
            else:
                player.n_interactions += haul.shipment.n_steps
                returns += haul.returns
        self._chains, player.n_trajectories = chains, player.n_trajectories + len(returns)
        player.normalizers.write(hauls[0][1].statistics)  # For its saves, and for `play`.
        self._leave(self._sources - {chain.source for chain in chains.values()})
        return returns

    def _leave(self, sources: set[str]) -> None:
        if sources:
            self._store.leave(sources)
            self._sources = self._sources - sources

    def close(self) -> None:
        """Ends the runners and truncates their episodes. Steps not handed over are dropped."""
        self._flights = {}
        self._runners.close()
        with contextlib.suppress(ClusterError):  # The store may have been closed first.
            self._leave(self._sources)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
