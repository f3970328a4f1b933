"""RLTask, as a view of rltask's own."""

import functools
import inspect
import operator
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

import gin
import numpy as np

import rltask.task
from rltask import checkpoint
from rltask.collection import collect, task_state
from rltask.collection.conversion import Conversion
from rltask.collection.epoch_views import EpochDict, Translation
from rltask.compat import playing, spaces, streams
from rltask.compat.converter import Converter, TimestepToNp
from rltask.compat.playing import Policy
from rltask.compat.timesteps import TimeStepBatch
from rltask.compat.trajectory import (
    MAX_MARGIN,
    Trajectory,
    for_store,
    viewing,
    with_returns,
)
from rltask.episodes import trajectory as plain
from rltask.errors import InvalidArgument
from rltask.gin_files import registry, trax_configs
from rltask.replay import ReplayStore, around, core_of
from rltask.store import Derived
from rltask.task import Epochs, player_of, query_of, uniform_sampler
from rltask.values import checks, pickling
from rltask.values.pickling import Plain, Shared
from rltask.values.settings import Fixed

Constructor = TypeVar("Constructor", bound=Callable[..., None])


class _Core(rltask.task.RLTask):
    """Gets the gin bindings of `RLTask`, and reads two of them as Trax 1.4.1 does."""

    _OWN = "_store", "_core", "_player", "_conversion", "example"
    example: Conversion | None = None  # Of a store with one episode, while its own has none.

    @property
    def conversion(self) -> Conversion:
        return self._conversion

    @property
    def timestep_to_np(self) -> Any:
        return self._conversion.converter and self._conversion.converter.function

    @timestep_to_np.setter
    def timestep_to_np(self, function: Any) -> None:
        for conversion in filter(None, (self._conversion, self.example)):
            conversion.set(None if function is None else Converter(function))

    def _to_plain(self) -> Plain:
        return super()._to_plain() | {"example": self.example and around(self.example.store)}

    def _from_plain(self, plain: Plain) -> None:
        self.example = plain["example"] and Conversion(core_of(plain["example"]))
        super()._from_plain(plain)

    def _start_with(self, given: Any) -> int:
        if isinstance(given, str | os.PathLike):
            given = self._saved_trajectories(given)
        if isinstance(given, Mapping):
            super()._start_with({e: for_store(own, self.gamma) for e, own in given.items()})
        elif isinstance(given, int | float | np.number | np.ndarray | None):
            count = checks.integer("initial_trajectories", given, least=0)
            if played := [self.play_one(self._random_policy(given)) for _ in range(count)]:
                self._player.keep(played, 0, is_counted=False)
        else:
            super()._start_with(for_store(given, self.gamma))
        if not self._core.epochs() and hasattr(self.action_space, "sample"):
            example = ReplayStore(gamma=self.gamma, stack=self._player.stack, seed=self.seed)
            example.add(self.play_one(self._random_policy(given), only_eval=True))
            self.example = Conversion(core_of(example))
            self.example.set(self._conversion.converter)
        return self._core.size().trajectories

    def play_one(
        self, policy: collect.Policy, max_steps: int | None = None, only_eval: bool = False
    ) -> plain.Trajectory:
        player, max_steps = self._player, max_steps or self.max_steps
        game = player.game._replace(cut_after=max_steps, extras_of_info=playing.masks_of)
        if not only_eval:
            return with_returns(player.play_on(game, policy), self.gamma)
        # No limit makes an evaluation `done`.
        limit = min(filter(None, (max_steps, game.time_limit)), default=None)
        game = game._replace(time_limit=None, cut_after=limit)
        return with_returns(player.evaluate(game, policy), self.gamma)


def _bound_to_traxs_class() -> dict[str, Any]:
    """Gin's own parser gives these to Trax's class, if a config spells out its module."""
    if not registry.matches(trax_configs.TASK):
        return {}
    own = gin.get_bindings("RLTask", resolve_references=False)
    return {k: v for k, v in gin.get_bindings(trax_configs.TASK).items() if k not in own}


def _passing_on_what_is_given(constructor: Constructor) -> Constructor:
    """Makes the core task of just the arguments that the caller gives, so gin can give the rest."""

    @functools.wraps(constructor)
    def construct(self: "RLTask", *args: Any, **kwargs: Any) -> None:
        signature = inspect.signature(constructor)
        if unknown := [name for name in kwargs if name not in signature.parameters]:
            hint = checks.did_you_mean(unknown[0], signature.parameters) or (
                " If rltask.RLTask has it, bind it in gin."
            )
            raise TypeError(f"rltask.compat.RLTask has no argument {unknown[0]!r}.{hint}")
        _, *given = signature.bind(self, *args, **kwargs).arguments.items()
        self._task = _Core(**_bound_to_traxs_class() | dict(given))
        constructor(self, *args, **kwargs)

    return cast(Constructor, construct)


