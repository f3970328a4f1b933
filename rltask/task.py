"""RLTask: an environment and a ReplayStore, under the names of `trax.rl.task`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import gin
import numpy as np

from rltask import checkpoint, checks, collect, envs
from rltask.collect import Policy, play
from rltask.epoch_views import EpochDict
from rltask.replay import ReplayStore
from rltask.samplers.index import WHOLE, Query
from rltask.store import generators
from rltask.streams import POWER_OF_TWO, TrajectoryBatchStream, TrajectoryStream
from rltask.timestep import TimeStep, TimestepToNp
from rltask.trajectory import Trajectory, TrajectoryNp, set_default_returns

__all__ = ["RLTask", "TimeStep", "Trajectory", "TrajectoryNp", "play"]

Class = TypeVar("Class", bound=type)
Epochs = Iterable[int] | None


def _configurable_by_bare_name(cls: Class) -> Class:
    """Registers a class with no module, so that `RLTask.gamma` means ours even beside Trax's."""
    module, cls.__module__ = cls.__module__, None  # type: ignore[assignment]
    gin.configurable(cls)
    cls.__module__ = module
    return cls


@_configurable_by_bare_name
class RLTask:
    """Plays episodes into epochs, and streams slices of them.

    Args:
        env: A Gymnasium or gym id, an environment, or a function that makes one.
        initial_trajectories: A number of random episodes for epoch 0 (0 still plays one, as an
            example of the shapes), a list for epoch 0, or a dict of lists by epoch.
        gamma: The discount of the returns.
        dm_suite: Whether the environment follows dm_env.
        max_steps: Truncates each episode after so many steps.
        timestep_to_np: Converts each step, once, for `trajectory_batch_stream`.
        num_stacked_frames: Holds its place in Trax's order of arguments. Only 1 is accepted.
        n_replay_epochs: Collecting epoch e keeps the ids greater than e - n_replay_epochs.
            None keeps all.
        seed: Seeds environments, random actions and draws. None takes it from `np.random`.
    """

    def __init__(
        self,
        env: envs.EnvSource = gin.REQUIRED,
        initial_trajectories: int | Iterable[Trajectory] | Mapping[int, Iterable[Trajectory]] = 1,
        gamma: float = 0.99,
        dm_suite: bool = False,
        max_steps: int | None = None,
        timestep_to_np: TimestepToNp | None = None,
        num_stacked_frames: int = 1,
        n_replay_epochs: int | None = 1,
        *,
        seed: int | None = None,
    ) -> None:
        if checks.integer("num_stacked_frames", num_stacked_frames) != 1:
            remedy = "frames are not stacked. Wrap the environment in FrameStackObservation."
            raise checks.refuse("num_stacked_frames", num_stacked_frames, remedy)
        self._dm_suite = checks.flag("dm_suite", dm_suite)
        self._max_steps = checks.optional_integer("max_steps", max_steps)
        self._seed = checks.seed(seed)
        self._store = ReplayStore(gamma=gamma, n_replay_epochs=n_replay_epochs, seed=self._seed)
        self._engine = self._store._engine
        self.timestep_to_np = timestep_to_np
        self._n_trajectories = self._n_interactions = 0
        # Evaluation has a generator of its own, so that it does not change what is collected.
        children = np.random.SeedSequence(self._seed).spawn(2)
        self._collecting, self._evaluating = map(generators.seeded, children)
        self._source = env
        self._environment = envs.make(env, self._dm_suite)
        self._evaluation_environment: envs.Environment | None = None
        try:
            self.trajectories = self._first_epochs(initial_trajectories)
        except BaseException:
            if envs.can_make(env):
                self.close()
            raise

    def _first_epochs(self, given: Any) -> Mapping[int, Iterable[Trajectory]]:
        if isinstance(given, Mapping):
            return given
        if isinstance(given, Iterable) and not isinstance(given, str | np.ndarray):
            listed = [given] if isinstance(given, Trajectory) else list(given)
            if not all(isinstance(item, Trajectory) for item in listed):
                remedy = "it must be a count, a list of Trajectory, or a dict of such lists."
                raise checks.refuse("initial_trajectories", given, remedy)
            return {0: listed} if listed else {}
        count = checks.integer("initial_trajectories", given, least=0)
        space = self.action_space
        if not hasattr(space, "sample"):
            remedy = "the environment has no action_space to sample. Give a list, such as []."
            raise checks.refuse("initial_trajectories", given, remedy)
        return {0: self._play_many(lambda _: (space.sample(), None), max(count, 1))}

    @property
    def env(self) -> Any:
        return self._environment.env

    @property
    def env_name(self) -> str:
        return envs.name_of(self._source, self.env)

    @property
    def max_steps(self) -> int | None:
        return self._max_steps

    @property
    def gamma(self) -> float:
        return self._engine.storage.gamma

    @property
    def seed(self) -> int:
        """The seed in use, for a learner to derive its own from."""
        return self._seed

    @property
    def action_space(self) -> Any:
        return self._environment.action_space

    @property
    def observation_space(self) -> Any:
        return self._environment.observation_space

    @property
    def store(self) -> ReplayStore:
        return self._store

    @property
    def trajectories(self) -> EpochDict:
        """{epoch: list of Trajectory}. Assign or delete an epoch, or append to one."""
        return EpochDict(self._engine)

    @trajectories.setter
    def trajectories(self, epochs: Mapping[int, Iterable[Trajectory]]) -> None:
        if not isinstance(epochs, Mapping):
            raise checks.refuse("trajectories", epochs, "it must be a dict of lists by epoch.")
        self.trajectories._replace_all(epochs)

    @property
    def timestep_to_np(self) -> TimestepToNp | None:
        """timestep -> (observation, action, dist_inputs, reward, return). Setting it converts."""
        return self._engine.storage.converter

    @timestep_to_np.setter
    def timestep_to_np(self, converter: TimestepToNp | None) -> None:
        if converter is not None:
            checks.function("timestep_to_np", converter, "timestep -> five values")
        with self._engine.lock:
            self._engine.storage.set_converter(converter)

    def play(self, policy: Policy, max_steps: int | None = None) -> Trajectory:
        """Plays one episode and calculates its returns. It is neither stored nor counted."""
        collect.check_policy(policy)
        limit = checks.optional_integer("max_steps", max_steps) or self._max_steps
        if self._evaluation_environment is None and envs.can_make(self._source):
            self._evaluation_environment = envs.make(self._source, self._dm_suite)
        environment = self._evaluation_environment or self._environment
        played = collect.play_seeded(
            environment, policy, limit, self._evaluating, self.action_space
        )
        set_default_returns(played, self.gamma)
        return played

    def _play_many(self, policy: Policy, n: int) -> list[Trajectory]:
        arguments = (self._environment, policy, self._max_steps, self._collecting)
        return [collect.play_seeded(*arguments, self.action_space) for _ in range(n)]

    def collect_trajectories(self, policy: Policy, n: int, epoch_id: int = 1) -> float:
        """Plays n episodes into an epoch, all or none, and returns their mean total return."""
        collect.check_policy(policy)
        n, epoch_id = checks.integer("n", n), checks.integer("epoch_id", epoch_id, least=0)
        played = self._play_many(policy, n)
        with self._engine.lock:
            self._store.add(played, epoch_id)
            self._n_trajectories += n
            self._n_interactions += sum(len(trajectory) - 1 for trajectory in played)
        return sum(trajectory.total_return for trajectory in played) / n

    def n_trajectories(self, epochs: Epochs = None) -> int:
        """Counts all that were ever collected or, given `epochs`, what those hold now."""
        if epochs is None:
            return self._n_trajectories
        with self._engine.lock:
            return sum(e.n_trajectories for e in self._engine.storage.choose(checks.epochs(epochs)))

    def n_interactions(self, epochs: Epochs = None) -> int:
        """Counts all steps ever collected or, given `epochs`, those that they hold now."""
        if epochs is None:
            return self._n_interactions
        with self._engine.lock:
            return sum(e.n_steps for e in self._engine.storage.choose(checks.epochs(epochs)))

    def set_n_replay_epochs(self, n: int | None) -> None:
        """Sets how many epochs are kept, from the next write on."""
        self._engine.n_replay_epochs = checks.optional_integer("n_replay_epochs", n)

    def remove_epoch(self, epoch: int) -> None:
        """Removes an epoch, if it is held."""
        self._store.remove_epoch(epoch)

    def trajectory_stream(
        self,
        epochs: Epochs = None,
        max_slice_length: int | None = None,
        include_final_state: bool = False,
        sample_trajectories_uniformly: bool = False,
    ) -> Iterator[Trajectory]:
        """Returns an endless, live stream of single slices. See `trajectory_batch_stream`."""
        query = _query(epochs, max_slice_length, include_final_state, sample_trajectories_uniformly)
        return TrajectoryStream(self._engine, query)

    def trajectory_batch_stream(
        self,
        batch_size: int,
        epochs: Epochs = None,
        max_slice_length: int | None = None,
        min_slice_length: int | None = None,
        include_final_state: bool = False,
        sample_trajectories_uniformly: bool = False,
        *,
        pad_to: int | str | None = None,
    ) -> TrajectoryBatchStream:
        """Returns an endless, live stream of TrajectoryNp batches, each field [B, width, ...].

        Args:
            epochs: Ids to draw from, where -1 is the newest at each draw. None or [] is all.
            max_slice_length: The positions in a slice. None takes whole trajectories.
            min_slice_length: Trajectories with fewer positions are skipped.
            include_final_state: Counts the last observation as a position, with mask 0.
            sample_trajectories_uniformly: Makes every trajectory equally likely, not every slice.
            pad_to: A fixed width, or "power_of_two". By default slices of one length are not
                padded, and others are padded to the next power of two.
        """
        batch_size = checks.integer("batch_size", batch_size)
        query = _query(epochs, max_slice_length, include_final_state, sample_trajectories_uniformly)
        least = checks.optional_integer("min_slice_length", min_slice_length, least=0) or 1
        if least > query.length:
            remedy = f"it cannot exceed max_slice_length={max_slice_length}."
            raise checks.refuse("min_slice_length", least, remedy)
        if isinstance(pad_to, str):
            checks.choice("pad_to", pad_to, (POWER_OF_TWO,))
        elif pad_to is not None:
            pad_to = checks.integer("pad_to", pad_to)
            name = "min_slice_length" if max_slice_length is None else "max_slice_length"
            if pad_to < (needed := least if max_slice_length is None else query.length):
                raise checks.refuse("pad_to", pad_to, f"it must be at least {name}={needed}.")
        query = query._replace(min_length=least)
        return TrajectoryBatchStream(self._engine, query, batch_size, pad_to)

    def save_to_file(self, file_name: checkpoint.StrPath) -> None:
        """Saves to `file_name` and to files beside it, writing only what is new."""
        checkpoint.save(self._engine, file_name, self._state)

    def _state(self) -> dict[str, Any]:
        return {
            "env_name": self.env_name,
            "max_steps": self._max_steps,
            "seed": self._seed,
            "n_trajectories": self._n_trajectories,
            "n_interactions": self._n_interactions,
            "generators": [g.bit_generator.state for g in (self._collecting, self._evaluating)],
        }

    def init_from_file(self, file_name: checkpoint.StrPath) -> None:
        """Replaces the steps, metadata, counters, gamma, max_steps and generators by saved ones."""
        loaded, state = checkpoint.load(file_name)
        if state is None:  # A ReplayStore saved it.
            state = self._state() | {"n_trajectories": 0, "n_interactions": 0}
        with checkpoint.blaming(file_name):
            max_steps = checks.optional_integer("max_steps", state["max_steps"])
            counts = [checks.integer(k, state[k], 0) for k in ("n_trajectories", "n_interactions")]
            seed = checks.seed(state["seed"])
            collecting, evaluating = map(generators.restored, state["generators"])
        with self._engine.lock:
            self._engine.become(loaded)
            self._max_steps, self._seed = max_steps, seed
            self._n_trajectories, self._n_interactions = counts
            self._collecting, self._evaluating = collecting, evaluating

    def close(self) -> None:
        """Closes the environments. The store and its streams go on working."""
        self._environment.close()
        if self._evaluation_environment is not None:
            self._evaluation_environment.close()


def _query(epochs: Epochs, length: int | None, final: bool, by_trajectory: bool) -> Query:
    return Query(
        epochs=checks.epochs(epochs),
        length=checks.optional_integer("max_slice_length", length) or WHOLE,
        min_length=1,
        final=checks.flag("include_final_state", final),
        by_trajectory=checks.flag("sample_trajectories_uniformly", by_trajectory),
    )
