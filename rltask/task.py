"""RLTask: an environment and a ReplayStore, under the names of `trax.rl.task`."""

import numbers
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, ClassVar, TypeVar

import gin

from rltask import checkpoint, envs
from rltask.collection import collect, stepper, task_state
from rltask.collection import player as players
from rltask.collection.collect import Policy, play
from rltask.collection.conversion import Conversion
from rltask.collection.epoch_views import EpochDict
from rltask.collection.player import Player
from rltask.collection.stepper import BatchedPolicy
from rltask.episodes import stacks
from rltask.episodes.timestep import TimeStep, TimestepToNp
from rltask.episodes.trajectory import Trajectory, TrajectoryNp, set_default_returns
from rltask.replay import ReplayStore
from rltask.samplers import Uniform
from rltask.store import WHOLE, Query, Store, TaskState
from rltask.values import checks, summaries
from rltask.values.pickling import Plain, Shared
from rltask.values.settings import Fixed
from rltask.views.trax_streams import POWER_OF_TWO, TrajectoryBatchStream, TrajectoryStream

__all__ = ["RLTask", "TimeStep", "Trajectory", "TrajectoryNp", "play"]

Class = TypeVar("Class", bound=type)
Epochs = Iterable[int] | None
Given = Iterable[Trajectory] | Mapping[int, Iterable[Trajectory]]
Initial = int | Given | ReplayStore | checkpoint.StrPath


class _One(int):
    """A default of 1 that can be told from a 1 that was given."""

    def __repr__(self) -> str:
        return "<1, or as saved>"  # Also keeps gin from writing it down.


_DEFAULT = _One(1)


def _configurable_by_bare_name(cls: Class) -> Class:
    """Registers a class with no module, so that `RLTask.gamma` means ours even beside Trax's."""
    module, cls.__module__ = cls.__module__, None  # type: ignore[assignment]
    gin.configurable(cls)
    cls.__module__ = module
    return cls


