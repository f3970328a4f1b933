"""Stepping environments into a store, with episodes that go on from one call to the next."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rltask import checks, collect, envs, fields, stacks
from rltask.collect import Game
from rltask.envs.vectors import NextSeed, Vector
from rltask.fields import Array, Field
from rltask.store.stepping import as_rows
from rltask.store.writer import Writer


class Context(NamedTuple):
    """What a recurrent policy needs beside the observations. Each member is [n_envs, ...]."""

    first: Any  # Whether the observation starts an episode. The other two are then zero.
    previous_actions: Any
    previous_rewards: Any


BatchedPolicy = Callable[[Any, Context], tuple[Any, ...]]


def check_policy(policy: BatchedPolicy) -> None:
    checks.function("batched_policy", policy, "(observations, context) -> (actions, dist_inputs)")


class Stepper:
    """The episodes in progress. After an error it is out of step with them: drop it."""

    def __init__(self, game: Game, vector: Vector, writer: Writer, next_seed: NextSeed) -> None:
        self._game, self._vector, self._writer, self._next_seed = game, vector, writer, next_seed
        n = vector.n
        self._clock, self._began = 0, np.zeros(n, np.int64)  # In vector steps.
        self._totals, self._rewards = np.zeros(n), np.zeros(n)
        no_action = fields.split("actions", envs.spaces.zeros(game.environment.action_space))
        self._actions = no_action and fields.concatenated("actions", [no_action.as_row()] * n)
        # Each of these three is None where it would be all false, which is most of the time.
        self._first: Array | None = None
        self._ended: Array | None = None  # In the last step, and not restarted yet ...
        self._stopped: Array | None = None  # ... and of those, by max_steps alone.
        observations, every = vector.reset(next_seed), np.ones(n, bool)
        writer._reset(observations, every)
        self._shown = observations
        self._begin(observations, every, is_start=True)

    def _begin(self, observations: Field, chosen: Array, is_start: bool = False) -> None:
        self._first = chosen if self._first is None else chosen | self._first
        self._began[chosen], self._totals[chosen] = self._clock, 0
        if stack := self._game.stack:
            if not is_start:
                newest = Field(
                    self._shown.structure, tuple(c[..., -1] for c in self._shown.columns)
                )
                observations = fields.completed(observations, newest)
            repeated = stacks.repeated(stack, observations)
            self._shown = repeated if is_start else fields.where(chosen, repeated, self._shown)
        else:
            self._shown = fields.completed(observations, self._shown)

    def _restart(self, ended: Array) -> Array | None:
        """Returns which environments will spend the next step on their reset."""
        if (restarted := self._vector.restart(ended, self._stopped, self._next_seed)) is None:
            return ended
        observations, chosen = restarted
        self._writer._reset(observations, chosen)
        self._begin(observations, chosen)
        return None if chosen is ended else ended & ~chosen

    def _context(self) -> Context:
        first, actions, rewards = self._first, self._actions, self._rewards.astype(np.float32)
        if first is None:
            first = np.zeros(self._vector.n, bool)
        else:
            rewards[first] = 0
            for column in actions.columns if actions else ():
                column[first] = 0
        return Context(first, actions and collect.as_nest(actions), rewards)

    def step(self, policy: BatchedPolicy, epoch: int) -> tuple[int, list[float]]:
        """Returns the number of steps stored, and the total returns of the episodes that ended."""
        game, vector, writer = self._game, self._vector, self._writer
        resetting = None if self._ended is None else self._restart(self._ended)
        shown = self._shown.copy_out(slice(None)) if game.stack else collect.as_nest(self._shown)
        actions, dist_inputs, extras = collect.decision_of(policy(shown, self._context()))
        for leaf in actions.columns:
            if leaf.shape[:1] != (vector.n,):
                as_rows({"actions": actions}, (vector.n,))
        outcome = vector.step(actions)
        signals = writer._signals(*outcome[1:4])
        self._clock += 1
        if resetting is not None:
            self._began[resetting] = self._clock
        if game.max_steps:
            is_due = self._clock - self._began == game.max_steps
            self._stopped = is_due & ~(signals.terminated | signals.truncated)
            signals = signals._replace(truncated=signals.truncated | is_due)
        if game.info_keys:
            extras = collect.joined_extras(extras, self._info(resetting))
        values = {
            "observations": outcome.observation,
            "actions": actions,
            "dist_inputs": None
            if dist_inputs is None
            else fields.split("dist_inputs", dist_inputs),
            "extras": None if extras is None else fields.split("extras", extras),
        }
        if (
            resetting is not None and resetting.all()
        ):  # None is stored, and the info may be lacking.
            values["extras"] = None
        stored = writer._step(values, signals, epoch)

        self._first, self._rewards = None, signals.rewards
        self._actions = Field(actions.structure, tuple([leaf.copy() for leaf in actions.columns]))
        self._totals += signals.rewards
        if game.stack:
            self._shown = stacks.pushed(self._shown, outcome.observation)
        else:
            self._shown = fields.completed(outcome.observation, self._shown)
        if resetting is not None:
            self._begin(outcome.observation, resetting)
        ended = signals.terminated | signals.truncated
        returns = self._totals[ended].tolist()
        self._ended = ended if returns else None
        return stored, returns

    def _info(self, resetting: Array | None) -> dict[str, Any]:
        """Returns the entries of the info to record. A step that only resets need have none."""
        entries = {}
        for key in self._game.info_keys:
            values, is_given = self._vector.info(key)
            if not (has_all := is_given if resetting is None else is_given | resetting).all():
                env = int(np.argmin(has_all))
                step = int(self._clock - self._began[env]) - 1
                raise collect.at_step(step, collect.missing_info(key))
            entries[key] = values and collect.as_nest(values)
        return entries
