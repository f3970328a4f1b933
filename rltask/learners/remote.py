"""What a run on Ray adds: a policy for the runners, and the actors that the run owns."""

import contextlib
import inspect
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gin
import jax
import numpy as np

from rltask import checkpoint
from rltask.collection import task_state
from rltask.distributed import RayCollector, ShardedStore, cluster
from rltask.distributed.runner import Policy
from rltask.errors import InvalidArgument
from rltask.learners import networks
from rltask.replay import ReplayStore, core_of
from rltask.store import Store
from rltask.task import RLTask, player_of
from rltask.values import checks

COLUMNS = "policy_version", "runner_restarts", "dropped_steps", "lost_steps"

# (params, key, observations) -> (what a batched policy returns, the next key)
Act = Callable[[Any, jax.Array, Any], tuple[Any, jax.Array]]


class RunnerPolicy:
    """A pure function of JAX's as a runner's policy. It is compiled there."""

    def __init__(self, act: Act) -> None:
        self._act = act
        self._compiled: Any = None
        self._round: np.random.Generator | None = None

    def __call__(
        self, params: Any, observations: Any, context: Any, generator: np.random.Generator
    ) -> Any:
        if generator is not self._round:  # Each round has a generator of its own.
            self._compiled = self._compiled or jax.jit(self._act)
            self._round, self._params = generator, jax.device_put(params)
            self._key = jax.random.PRNGKey(generator.integers(2**31))
        decision, self._key = self._compiled(
            self._params, self._key, networks.numeric(observations)
        )
        return decision


MakeCollector = Callable[[Policy], RayCollector]


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Starting Ray replaces the program's handler by one that raises SystemExit."""
    handler, is_due = signal.getsignal(signal.SIGTERM), False
    try:
        yield
    except SystemExit:
        is_due = True
        raise
    finally:
        if handler is not None and signal.getsignal(signal.SIGTERM) is not handler:
            signal.signal(signal.SIGTERM, handler)
            if is_due:
                signal.raise_signal(signal.SIGTERM)


class Team:
    """A run's runners and shards, if it has any. Without them the task does their work."""

    def __init__(
        self,
        task: RLTask,
        collector: Callable[..., RayCollector] | None,
        store: Callable[..., ShardedStore] | None,
        address: str | None,
    ) -> None:
        for name, value in (("store", store), ("ray_address", address)):
            if value is not None and collector is None:
                remedy = f"Bind train.collector = @RayCollector too, or train.{name} = None."
                raise InvalidArgument(f"train.{name} is only for a run on Ray. {remedy}", name)
        for name, given, example in (
            ("collector", collector, "RayCollector"),
            ("store", store, "ShardedStore"),
        ):
            if given is not None:
                checks.function(name, given, f"such as @{example}, without parentheses")
        self._task, self._address, self._held = task, address, contextlib.ExitStack()
        self._make_collector, self._make_store = collector, store
        self.collector: RayCollector | None = None
        self._shards: ShardedStore | None = None
        self._before: dict[str, float] = dict.fromkeys(COLUMNS, 0)  # When the run resumed.

    @property
    def store(self) -> ReplayStore | ShardedStore:
        return self._shards or self._task.store

    def learner(self, make: Callable[..., Any]) -> Any:
        """Starts the actors, and returns a learner that uses them."""
        self._refuse_unused_bindings(make)
        if self._make_collector is None:
            return make(self._task)
        for name in ["collector"] + ["store"] * bool(self._make_store):
            if name not in inspect.signature(make).parameters:
                remedy = f"the learner has no such argument. Leave train.{name} out."
                raise checks.refuse(name, getattr(self, f"_make_{name}"), remedy)
        if self._make_store and self._task.directory:
            remedy = "a ShardedStore has none. Use compression, or more nodes."
            raise checks.refuse("directory", self._task.directory, remedy)
        with _keeping_sigterm():
            self._held.enter_context(cluster.joined(self._address))
        if self._make_store is None:
            return make(self._task, collector=self._start_runners)
        task, core = self._task, core_of(self._task.store)
        self._shards = self._held.enter_context(
            self._make_store(
                gamma=task.gamma,
                n_replay_epochs=core.n_replay_epochs,
                max_replay_steps=core.max_replay_steps,
                stack=core.stack,
                seed=task.seed,
                dtypes=task.dtypes,
                compression=task.compression,
            )
        )
        core_of(self._shards).keep_epochs(core.kept_epochs)
        core_of(self._shards).live_task = core.live_task
        made = make(task, collector=self._start_runners, store=self._shards)
        for epoch in task.store.epochs:  # Only now, since a learner checks what the task holds.
            self._shards.add(task.store.trajectories([epoch]), epoch)
            task.remove_epoch(epoch)
        return made

    def _refuse_unused_bindings(self, make: Callable[..., Any]) -> None:
        """A run would ignore them, which it may only do if it is told to with None."""
        bound = gin.get_bindings("rltask.train", resolve_references=False)
        for name, kind in ("collector", "RayCollector"), ("store", "ShardedStore"):
            if getattr(self, f"_make_{name}") is not None:
                continue
            unused = name not in bound and gin.get_bindings(f"rltask.{kind}", False)
            if unused and name in inspect.signature(make).parameters:
                raise InvalidArgument(
                    f"{kind}.{min(unused)} is bound, but this run has no {kind}. "
                    f"Bind train.{name} = @{kind}, or train.{name} = None to do without."
                )
            if name in bound:  # With no runners there are no shards either.
                return

    def _start_runners(self, policy: Policy) -> RayCollector:
        assert self._make_collector is not None
        made = self._make_collector(self._task, policy, store=self._shards)
        self.collector = self._held.enter_context(made)
        return made

    def resume(self, rows: Sequence[Mapping[str, float]]) -> None:
        """Has the counts go on from those of a saved run."""
        self._before = {name: max(row.get(name, 0) for row in rows) for name in COLUMNS}
        if self.collector:
            self.collector.version = int(self._before["policy_version"])

    def metrics(self) -> dict[str, float]:
        row: dict[str, float] = {}
        if self.collector:
            row["policy_version"] = self.collector.version
            row["runner_restarts"] = self._before["runner_restarts"] + self.collector.restarts
        if self.collector and self._shards:
            row["dropped_steps"] = self._before["dropped_steps"] + self.collector.lost_steps
            lost = sum(loss.n_steps for loss in self._shards.losses)
            row["lost_steps"] = self._before["lost_steps"] + lost
        return row

    def save(self, path: checkpoint.File, compression: str | None) -> None:
        if self._shards:
            self._shards.save(path, compression=compression)
        else:
            checkpoint.save(core_of(self._task.store), path, compression=compression)

    def load(
        self, path: checkpoint.File, check: Callable[[Store], None], resume_episodes: bool
    ) -> None:
        """`check` may refuse what was saved, before anything has changed."""
        player = player_of(self._task)

        def fit(head: Store) -> None:
            check(head)
            resumed, empty = (
                task_state.fitted(head, path, player),
                core_of(ReplayStore(gamma=head.gamma, dtypes=head.schema.dtypes)),
            )
            empty.set_tier(player.core.tier or head.tier)
            empty.configure(head.n_replay_epochs, head.max_replay_steps, head.stack)
            task_state.take(player, resumed, empty)

        if self._shards:
            self._shards.take_up(path, fit)
        else:
            check(loaded := checkpoint.load(path, choice=player.core.tier_choice()))
            resumed = task_state.fitted(loaded, path, player)
            task_state.take(player, resumed, loaded, resume_episodes)

    def close(self) -> None:
        self._held.close()