@_configurable_by_bare_name
class RLTask(Shared):
    """Plays episodes into epochs, and streams slices of them.

    Args:
        env: A Gymnasium or gym id, an environment, a vector environment of Gymnasium's, or a
            function that makes one of those.
        initial_trajectories: A number of random episodes for epoch 0 (0 still plays one, as an
            example of the shapes), a list for epoch 0, a dict of lists by epoch, or a ReplayStore
            or the path of a saved task, all of whose trajectories go to epoch 0. Those that you
            give are pruned only by a limit that you give.
        gamma: The discount of the returns.
        dm_suite: Whether the environment follows dm_env, or is Trax's name for an Atari game.
        max_steps: Truncates each episode after so many steps. With a `time_limit` it only cuts,
            and the next trajectory collected goes on from there.
        timestep_to_np: Converts each step, once, for `trajectory_batch_stream`.
        num_stacked_frames: Policies and streams see so many frames, on a new last axis.
        n_replay_epochs: Collecting epoch e keeps the ids greater than e - n_replay_epochs.
            None keeps all, and is the default if there is a `max_replay_steps`.
        seed: Seeds environments, random actions and draws. None takes it from `np.random`.
        n_envs: How many environments `collect_steps` steps. A vector environment has its own.
        max_replay_steps: Keeps just the newest so many steps.
        info_keys: Entries of the environment's `info` to record in each step's extras.
        time_limit: Truncates each episode after so many steps, however often it is cut.
        random_starts: Whether an Atari game that is given by name begins with some no-ops.
        dtypes: Casts steps as they are stored, such as {"observations": "float32"}. Policies see
            what the environment gives.
        compression: "zstd" keeps wide columns, such as images, compressed in memory and in saves.
        directory: A folder for scratch files, so that the steps need not fit in memory.
    """

    _OWN: ClassVar[tuple[str, ...]] = "_store", "_core", "_player", "_conversion"

    def __init__(
        self,
        env: envs.EnvSource = gin.REQUIRED,
        initial_trajectories: Initial = 1,
        gamma: float = 0.99,
        dm_suite: bool = False,
        max_steps: int | None = None,
        timestep_to_np: TimestepToNp | None = None,
        num_stacked_frames: int = _DEFAULT,
        n_replay_epochs: int | None = _DEFAULT,
        *,
        seed: int | None = None,
        n_envs: int = 1,
        max_replay_steps: int | None = None,
        info_keys: Sequence[str] = (),
        time_limit: int | None = None,
        random_starts: bool = True,
        dtypes: Mapping[str, Any] | None = None,
        compression: str | None = None,
        directory: checkpoint.StrPath | None = None,
    ) -> None:
        given = players.Given(
            limits=n_replay_epochs is not _DEFAULT or max_replay_steps is not None,
            stack=num_stacked_frames is not _DEFAULT,
            info_keys=bool(collect.checked_info_keys(info_keys)),
            dtypes=dtypes is not None,
        )
        if n_replay_epochs is _DEFAULT:
            n_replay_epochs = 1 if max_replay_steps is None else None
        seed = checks.seed(seed)
        store = ReplayStore(
            gamma=gamma,
            n_replay_epochs=n_replay_epochs,
            max_replay_steps=max_replay_steps,
            stack=players.stack_of(num_stacked_frames),
            seed=seed,
            dtypes=dtypes,
            compression=compression,
            directory=directory,
        )
        player = Player(
            store,
            env=env,
            dm_suite=dm_suite,
            random_starts=random_starts,
            n_envs=n_envs,
            max_steps=max_steps,
            time_limit=time_limit,
            num_stacked_frames=num_stacked_frames,
            info_keys=info_keys,
            seed=seed,
        )
        player.given = given
        try:
            self._link(store, player, timestep_to_np)
            player.n_initial = self._start_with(initial_trajectories)
        except BaseException:
            if envs.can_make(env):
                self.close()
            raise

    def _link(self, store: ReplayStore, player: Player, converter: Any) -> None:
        self._store, self._core, self._player = store, player.core, player
        self._core.live_task = weakref.WeakMethod(self._state)  # Every save of the store keeps it.
        self._conversion = Conversion(self._core)
        self.timestep_to_np = converter

    def _to_plain(self) -> Plain:
        own = {"store": self._store, "timestep_to_np": self.timestep_to_np}
        return self._player.to_plain() | own

    def _from_plain(self, plain: Plain) -> None:
        store = plain["store"]
        self._link(store, Player.from_plain(store, plain), plain["timestep_to_np"])

    def _start_with(self, given: Any) -> int:
        """Stores the initial trajectories, and returns how many were given or asked for."""
        if isinstance(given, str | os.PathLike):
            given = self._saved_trajectories(given)
        elif isinstance(given, ReplayStore):
            given = given.trajectories()
        if not isinstance(given, Mapping | numbers.Number) and not hasattr(given, "shape"):
            is_many = isinstance(given, Iterable) and not isinstance(given, Trajectory)
            listed = list(given) if is_many else [given]
            if not all(isinstance(item, Trajectory) for item in listed):
                remedy = (
                    "it must be a count, a list of rltask.Trajectory, a dict of those, a "
                    "ReplayStore or a path. Trajectories of rltask.compat go to its own RLTask."
                )
                raise checks.refuse("initial_trajectories", given, remedy)
            given = {0: listed} if listed else {}
        if isinstance(given, Mapping):
            self._store_given(given)
            return self._core.size().trajectories
        count = checks.integer("initial_trajectories", given, least=0)
        policy, player = self._random_policy(given), self._player
        played = [player.play_on(player.game, policy) for _ in range(max(count, 1))]
        self._player.keep(played, 0, is_counted=False)
        return count

    def _store_given(self, epochs: Mapping[int, Iterable[Trajectory]]) -> None:
        self.trajectories, self._player.has_foreign_steps = epochs, True
        if not self._player.given.limits:
            core = self._core
            core.keep_epochs(epoch for epoch in core.epochs() if core.size([epoch]).trajectories)

    def _saved_trajectories(self, path: Any) -> Sequence[Trajectory]:
        if not (path and checkpoint.is_url(path)) and not os.path.exists(os.path.expanduser(path)):
            remedy = "there is no such path. Give that of a saved task, or a count without quotes."
            raise checks.refuse("initial_trajectories", path, remedy)
        if not (source := checkpoint.find(path)).exists() and not checkpoint.is_url(path):
            remedy = (
                "it holds no saved task. For a data set, pass rltask.datasets.from_minari(path)."
            )
            raise checks.refuse("initial_trajectories", path, remedy)
        return task_state.read(self._player, source).trajectories()

    def _random_policy(self, given: Any) -> Policy:
        space = self.action_space
        if not hasattr(space, "sample"):
            remedy = "the environment has no action_space to sample. Give a list, such as []."
            raise checks.refuse("initial_trajectories", given, remedy)
        return lambda _: (space.sample(), None)

    @Fixed
    def env(self) -> Any:
        return self._player.environment.env

    @property
    def env_name(self) -> str:
        return envs.name_of(self._player.source, self.env)

    @Fixed
    def n_envs(self) -> int:
        return self._player.vector.n

    @Fixed
    def max_steps(self) -> int | None:
        return self._player.max_steps

    @Fixed
    def time_limit(self) -> int | None:
        return self._player.time_limit

    @Fixed
    def gamma(self) -> float:
        return self._core.gamma

    @Fixed
    def seed(self) -> int:
        """The seed in use, for a learner to derive its own from."""
        return self._player.seed

    @Fixed
    def max_replay_steps(self) -> int | None:
        return self._store.max_replay_steps

    @Fixed
    def dtypes(self) -> Mapping[str, Any] | None:
        return self._store.dtypes

    compression = Fixed(lambda self: self._store.compression)
    directory = Fixed(lambda self: self._store.directory)

    @Fixed
    def num_stacked_frames(self) -> int:
        return self._player.stack.k if self._player.stack else 1

    @Fixed
    def initial_trajectories(self) -> int:
        """How many were given or asked for."""
        return self._player.n_initial

    # Trax's agents of 2020 compare this with 0.
    _initial_trajectories = property(lambda self: self.initial_trajectories)

    dm_suite = Fixed(lambda self: bool(self._player.arguments()["dm_suite"]))
    random_starts = Fixed(lambda self: bool(self._player.arguments()["random_starts"]))
    info_keys = Fixed(lambda self: tuple(self._player.game.info_keys))

    @property
    def n_replay_epochs(self) -> int | None:
        return self._store.n_replay_epochs

    @n_replay_epochs.setter
    def n_replay_epochs(self, n: int | None) -> None:
        self.set_n_replay_epochs(n)

    @property
    def action_space(self) -> Any:
        return self._player.environment.action_space

    @property
    def observation_space(self) -> Any:
        """The space of what a policy sees, so of stacks if frames are stacked."""
        space = self._player.environment.observation_space
        return envs.spaces.stacked(space, self._player.stack) if self._player.stack else space

    @property
    def store(self) -> ReplayStore:
        return self._store

    @property
    def trajectories(self) -> EpochDict:
        """{epoch: list of Trajectory}. Assign or delete an epoch, or append to one."""
        return EpochDict(self._core)

    @trajectories.setter
    def trajectories(self, epochs: Mapping[int, Iterable[Trajectory]]) -> None:
        if not isinstance(epochs, Mapping):
            raise checks.refuse("trajectories", epochs, "it must be a dict of lists by epoch.")
        self.trajectories.replace_all(epochs)

    @property
    def timestep_to_np(self) -> TimestepToNp | None:
        """timestep -> (observation, action, dist_inputs, reward, return). Setting it converts."""
        return self._conversion.converter  # type: ignore[no-any-return]

    @timestep_to_np.setter
    def timestep_to_np(self, converter: TimestepToNp | None) -> None:
        if converter is not None:
            checks.function("timestep_to_np", converter, "timestep -> five values")
        self._conversion.set(converter)

    def play(self, policy: Policy, max_steps: int | None = None) -> Trajectory:
        """Plays one episode and calculates its returns. It is neither stored nor counted."""
        collect.check_policy(policy)
        player, limit = self._player, checks.optional_integer("max_steps", max_steps)
        game = player.game._replace(cut_after=None)
        if limit:
            game = game._replace(time_limit=min(limit, player.time_limit or limit))
        played = player.evaluate(game, policy)
        set_default_returns(played, self.gamma)
        return played

    def collect_trajectories(self, policy: Policy, n: int, epoch_id: int = 1) -> float:
        """Plays n trajectories into an epoch, all or none. Returns their mean total return."""
        collect.check_policy(policy)
        n, epoch_id = checks.integer("n", n), self._core.checked_epoch("epoch_id", epoch_id)
        if self._core.ratio_limit:  # So that a wait which fails has wasted no play.
            self._core.admit_write()
        played = [self._player.play_on(self._player.game, policy) for _ in range(n)]
        self._player.keep(played, epoch_id)
        return sum(trajectory.total_return for trajectory in played) / n

    def collect_steps(
        self, batched_policy: BatchedPolicy, n_steps: int, epoch_id: int = 1
    ) -> list[float]:
        """Steps every environment ceil(n_steps / n_envs) times, storing the steps as they come.

        Returns the total returns of the episodes that ended. The others go on in the next call,
        unless something raises: then they are truncated.

        Args:
            batched_policy: Takes `(observations, context)`, and returns `(actions, dist_inputs)`
                or those and a dict of extras. Every array has a first axis of `n_envs`.
        """
        stepper.check_policy(batched_policy)
        n_steps = checks.integer("n_steps", n_steps)
        epoch_id = self._core.checked_epoch("epoch_id", epoch_id)
        returns = []
        try:
            step = self._player.stepper().step
            for _ in range(-(-n_steps // self._player.vector.n)):
                if self._core.ratio_limit:  # A save can keep the episodes only between two steps.
                    self._core.admit_write()
                stored, ended = step(batched_policy, epoch_id)
                self._player.n_interactions += stored
                if ended:
                    self._player.n_trajectories += len(ended)
                    returns += ended
        except BaseException:
            self._player.truncate()
            raise
        self._player.normalizers.fetch()
        return returns

    def n_trajectories(self, epochs: Epochs = None) -> int:
        """Counts all that were ever collected or, given `epochs`, what those hold now."""
        if epochs is None:
            return self._player.n_trajectories
        return self._core.size(checks.epochs(epochs)).trajectories

    def n_interactions(self, epochs: Epochs = None) -> int:
        """Counts all steps ever collected or, given `epochs`, those that they hold now."""
        if epochs is None:
            return self._player.n_interactions
        return self._core.size(checks.epochs(epochs)).steps

    def set_n_replay_epochs(self, n: int | None) -> None:
        """Sets how many epochs are kept, from the next write on. That holds for given ones too."""
        self._store.n_replay_epochs = n
        self._player.given = self._player.given._replace(limits=True)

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
        final = checks.flag("include_final_state", include_final_state)
        query = query_of(self._core, epochs, max_slice_length, 1, final)
        return TrajectoryStream(self._core, query, uniform_sampler(sample_trajectories_uniformly))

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
        least = checks.optional_integer("min_slice_length", min_slice_length, least=0) or 1
        final = checks.flag("include_final_state", include_final_state)
        query = query_of(self._core, epochs, max_slice_length, least, final)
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
        sampler = uniform_sampler(sample_trajectories_uniformly)
        return TrajectoryBatchStream(self._conversion, query, sampler, batch_size, pad_to)

    def save_to_file(
        self,
        file_name: checkpoint.StrPath,
        *,
        wait: bool = True,
        compression: str | None = None,
        overwrite: bool = False,
    ) -> Future[None] | None:
        """Saves the steps with the task's counters and settings, as `ReplayStore.save` does."""
        return checkpoint.save(
            self._core, file_name, wait=wait, compression=compression, overwrite=overwrite
        )

    def _state(self) -> TaskState:
        return task_state.of(self._player)

    def init_from_file(
        self, file_name: checkpoint.StrPath, *, resume_episodes: bool = False
    ) -> None:
        """Goes on from a save of the same environment, which may be one of Trax's.

        It replaces the steps, metadata, counters, generators, gamma and `max_steps`. It takes up
        the saved limits, frame stack, `info_keys`, `dtypes` and `compression`, unless this task was
        given its own. It casts nothing, so it refuses a save whose columns lack its own `dtypes`.

        Args:
            resume_episodes: Goes on with the episodes that were open, after playing them again
                from their seeds. Otherwise they are truncated. So they are if the environment
                does not repeat them, and the logger "rltask" then says so. See docs/resuming.md.
        """
        resume_episodes = checks.flag("resume_episodes", resume_episodes)
        checkpoint.wait(self._core)
        loaded = checkpoint.load(file_name, seed=self._player.seed, choice=self._core.tier_choice())
        resumed = task_state.fitted(loaded, file_name, self._player)
        task_state.take(self._player, resumed, loaded, resume_episodes)

    def __repr__(self) -> str:
        given = summaries.options(
            n_envs=self.n_envs, max_steps=self.max_steps, time_limit=self.time_limit
        )
        collected = f"{self._player.n_interactions:,} steps collected"
        title = f"RLTask of {checks.brief(self.env_name)}, {given}, {collected}"
        return f"<{title}, with a\n{repr(self._store)[1:]}"

    def close(self) -> None:
        """Closes the environments. The store and its streams go on working."""
        self._player.close()


def player_of(task: RLTask) -> Player:
    """Returns a task's environments and counters, for the rest of the package."""
    return task._player  # noqa: SLF001  This is the one way to them.


def query_of(core: Store, epochs: Epochs, length: int | None, least: int, margin: int) -> Query:
    length = checks.optional_integer("max_slice_length", length) or WHOLE
    chosen = checks.epochs(epochs) or None  # In Trax, an empty list is all.
    return Query.of_slices(chosen, length, least, margin, stacks.history(core.stack))


def uniform_sampler(by_trajectory: bool) -> Uniform:
    return Uniform(
        "trajectory" if checks.flag("sample_trajectories_uniformly", by_trajectory) else "item"
    )
