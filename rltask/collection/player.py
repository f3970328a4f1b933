"""A task's environments, with the generators that seed them and the episodes left open in them."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rltask import envs
from rltask.checkpoint.format import metadata
from rltask.collection import collect
from rltask.collection.collect import Game, Policy
from rltask.collection.replaying import ActionLog, CannotResume
from rltask.collection.rest import Rest
from rltask.collection.stepper import Stepper
from rltask.envs import starts
from rltask.envs.normalizers import Normalizers
from rltask.episodes import stacks, trajectory
from rltask.episodes.stacks import Stack
from rltask.episodes.trajectory import Trajectory
from rltask.errors import InvalidData
from rltask.replay import ReplayStore, core_of
from rltask.store import MAX_LANES, episodes_of
from rltask.system import terminal
from rltask.values import checks, generators
from rltask.values.pickling import Plain

_PLAIN = "seed", "n_trajectories", "n_interactions", "n_initial", "has_foreign_steps"


class Given(NamedTuple):
    """Which settings a task's caller has chosen. A load takes up the others from the save."""

    limits: bool = True
    stack: bool = True
    info_keys: bool = True
    dtypes: bool = False


class Player:
    """All of a task but its steps. It takes RLTask's arguments, and perhaps environments `made`."""

    def __init__(
        self,
        store: ReplayStore,
        *,
        env: envs.EnvSource,
        dm_suite: bool,
        random_starts: bool,
        n_envs: int,
        max_steps: int | None,
        time_limit: int | None,
        num_stacked_frames: object,
        info_keys: object,
        seed: int,
        made: Sequence[Any] = (),
    ) -> None:
        self.source, self.core, self.seed, self.given = env, core_of(store), seed, Given()
        self.n_trajectories = self.n_interactions = self.n_initial = 0
        self.has_foreign_steps = False  # Whether it began with steps that it has not played.
        options = self._options = envs.Options(
            checks.flag("dm_suite", dm_suite), checks.flag("random_starts", random_starts)
        )
        n_envs = checks.integer("n_envs", n_envs, most=MAX_LANES)
        self.max_steps = checks.optional_integer("max_steps", max_steps)
        self.time_limit = checks.optional_integer("time_limit", time_limit)
        self.stack = stack_of(num_stacked_frames)
        self.info_keys = collect.checked_info_keys(info_keys)
        self.generators = generators.for_playing(seed)
        self.environment = envs.make(env, options, *made[:1])
        self._evaluation: envs.Environment | None = None
        # At most one of these two holds open episodes.
        self._stepper: Stepper | None = None
        self._rest: Rest | None = None
        # The total return of the episode that `play_on` played last. NaN if it began uncounted.
        self.return_so_far = math.nan
        try:
            self.vector = envs.make_vector(env, self.environment, n_envs, options, made[1:])
        except BaseException:
            if envs.can_make(env):
                self.environment.close()
            raise
        self._writer = store.writer(self.vector.n)
        self.normalizers = Normalizers(self.vector.envs)
        self.observer = envs.Observer(self.environment.observation_space)
        self.core.allow_narrowing(self.observer.narrowed)

    def arguments(self) -> dict[str, object]:
        """Returns those of RLTask's with which another task plays as this one does."""
        return {
            "env": self.source,
            **self._options._asdict(),
            "n_envs": self.vector.n,
            "max_steps": self.max_steps,
            "time_limit": self.time_limit,
            "num_stacked_frames": self.stack or 1,
            "info_keys": self.info_keys,
        }

    @property
    def game(self) -> Game:
        """How the task collects."""
        limit, cut_after = self.time_limit or self.max_steps, self.time_limit and self.max_steps
        return Game(self.environment, self.observer, limit, cut_after, self.stack, self.info_keys)

    @property
    def is_within_episode(self) -> bool:
        """Whether `play_on` will go on with an episode that was cut."""
        return self._rest is not None

    def _next_seed(self) -> int:
        return collect.next_seed(self.generators.collecting, self.environment.action_space)

    def play_on(self, game: Game, policy: Policy) -> Trajectory:
        """Plays the next trajectory of an episode that was cut, or else the first of a new one."""
        rest = self._rest
        self.truncate()  # So that after an error a new episode begins.
        if rest is None:
            rest = Rest(collect.begin(game, seed := self._next_seed()), ActionLog(1))
            rest.log.begin([0], [seed])
            self.return_so_far = 0.0
        played = collect.play_from(rest.start, game, policy)
        self.return_so_far += played.total_return
        self.normalizers.fetch()
        if not (played.terminated or played.truncated):
            if played.episode_id is None:
                trajectory.set_episode_id(played, self.core.new_episode_id())
            self._rest = Rest.after(played, rest.log)
        return played

    def keep(self, played: list[Trajectory], epoch: int, is_counted: bool = True) -> None:
        """Stores what it has played. The pieces of an episode keep their common id."""
        pairs = zip(self.core.records(played), played, strict=True)
        records = [record._replace(episode_id=t.episode_id) for record, t in pairs]
        with self.core.transaction():
            self.core.write(epoch, records)
            if is_counted:
                self.n_trajectories += len(records)
                self.n_interactions += sum(record.steps for record in records)
            else:
                self.return_so_far = math.nan

    def evaluate(self, game: Game, policy: Policy) -> Trajectory:
        """Plays a new episode, in an environment of its own if one can be made."""
        if self._evaluation is None and envs.can_make(self.source):
            self._evaluation = envs.make(self.source, self._options)
        if self._evaluation is None:
            self.truncate()
        game = game._replace(environment=self._evaluation or self.environment)
        # Open episodes may be taking their random actions from the space, so it is left alone.
        space = None if self._stepper or self._rest else self.environment.action_space
        own = Normalizers([self._evaluation.env]) if self._evaluation else self.normalizers
        with own.frozen_at(self.normalizers.read()):
            start = collect.begin(game, collect.next_seed(self.generators.evaluating, space))
            return collect.play_from(start, game, policy)

    def stepper(self) -> Stepper:
        """Returns the episodes that are open, starting some if none is."""
        if self._stepper is None:
            if self.game.time_limit and not self.vector.can_reset_some:
                remedy = (
                    "this vector environment, or a wrapper of it, cannot reset one environment. "
                    "Give it a time limit when you make it, such as max_episode_steps."
                )
                name = "time_limit" if self.time_limit else "max_steps"
                raise checks.refuse(name, self.game.time_limit, remedy)
            self._rest = None
            self._stepper = self._new_stepper()
            self._stepper.start()
        return self._stepper

    def _new_stepper(self) -> Stepper:
        may_replay = envs.can_make(self.source)
        return Stepper(self.game, self.vector, self._writer, self._next_seed, may_replay)

    def open_episodes(self) -> Any:
        """Returns what `resume` takes, encoded, or else why it is lost. Hold the store's lock."""
        stepper, rest = self._stepper, self._rest
        samplers = starts.generators_of(self.environment.action_space)
        try:
            if are_open := bool(rest or episodes_of(self._writer).n_open()):
                self._check_is_own()
            if not (own := rest.to_plain() if rest else stepper and stepper.to_plain()):
                return None
            plain = {
                "cut" if rest else "stepped": own,
                "are_open": are_open,  # If not, a vector's random state may still go on.
                "rules": self._rules(),
                "return_so_far": float(self.return_so_far),
                "samplers": [generator.state for generator in samplers],
            }
            return metadata.checked_encoding(plain)
        except (CannotResume, InvalidData) as error:
            why = error if isinstance(error, CannotResume) else "they are too much for a save"
            return metadata.encode({"lost": str(why)})

    def _check_is_own(self) -> None:
        if not envs.can_make(self.source):
            raise CannotResume("env is an object, and not an id or a function that makes one")

    def _rules(self) -> tuple[Any, ...]:
        return self.game.time_limit, self.stack and dataclasses.astuple(self.stack)

    def resume(self, plain: Plain) -> None:
        """Goes on with the episodes of a save that it has just taken, or logs why it does not."""
        try:
            if "lost" in plain:
                raise CannotResume(plain["lost"])
            self._check_is_own()
            if plain["rules"] != self._rules():
                raise CannotResume("they were played under another time limit or frame stack")
            if "cut" in plain:
                self._rest = Rest.resumed(plain["cut"], self.game, self.normalizers, self.core)
            else:
                self._stepper = self._new_stepper()
                self._stepper.resume(plain["stepped"], self.normalizers)
            self.return_so_far = float(plain["return_so_far"])
            samplers = starts.generators_of(self.environment.action_space)
            for generator, state in zip(samplers, plain["samplers"], strict=True):
                generator.state = state
        except BaseException as error:
            self.truncate()
            if not isinstance(error, Exception):
                raise
            if not plain.get("are_open", True):
                return
            why = error if isinstance(error, CannotResume) else f"playing them raised {error!r}"
            logging.getLogger("rltask").warning(
                "The episodes that were open at the save are truncated, and new ones begin: %s.",
                terminal.safe(str(why)),
            )

    def truncate(self) -> None:
        self._stepper = self._rest = None
        self._writer.close()

    def close(self) -> None:
        self.truncate()
        self.vector.close()
        if self._evaluation is not None:
            self._evaluation.close()

    def to_plain(self) -> Plain:
        """Returns it for a pickle, with the environments as they are, but no open episode."""
        return {name: getattr(self, name) for name in _PLAIN} | {
            "arguments": self.arguments(),
            "given": self.given._asdict(),
            "generators": [generators.Sent(own) for own in self.generators],
            "envs": envs.unadapted(self.environment, self.vector),
        }

    @classmethod
    def from_plain(cls, store: ReplayStore, plain: Plain) -> "Player":
        player = cls(store, **plain["arguments"], seed=0, made=plain["envs"])
        vars(player).update({name: plain[name] for name in _PLAIN})
        player.given = Given(**plain["given"])
        player.generators = generators.Playing(
            *(generators.restored(*own) for own in plain["generators"])
        )
        return player


def stack_of(frames: object) -> Stack | None:
    """Returns what `num_stacked_frames` stands for."""
    if isinstance(frames, Stack):  # A runner's task gets the one that a load has taken up.
        return frames
    k = checks.integer("num_stacked_frames", frames, most=stacks.MAX_FRAMES)
    return Stack(k, axis=-1) if k > 1 else None
