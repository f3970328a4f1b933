"""The actor that plays: a task of its own, which hands over each round's epoch."""

import os
import pickle
import secrets
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rltask.collection import collect
from rltask.collection.stepper import Context
from rltask.distributed import cluster
from rltask.distributed.config import Config, pickled
from rltask.envs.normalizers import Statistics
from rltask.episodes.trajectory import Record
from rltask.replay import core_of
from rltask.task import RLTask, player_of
from rltask.values import generators

Policy = Callable[[Any, Any, Context, np.random.Generator], tuple[Any, ...]]

VERSION = "policy_version"


class Recipe(NamedTuple):
    """All that a runner needs, also after a restart."""

    config: Config
    pickled: bytes  # The task's arguments, the environment's spec and the policy.

    @classmethod
    def of(cls, task: RLTask, policy: Policy) -> "Recipe":
        import gymnasium

        arguments = player_of(task).arguments()
        arguments |= {"gamma": task.gamma, "timestep_to_np": None, "initial_trajectories": []}
        arguments |= {"n_replay_epochs": 1, "max_replay_steps": None, "seed": 0}
        arguments["dtypes"] = None  # The store that gets the steps casts them.
        arguments["compression"] = arguments["directory"] = None  # Likewise.
        # The program may have registered it, where a runner would not.
        spec = gymnasium.registry.get(env) if isinstance(env := arguments["env"], str) else None
        for name, value in (("env", env), ("env", spec), ("policy", policy)):
            pickled(name, value)
        return cls(Config.here(), pickled("policy", (arguments, spec, policy)))


class Haul(NamedTuple):
    """One round's steps: a column of each field for each trajectory."""

    life: str  # Another after a restart.
    records: list[Record]
    returns: list[float]
    statistics: Statistics  # Of its normalising wrappers.
    narrowed: set[str]  # See `envs.Observer`.


class Runner:
    """Each call brings the recipe, in a list so that Ray fetches it only when it is asked to."""

    def __init__(self) -> None:
        self._life, self._round = secrets.token_hex(8), 0
        self._task: RLTask | None = None
        # JAX would take most of the learner's GPU, as soon as a call's arguments are unpickled.
        if not cluster.ray().get_gpu_ids():
            os.environ["JAX_PLATFORMS"] = "cpu"
            if jax := sys.modules.get("jax"):
                jax.config.update("jax_platforms", "cpu")

    def start(self, shared: list[Any]) -> str:
        if self._task is None:
            import gymnasium

            recipe: Recipe = cluster.ray().get(shared[0])
            arguments, spec, self._policy = pickle.loads(recipe.pickled)
            recipe.config.apply()
            if spec:
                gymnasium.registry.setdefault(spec.id, spec)
            self._task = RLTask(**arguments)
        return self._life

    def play(
        self,
        shared: list[Any],
        params: Any,
        n_steps: int,
        seed: int,
        version: int | None,
        statistics: Statistics,
    ) -> Haul:
        """Goes on with its open episodes. What it does depends on nothing else that came before.

        Its first round begins with the task's `statistics`, which may come from a save.
        """
        self.start(shared)
        task, self._round = self._task, self._round + 1
        assert task is not None
        player = player_of(task)
        if self._round == 1:
            player.normalizers.write(statistics)
        player.generators = generators.for_playing(seed)
        generator = player.generators.evaluating  # A runner never evaluates.

        def policy(observations: Any, context: Context) -> tuple[Any, ...]:
            decision = self._policy(params, observations, context, generator)
            if version is None:
                return decision  # type: ignore[no-any-return]
            *chosen, extras = collect.decision_of(decision)
            return *chosen, {**(extras or {}), VERSION: np.full(task.n_envs, version, np.int32)}

        returns = task.collect_steps(policy, n_steps, self._round)
        records = core_of(task.store).trajectories([self._round]).records()
        return Haul(
            self._life, records, returns, player.normalizers.read(), player.observer.narrowed
        )
