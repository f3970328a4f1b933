"""Writer: episodes into a store, one step at a time."""

import weakref
from collections.abc import Mapping
from typing import Any

from rltask import checks, fields, trajectory
from rltask.errors import InvalidData
from rltask.fields import Field
from rltask.store import stepping
from rltask.store.engine import Engine
from rltask.store.lanes import Episode
from rltask.store.tape import LANE_ROWS


class Writer:
    """Writes one episode after another. Give each environment, and each thread, its own."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._first: Field | None = None  # From `reset`, until the first step stores it.
        self._episode: Episode | None = None

    def _open_episode(self) -> Episode | None:
        """Returns the episode, unless it has ended or a load has replaced the store's contents."""
        episode, lanes = self._episode, self._engine.storage.lanes
        return episode if episode and lanes.open.get(episode.row // LANE_ROWS) is episode else None

    def reset(self, observation: Any) -> None:
        """Starts an episode. One that is still open is truncated."""
        given = fields.required("observations", observation)
        first = Field(given.structure, tuple([leaf.copy() for leaf in given.columns]))
        with self._engine.lock:
            held = self._engine.storage.tape.schema.fields.get("observations")
            if held and not fields.is_alike(held, first):
                new = fields.completed(first.as_row(), held)
                fields.check_layout("observations", fields.completed(held, new), new)
            self._truncate()
            self._first = first

    def _truncate(self) -> None:
        with self._engine.lock:
            if episode := self._open_episode():
                stepping.truncate(self._engine.storage, episode)
            self._first = self._episode = None

    def step(
        self,
        action: Any,
        reward: Any,
        new_observation: Any,
        *,
        terminated: bool = False,
        truncated: bool = False,
        dist_inputs: Any = None,
        extras: Mapping[str, Any] | None = None,
        epoch: int | None = None,
    ) -> None:
        """Copies in a step, or raises and adds nothing. By default to the newest epoch, or 0.

        If the episode's last step went to another epoch, the episode is cut there.
        """
        ending = trajectory.ending_of(terminated, truncated)
        step = trajectory.split_step(new_observation, action, dist_inputs, extras)
        reward = fields.as_scalar("reward", reward)
        epoch = checks.optional_integer("epoch", epoch, least=0)
        engine = self._engine
        with engine.lock:
            storage, first, episode = engine.storage, None, self._open_episode()
            if episode is None:
                if self._first is None or (self._episode and self._episode.id):
                    raise InvalidData(
                        "This writer has no open episode. Call reset(observation) first, "
                        "and again after an episode ends or the store is loaded."
                    )
                first, row = self._first, storage.lanes.free_row()
                episode = self._episode = Episode(weakref.ref(self), row, row, row)
            elif (episode.row + 2) % LANE_ROWS == 0:
                raise InvalidData("This episode has used up its keys. Call reset to start another.")
            tape = stepping.written(storage, episode.row, first, step, reward)
            epoch = storage.epochs.newest if epoch is None else epoch
            has_dist = step["dist_inputs"] is not None
            commit = stepping.prepare(storage, tape, episode, epoch, ending, has_dist)
            engine.apply(commit, engine.outdated_by(epoch))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a store has no open episodes, so a copy of its writer starts anew."""
        return Writer, (self._engine,)