class RLTask(Shared):
    """Plays episodes into epochs, and streams slices of them.

    The arguments are those of `rltask.RLTask`, and gin gives both the bindings of `RLTask`. But
    `initial_trajectories=0` stores nothing, and `timestep_to_np` maps a TimeStepBatch to another.
    """

    _OWN = "_task", "_player", "_core", "action_space", "observation_space"
    _task: _Core

    @_passing_on_what_is_given
    def __init__(
        self,
        env: Any = gin.REQUIRED,
        initial_trajectories: Any = 1,
        gamma: float = 0.99,
        dm_suite: bool = False,
        random_starts: bool = True,
        max_steps: int | None = None,
        time_limit: int | None = None,
        timestep_to_np: TimestepToNp | None = None,
        num_stacked_frames: int = 1,
        n_replay_epochs: int | None = 1,
    ) -> None:
        self._player, self._core = player_of(self._task), core_of(self._task.store)

    def _to_plain(self) -> Plain:
        return {k: v for k, v in self._task.__getstate__().items() if k != "others"}

    def _from_plain(self, plain: Plain) -> None:
        self._task = _Core.__new__(_Core)
        pickling.restore(self._task, plain)
        self._player, self._core = player_of(self._task), core_of(self._task.store)

    @Fixed
    def env(self) -> Any:
        return self._task.env

    @property
    def env_name(self) -> str:
        return self._task.env_name

    @Fixed
    def max_steps(self) -> int | None:
        return self._task.max_steps

    @Fixed
    def gamma(self) -> float:
        return self._task.gamma

    initial_trajectories = Fixed(operator.attrgetter("_task.initial_trajectories"))
    dm_suite = Fixed(operator.attrgetter("_task.dm_suite"))
    random_starts = Fixed(operator.attrgetter("_task.random_starts"))
    time_limit = Fixed(operator.attrgetter("_task.time_limit"))
    num_stacked_frames = Fixed(operator.attrgetter("_task.num_stacked_frames"))

    @property
    def n_replay_epochs(self) -> int | None:
        return self._task.n_replay_epochs

    @n_replay_epochs.setter
    def n_replay_epochs(self, n: int | None) -> None:
        self.set_n_replay_epochs(n)

    @functools.cached_property
    def action_space(self) -> Any:
        return spaces.as_gym(self._task.action_space, self._task.seed)

    @functools.cached_property
    def observation_space(self) -> Any:
        return spaces.as_gym(self._task.observation_space, self._task.seed)

    @property
    def store(self) -> ReplayStore:
        """The store behind it, which tells terminated from truncated."""
        return self._task.store

    @property
    def trajectories(self) -> Mapping[int, Any]:
        """{epoch: list of Trajectory}. Assign or delete an epoch, or append to one."""
        shown = functools.partial(viewing, is_stored=True)
        return EpochDict(self._core, Translation(shown, lambda t: for_store(t, self.gamma)))

    @property
    def timestep_to_np(self) -> TimestepToNp | None:
        """TimeStepBatch -> TimeStepBatch. Setting it converts what is stored."""
        return self._task.timestep_to_np  # type: ignore[no-any-return]

    @timestep_to_np.setter
    def timestep_to_np(self, converter: TimestepToNp | None) -> None:
        self._task.timestep_to_np = converter

    def set_n_replay_epochs(self, n_replay_epochs: int | None) -> None:
        """Sets how many epochs are kept, from the next write on."""
        self._task.set_n_replay_epochs(n_replay_epochs)

    def load_initial_trajectories_from_path(
        self,
        initial_trajectories_path: checkpoint.StrPath,
        dictionary_file: str = "trajectories.pkl",
        start_epoch_to_load: int = 0,
    ) -> list[Trajectory]:
        """Returns a saved task's trajectories, less those of its first so many epochs."""
        start = checks.integer("start_epoch_to_load", start_epoch_to_load, least=None)
        path = os.path.join(initial_trajectories_path, dictionary_file)
        saved = task_state.read(self._player, path)
        held = saved.trajectories(saved.epochs[start:])
        return [viewing(trajectory, is_shared=True) for trajectory in held]

    def init_from_file(self, file_name: checkpoint.StrPath) -> None:
        """Goes on from a save, as `rltask.RLTask.init_from_file` does."""
        self._task.init_from_file(file_name)

    def save_to_file(self, file_name: checkpoint.StrPath) -> None:
        """Saves in rltask's format, to `file_name` and to files beside it."""
        self._task.save_to_file(file_name)

    def play(
        self, policy: Policy, max_steps: int | None = None, only_eval: bool = False
    ) -> Trajectory:
        """Plays a trajectory, and neither stores nor counts it.

        It goes on with the episode that was last cut, unless it is `only_eval`.
        """
        max_steps = checks.optional_integer("max_steps", max_steps)
        only_eval = checks.flag("only_eval", only_eval)
        return viewing(self._task.play_one(playing.core_policy(policy), max_steps, only_eval))

    def collect_trajectories(
        self,
        policy: Policy,
        n_trajectories: int | None = None,
        n_interactions: int | None = None,
        only_eval: bool = False,
        max_steps: int | None = None,
        epoch_id: int = 1,
    ) -> float:
        """Plays so many trajectories, or else just so many steps. Returns their mean total return.

        All are stored or, if anything raises or they are `only_eval`, none.
        """
        play = functools.partial(self._task.play_one, playing.core_policy(policy))
        only_eval = checks.flag("only_eval", only_eval)
        max_steps = checks.optional_integer("max_steps", max_steps, least=0) or self.max_steps
        if not only_eval:
            epoch_id = self._core.checked_epoch("epoch_id", epoch_id)
        if n_trajectories is not None:
            n = checks.integer("n_trajectories", n_trajectories, least=0)
            played = [play(max_steps, only_eval) for _ in range(n)]
        elif n_interactions is not None:
            left, played = checks.integer("n_interactions", n_interactions, least=0), []
            while left:
                played.append(play(min(left, max_steps or left), only_eval))
                left -= len(played[-1]) - 1
        else:
            problem = "n_trajectories and n_interactions are both None. Give one of them."
            raise InvalidArgument(problem, "n_trajectories")
        if played and not only_eval:
            self._player.keep(played, epoch_id)
        return sum(trajectory.total_return for trajectory in played) / max(len(played), 1)

    def n_trajectories(self, epochs: Epochs = None) -> int:
        """Counts all that were ever collected or, given `epochs`, what those hold now."""
        return self._task.n_trajectories(epochs)

    def n_interactions(self, epochs: Epochs = None) -> int:
        """Counts all steps ever collected or, given `epochs`, those that they hold now."""
        return self._task.n_interactions(epochs)

    def trajectory_slice_stream(
        self,
        epochs: Epochs = None,
        max_slice_length: int | None = None,
        sample_trajectories_uniformly: bool = False,
        margin: int = 0,
        trajectory_stream_preprocessing_fn: streams.Preprocessing | None = None,
    ) -> Iterator[TimeStepBatch]:
        """Returns an endless, live stream of single slices. See `trajectory_batch_stream`."""
        options = margin, sample_trajectories_uniformly, trajectory_stream_preprocessing_fn
        batches = self.trajectory_batch_stream(1, epochs, max_slice_length, None, *options)
        return streams.Unbatched(batches)

    def trajectory_batch_stream(
        self,
        batch_size: int,
        epochs: Epochs = None,
        max_slice_length: int | None = None,
        min_slice_length: int | None = None,
        margin: int = 0,
        sample_trajectories_uniformly: bool = False,
        trajectory_stream_preprocessing_fn: streams.Preprocessing | None = None,
    ) -> Iterator[TimeStepBatch]:
        """Returns an endless, live stream of batches, each field [B, width, ...].

        Args:
            epochs: Ids to draw from, where -1 is the newest at each draw. None or [] is all.
            max_slice_length: The positions in a slice. None takes whole trajectories.
            min_slice_length: Shorter slices are padded to at least this.
            margin: So many positions follow each trajectory's last step. See `Trajectory.to_np`.
            sample_trajectories_uniformly: Makes every trajectory equally likely, not every slice.
            trajectory_stream_preprocessing_fn: Takes the stream of the trajectories that were
                drawn, and yields those that a slice is to be taken from.
        """
        batch_size = checks.integer("batch_size", batch_size)
        least = checks.optional_integer("min_slice_length", min_slice_length, least=0) or 1
        length = checks.optional_integer("max_slice_length", max_slice_length, least=0) or None
        margin = checks.integer("margin", margin, least=0, most=MAX_MARGIN)
        query = query_of(self._core, epochs, length, 1, margin)
        sampler = uniform_sampler(sample_trajectories_uniformly)

        def stream_of(converted: Derived) -> Any:
            own = query if converted.store is self._core else query._replace(epochs=None)
            if trajectory_stream_preprocessing_fn is None:
                return streams.Gathered(converted, own, sampler, batch_size, least)
            return streams.Whole(converted.store, own, sampler)

        stream = streams.WithExample(stream_of, self._task.conversion, self._task.example)
        if (function := trajectory_stream_preprocessing_fn) is None:
            return stream
        return streams.Preprocessed(
            stream, function, self._core, lambda: self.timestep_to_np, query, batch_size, least
        )

    def __repr__(self) -> str:
        return f"<compat.{repr(self._task)[1:]}"

    def close(self) -> None:
        """Closes the environments."""
        self._task.close()
