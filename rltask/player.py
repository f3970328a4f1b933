"""A task's environments, with the generators that seed them and the episodes left open in them."""

from typing import Any

from rltask import checks, collect, cuts, envs, trajectory
from rltask.collect import Game, Policy
from rltask.envs.normalizers import Normalizers
from rltask.replay import ReplayStore
from rltask.stacks import Stack
from rltask.stepper import Stepper
from rltask.store import generators
from rltask.store.lanes import MAX_LANES
from rltask.trajectory import Trajectory


class Player:
    def __init__(
        self,
        source: envs.EnvSource,
        options: envs.Options,
        store: ReplayStore,
        *,
        n_envs: int,
        max_steps: int | None,
        time_limit: int | None,
        stack: Stack | None,
        info_keys: object,
        seed: int,
    ) -> None:
        self.source, self._options, self._engine = source, options, store._engine
        n_envs = checks.integer("n_envs", n_envs, most=MAX_LANES)
        self.max_steps = checks.optional_integer("max_steps", max_steps)
        self.time_limit = checks.optional_integer("time_limit", time_limit)
        self._stack, self._info_keys = stack, collect.checked_info_keys(info_keys)
        self.generators = generators.for_playing(seed)
        self.environment = envs.make(source, options)
        self._evaluation: envs.Environment | None = None
        # At most one of these two holds open episodes.
        self._stepper: Stepper | None = None
        self._rest: Trajectory | None = None  # Of an episode that was cut.
        try:
            self.vector = envs.make_vector(source, self.environment, n_envs, options)
        except BaseException:
            if envs.can_make(source):
                self.environment.close()
            raise
        self._writer = store.writer(self.vector.n)
        self._attach()

    def _attach(self) -> None:
        self.normalizers = Normalizers(self.vector.envs)
        self.observer = envs.Observer(self.environment.observation_space)
        self._engine.storage.narrowed = self.observer.narrowed

    def arguments(self) -> dict[str, object]:
        """Returns those of RLTask's with which another task plays as this one does."""
        return {
            "env": self.source,
            **self._options._asdict(),
            "n_envs": self.vector.n,
            "max_steps": self.max_steps,
            "time_limit": self.time_limit,
            "num_stacked_frames": self._stack or 1,
            "info_keys": self._info_keys,
        }

    @property
    def game(self) -> Game:
        """How the task collects."""
        limit, cut_after = self.time_limit or self.max_steps, self.time_limit and self.max_steps
        return Game(self.environment, self.observer, limit, cut_after, self._stack, self._info_keys)

    @property
    def is_within_episode(self) -> bool:
        """Whether `play_on` will go on with an episode that was cut."""
        return self._rest is not None

    def _next_seed(self) -> int:
        return collect.next_seed(self.generators[0], self.environment.action_space)

    def play_on(self, game: Game, policy: Policy) -> Trajectory:
        """Plays the next trajectory of an episode that was cut, or else the first of a new one."""
        start = self._rest
        self.truncate()  # So that after an error a new episode begins.
        if start is None:
            start = collect.begin(game, self._next_seed())
        played = collect.play_from(start, game, policy)
        self.normalizers.fetch()
        if not (played.terminated or played.truncated):
            if played.episode_id is None:
                trajectory.set_episode_id(played, self._engine.new_episode_id())
            self._rest = cuts.following(played)
        return played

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
            start = collect.begin(game, collect.next_seed(self.generators[1], space))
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
            self._stepper = Stepper(self.game, self.vector, self._writer, self._next_seed)
        return self._stepper

    def truncate(self) -> None:
        self._stepper = self._rest = None
        self._writer._truncate()

    def close(self) -> None:
        self.truncate()
        self.vector.close()
        if self._evaluation is not None:
            self._evaluation.close()

    def __getstate__(self) -> dict[str, object]:
        """A copy of a store has no open episode."""
        return self.__dict__ | {
            "_stepper": None,
            "_rest": None,
            "normalizers": None,
            "observer": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.generators = [generators.restored(own) for own in self.generators]
        self._attach()
