"""Stepping environments into a store, with episodes that go on from one call to the next."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rltask import envs
from rltask.collection import collect
from rltask.collection.collect import Game
from rltask.collection.replaying import ActionLog, CannotResume, in_classes_of
from rltask.envs.normalizers import Normalizers
from rltask.envs.vectors import NextSeed, Vector
from rltask.episodes import stacks
from rltask.errors import InvalidData
from rltask.store import Writer, as_rows, checked_signals, episodes_of
from rltask.values import checks, fields, joining, plain_fields
from rltask.values.fields import Array, Field
from rltask.values.pickling import Plain


class Context(NamedTuple):
    """What a recurrent policy needs beside the observations. Each member is [n_envs, ...]."""

    first: Any  # Whether the observation starts an episode. The other two are then zero.
    previous_actions: Any
    previous_rewards: Any


BatchedPolicy = Callable[[Any, Context], tuple[Any, ...]]


def check_policy(policy: BatchedPolicy) -> None:
    checks.function("batched_policy", policy, "(observations, context) -> (actions, dist_inputs)")


class Stepper:
    """The episodes in progress, from `start` or `resume` on. After an error, drop it.

    Args:
        may_replay: Whether a load may play these environments' episodes again.
    """

    _ARRAYS = "_began", "_rewards", "_first", "_ended", "_stopped"  # Each [n_envs], or None.

    def __init__(
        self, game: Game, vector: Vector, writer: Writer, next_seed: NextSeed, may_replay: bool
    ) -> None:
        self._game, self._vector, self._writer, self._next_seed = game, vector, writer, next_seed
        self._lead, self._episodes = (vector.n,), episodes_of(writer)
        self._clock, self._began = 0, np.zeros(vector.n, np.int64)  # In vector steps.
        self._rewards, self._none = np.zeros(vector.n, np.float32), np.zeros(vector.n, bool)
        zero = fields.split("actions", envs.spaces.zeros(game.environment.action_space))
        self._actions = (
            zero and joining.concatenated("actions", [zero.as_row()] * vector.n).as_nest()
        )
        # Each of these three is None where it would be all false, which is most of the time.
        self._first: Array | None = None
        self._ended: Array | None = None  # In the last step, and not restarted yet ...
        self._stopped: Array | None = None  # ... and of those, by the time limit alone.
        self._stacker = stacks.FrameStacker(game.stack)
        self._log = ActionLog(vector.n) if may_replay and vector.note_starts() else None
        self._is_settled = False  # Whether all of this agrees with the store, for a save to take.

    def start(self) -> None:
        observations = self._game.observer(self._vector.reset(self._next_seed), 1)
        self._writer.reset(observations)
        self._begin(observations, np.ones(self._vector.n, bool))
        self._is_settled = True

    def to_plain(self) -> Plain | None:
        """Returns what `resume` takes, or None if nothing would be lost. Hold the store's lock."""
        if self._log is None:
            if self._episodes.n_open():
                raise CannotResume("this vector environment cannot start one of them again")
            return None
        plain = self._is_settled and {
            **{name[1:]: fields.copied(name, a) for name, a in self._arrays().items()},
            "n_envs": self._vector.n,
            "clock": self._clock,
            "actions": plain_fields.to_plain(fields.split("actions", self._actions)),
            "shown": plain_fields.to_plain(fields.split("observations", self._stacker.shown())),
            "log": self._log.to_plain(),
            "writer": self._episodes.saved(),
        }
        if not (plain and self._is_settled):  # Another thread may have gone on meanwhile.
            raise CannotResume("the save came in the middle of a reset, or of storing a step")
        return plain

    def _arrays(self) -> dict[str, Array]:
        return {name: a for name in self._ARRAYS if (a := getattr(self, name)) is not None}

    def resume(self, plain: Plain, normalizers: Normalizers) -> None:
        """Goes on with the episodes of a store that has just been loaded, or raises."""
        n, stack = self._vector.n, self._game.stack
        if self._log is None or plain["n_envs"] != n:
            raise CannotResume(f"they were played in another vector, of {plain['n_envs']}")
        for name in self._ARRAYS:
            setattr(self, name, np.reshape(plain[name[1:]], n) if name[1:] in plain else None)
        self._clock, self._log = int(plain["clock"]), ActionLog.from_plain(plain["log"])
        actions = plain_fields.from_plain(plain["actions"])
        self._actions = actions and actions.as_nest()
        self._episodes.reopen(plain["writer"])
        ended, stopped = (self._none if a is None else a for a in (self._ended, self._stopped))
        held = [self._episodes.observed(i) for i in range(n)]
        seen = self._log.play(self._vector, normalizers, held, ended & ~stopped)
        shown = in_classes_of(seen, plain["shown"])
        if stack is None:
            self._stacker.push(shown.as_nest())
        else:
            for k in range(stack.k):
                leaves = tuple(column.take(k, stack.axis or 1) for column in shown.columns)
                frame = Field(shown.structure, leaves).as_nest()
                self._stacker.push(frame) if k else self._stacker.restart(frame, ~self._none)
        self._is_settled = True

    def _begin(self, observations: Any, chosen: Array) -> None:
        self._first = chosen if self._first is None else chosen | self._first
        self._began[chosen], self._rewards[chosen] = self._clock, 0
        self._stacker.restart(observations, chosen)
        if self._log:
            self._log.begin(chosen.nonzero()[0].tolist(), self._vector.starts)

    def _restart(self, ended: Array) -> Array | None:
        """Returns which environments will spend the next step on their reset."""
        self._is_settled = False
        if restarted := self._vector.restart(ended, self._stopped, self._next_seed):
            observations, chosen = self._game.observer(restarted[0], 1), restarted[1]
            self._writer.reset(observations, chosen)
            self._begin(observations, chosen)
            self._ended, self._stopped = None if chosen is ended else ended & ~chosen, None
        self._is_settled = True
        return self._ended

    def step(self, policy: BatchedPolicy, epoch: int) -> tuple[int, list[float]]:
        """Returns how many steps it has stored, and the total returns of the episodes that ended.

        This runs between an environment and JAX, with cold caches, so each call in it counts.
        """
        game, writer, stacker = self._game, self._writer, self._stacker
        resetting = None if self._ended is None else self._restart(self._ended)
        first, actions = self._first, self._actions
        if first is None:
            first = self._none.copy()
        elif type(actions) is np.ndarray and not actions.dtype.hasobject:
            actions[first] = 0
        else:
            actions = _zeroed(actions, first)
        context = tuple.__new__(Context, (first, actions, self._rewards))
        actions, dist_inputs, extras = collect.decision_of(policy(stacker.shown(), context))
        actions = np.array(actions) if hasattr(actions, "shape") else actions
        if type(actions) is not np.ndarray or actions.shape[:1] != self._lead:
            given = as_rows({"actions": fields.required("actions", actions)}, self._lead)
            actions = given["actions"].copy_out(slice(None))

        observations, rewards, terminated, truncated = self._vector.step(actions)
        observations = game.observer(observations, 1)
        rewards, terminated, truncated = checked_signals(self._lead, rewards, terminated, truncated)
        self._is_settled, self._clock = False, self._clock + 1
        if game.time_limit:
            is_due = self._clock - self._began == game.time_limit
            is_due = is_due if resetting is None else is_due & ~resetting
            self._stopped, truncated = is_due & ~(terminated | truncated), truncated | is_due
        if game.info_keys:
            extras = self._with_info(extras, resetting)
        more = {
            "dist_inputs": dist_inputs,
            "extras": extras,
            "epoch": epoch,
            "discount": self._vector.discounts,
        }
        try:
            writer.step(
                actions, rewards, observations, terminated=terminated, truncated=truncated, **more
            )
        except InvalidData:
            if resetting is None or not rewards[resetting].any():
                raise
            rewards = np.where(resetting, 0.0, rewards)  # A wrapper has made one of a reset's zero.
            writer.step(
                actions, rewards, observations, terminated=terminated, truncated=truncated, **more
            )
        stored, ended = self._episodes.n_stored, self._episodes.returns
        returns = [] if ended is None else ended.tolist()
        if game.cut_after:
            self._episodes.cut((self._clock - self._began) % game.cut_after == 0)

        # The writer has seen to it that a step spent on a reset has no reward.
        self._first, self._actions, self._rewards = resetting, actions, rewards.astype(np.float32)
        self._ended = np.logical_or(terminated, truncated) if returns else None
        stacker.push(observations)
        if log := self._log:
            log.add(fields.copied("actions", actions))
        if resetting is not None and (game.stack or game.time_limit or game.info_keys):
            self._begin(observations, resetting)
        elif resetting is not None and log:
            log.begin(resetting.nonzero()[0].tolist(), self._vector.starts)
        self._is_settled = True
        return stored, returns

    def _with_info(self, extras: Any, resetting: Array | None) -> Any:
        """Adds the entries of the info to record. A step that only resets need have none."""
        if resetting is not None and resetting.all():
            return None
        entries = {}
        for key in self._game.info_keys:
            entries[key], is_given = self._vector.info(key)
            if not (has_all := is_given if resetting is None else is_given | resetting).all():
                step = int(self._clock - self._began[np.argmin(has_all)]) - 1
                raise collect.at_step(step, collect.missing_info(key))
        return collect.joined_extras(extras, entries)


def _zeroed(actions: Any, rows: Array) -> Any:
    if field := fields.split("actions", actions):
        for column in field.columns:
            column[rows] = 0
    return field and field.as_nest()
