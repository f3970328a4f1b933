"""Stepping an environment into a store, with episodes that go on from one call to the next."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rltask import checks, collect, envs, fields, stacks
from rltask.collect import Game
from rltask.errors import InvalidData
from rltask.fields import Field
from rltask.store.writer import Writer


class Context(NamedTuple):
    """What a recurrent policy needs beside the observations. Each member is [n_envs, ...]."""

    first: Any  # Whether the observation starts an episode. The other two are then zero.
    previous_actions: Any
    previous_rewards: Any


BatchedPolicy = Callable[[Any, Context], tuple[Any, ...]]


class Stepper:
    """One episode in progress. After an error it is out of step with its environment: drop it."""

    def __init__(self, game: Game, writer: Writer, seed: int) -> None:
        self._game, self._writer = game, writer
        self._frames: Field | None = None  # The latest, as many as a stack shows.
        self.steps, self.total_return, self.has_ended = 0, 0.0, False
        observation = collect.first_observation(game, seed)
        writer.reset(observation)
        self._see(observation)
        self._action = _no_action(game.environment.action_space)
        self._reward = 0.0

    def _see(self, observation: Any) -> None:
        given = fields.required("observations", observation)
        new = Field(given.structure, tuple([leaf[None].copy() for leaf in given.columns]))
        history, before = stacks.history(self._game.stack), self._frames
        if before is not None and history:
            new = stacks.joined(before.rows(-history, stacks.MAX_FRAMES), new)
        elif before is not None:
            new = fields.completed(new, before)
        self._frames = new

    def step(self, policy: BatchedPolicy, epoch: int) -> None:
        game, frames = self._game, self._frames
        assert frames is not None
        shown = stacks.stacked(game.stack, frames, 1) if game.stack else frames
        context = Context(
            np.array([self.steps == 0]),
            self._action and collect.as_nest(self._action),
            np.array([self._reward], np.float32),
        )
        actions, *rest = collect.decision_of(policy(collect.as_nest(shown), context))
        action = _only_row("actions", actions)
        dist_inputs, extras = (
            (field := fields.split(name, value)) and collect.as_nest(_only_row(name, field))
            for name, value in zip(("dist_inputs", "extras"), rest, strict=True)
        )
        outcome = collect.act(game, action, self.steps)
        try:
            self._writer.step(
                collect.as_nest(action),
                outcome.reward,
                outcome.observation,
                terminated=outcome.terminated,
                truncated=outcome.truncated,
                dist_inputs=dist_inputs,
                extras=collect.with_info(game, extras, outcome.info),
                epoch=epoch,
            )
        except InvalidData as error:
            raise collect.at_step(self.steps, error) from None
        self._action = Field(actions.structure, tuple([leaf.copy() for leaf in actions.columns]))
        self._reward = float(np.float32(fields.as_scalar("reward", outcome.reward)))
        self.steps, self.total_return = self.steps + 1, self.total_return + self._reward
        self.has_ended = bool(outcome.terminated or outcome.truncated)
        self._see(outcome.observation)


def _only_row(name: str, field: Field) -> Field:
    for leaf, column in enumerate(field.columns):
        if column.shape[:1] != (1,):
            raise InvalidData(
                f"The policy's {field.structure.paths(name)[leaf]} has shape {column.shape}, but "
                "it needs a first axis of 1: one row for each environment."
            )
    return field.row(0)


def _no_action(space: Any) -> Field | None:
    field = fields.split("actions", envs.spaces.zeros(space))
    return field and field.as_row()


def check_policy(policy: BatchedPolicy) -> None:
    checks.function("batched_policy", policy, "(observations, context) -> (actions, dist_inputs)")
