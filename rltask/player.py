"""A task's environments, with the generators that seed them and the episodes left open in them."""

import numpy as np

from rltask import checks, collect, envs
from rltask.collect import Game, Policy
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
        store: ReplayStore,
        *,
        dm_suite: bool,
        n_envs: int,
        max_steps: int | None,
        stack: Stack | None,
        info_keys: object,
        seed: int,
    ) -> None:
        self.source, self._dm_suite = source, checks.flag("dm_suite", dm_suite)
        n_envs = checks.integer("n_envs", n_envs, most=MAX_LANES)
        rules = (
            checks.optional_integer("max_steps", max_steps),
            stack,
            collect.checked_info_keys(info_keys),
        )
        # Evaluation has a generator of its own, so that it does not change what is collected.
        self.generators = [generators.seeded(s) for s in np.random.SeedSequence(seed).spawn(2)]
        self.game = Game(envs.make(source, self._dm_suite), *rules)
        self._evaluation: envs.Environment | None = None
        self._stepper: Stepper | None = None
        try:
            self.vector = envs.make_vector(source, self.game.environment, n_envs, self._dm_suite)
        except BaseException:
            if envs.can_make(source):
                self.game.environment.close()
            raise
        self._writer = store.writer(self.vector.n)

    def _next_seed(self) -> int:
        return collect.next_seed(self.generators[0], self.game.environment.action_space)

    def episodes(self, policy: Policy, n: int) -> list[Trajectory]:
        self.truncate()
        return [collect.play_episode(self.game, policy, self._next_seed()) for _ in range(n)]

    def evaluate(self, policy: Policy, max_steps: int | None) -> Trajectory:
        if self._evaluation is None and envs.can_make(self.source):
            self._evaluation = envs.make(self.source, self._dm_suite)
        if self._evaluation is None:
            self.truncate()
        game = self.game._replace(
            environment=self._evaluation or self.game.environment,
            max_steps=max_steps or self.game.max_steps,
        )
        # Open episodes may be taking their random actions from the space, so it is left alone.
        space = None if self._stepper else self.game.environment.action_space
        return collect.play_episode(game, policy, collect.next_seed(self.generators[1], space))

    def stepper(self) -> Stepper:
        """Returns the episodes that are open, starting some if none is."""
        if self._stepper is None:
            if self.game.max_steps and not self.vector.can_reset_some:
                remedy = (
                    "this vector environment cannot reset one of its own. Give it a time limit."
                )
                raise checks.refuse("max_steps", self.game.max_steps, remedy)
            self._stepper = Stepper(self.game, self.vector, self._writer, self._next_seed)
        return self._stepper

    def truncate(self) -> None:
        self._stepper = None
        self._writer._truncate()

    def close(self) -> None:
        self.vector.close()
        if self._evaluation is not None:
            self._evaluation.close()

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_stepper": None}  # A copy of a store has no open episode.
