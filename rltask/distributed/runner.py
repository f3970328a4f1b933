"""The actor that plays: a task of its own, which hands over each round's epoch in pieces."""

import os
import pickle
import secrets
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rltask.collection import collect
from rltask.collection.stepper import Context
from rltask.distributed import cluster, parcels
from rltask.distributed.config import Config, pickled
from rltask.distributed.parcels import Shipment
from rltask.envs.normalizers import Statistics
from rltask.episodes.trajectory import OPEN
from rltask.replay import core_of
from rltask.store import Piece, pieces_of
from rltask.task import RLTask, player_of
from rltask.values import generators

Policy = Callable[[Any, Any, Context, np.random.Generator], tuple[Any, ...]]

VERSION = "policy_version"


class Recipe(NamedTuple):
    """All that a runner needs, also after a restart."""

    config: Config
    pickled: bytes  # The task's arguments, the environment's spec and the policy.
    n_runners: int
    n_shards: int  # 0 if the steps go to the task's own store.

    @classmethod
    def of(cls, task: RLTask, policy: Policy, n_runners: int, n_shards: int) -> "Recipe":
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
        return cls(Config.here(), pickled("policy", (arguments, spec, policy)), n_runners, n_shards)


class Post(NamedTuple):
    """Which runner one is. Each call brings it, since the runner may have been restarted."""

    number: int
    recipe: Any  # A reference, which it fetches once.


class Turn(NamedTuple):
    """What a runner is to do in one round."""

    n_steps: int
    seed: int
    version: int | None  # To record with each step.
    statistics: Statistics  # The task's, which may come from a save. Its first round takes them.
    compression: str | None


class Haul(NamedTuple):
    """What comes of one round."""

    life: str  # Another after a restart.
    round: int  # Of that life. One that has raised counts too.
    shipment: Shipment
    returns: list[float]
    statistics: Statistics  # Of its normalising wrappers.
    narrowed: set[str]  # See `envs.Observer`.


class Runner:
    def __init__(self) -> None:
        self._life, self._round = secrets.token_hex(8), 0
        self._task: RLTask | None = None
        self._homes: dict[int | None, int] = {}  # Each open episode's shard.
        # JAX would take most of the learner's GPU, as soon as a call's arguments are unpickled.
        if not cluster.ray().get_gpu_ids():
            os.environ["JAX_PLATFORMS"] = "cpu"
            if jax := sys.modules.get("jax"):
                jax.config.update("jax_platforms", "cpu")

    def start(self, post: Post) -> str:
        if self._task is None:
            import gymnasium

            recipe: Recipe = cluster.ray().get(post.recipe)
            arguments, spec, self._policy = pickle.loads(recipe.pickled)
            recipe.config.apply()
            if spec:
                gymnasium.registry.setdefault(spec.id, spec)
            if hasattr(self._policy, "for_runner"):
                self._policy = self._policy.for_runner(post.number, recipe.n_runners)
            self._has_shards, n = recipe.n_shards > 0, recipe.n_shards or 1
            self._loads = [
                (at - post.number) % n for at in range(n)
            ]  # Runners begin on different ones.
            self._task = RLTask(**arguments)
        return self._life

    def play(self, post: Post, params: Any, turn: Turn) -> Haul:
        """Goes on with its open episodes. What it does depends on nothing else that came before."""
        self.start(post)
        n_steps, seed, version, statistics, compression = turn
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
        pieces = [piece for own in records for piece in pieces_of(own, player.game.cut_after)]
        homes = self._homes_of(pieces)
        shipment = Shipment.of([*map(parcels.compressed, pieces)] if compression else pieces, homes)
        shipment = shipment.kept_here() if self._has_shards else shipment
        statistics, narrowed = player.normalizers.read(), player.observer.narrowed
        return Haul(self._life, self._round, shipment, returns, statistics, narrowed)

    def _homes_of(self, pieces: list[Piece]) -> list[int]:
        """A new episode goes to the shard that has had the fewest steps from this runner.

        Those that end in the round in which they began go together, so that the parcels are few.
        """
        loads, known, homes = self._loads, self._homes, []
        common, self._homes = loads.index(min(loads)), {}
        for piece in pieces:
            episode, lightest = piece.record.episode_id, loads.index(min(loads))
            homes.append(home := known.setdefault(episode, common if piece.is_whole else lightest))
            loads[home] += piece.record.steps
            if piece.record.ending == OPEN:
                self._homes[episode] = home
        return homes
