"""Writer: episodes into a store, one step at a time."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rltask import checks, fields, trajectory
from rltask.errors import InvalidData
from rltask.fields import Array, Field
from rltask.store import stepping
from rltask.store.engine import Engine
from rltask.store.lanes import Lanes
from rltask.store.layout import Mode
from rltask.store.stepping import Signals, Values, Write
from rltask.store.tape import Tape
from rltask.trajectory import TERMINATED, TRUNCATED


class Writer:
    """Writes one episode after another, of one environment or of each of `n_envs`.

    Give each thread its own.
    """

    def __init__(self, engine: Engine, n_envs: int | None) -> None:
        self._engine, self._n_envs, self._n = engine, n_envs, n_envs or 1
        self._lead = () if n_envs is None else (n_envs,)  # The first axis of every argument.
        self._own = np.zeros(0, np.int64)
        self._lanes: Lanes | None = None  # In which `_own` are its own. A load replaces them.
        self._first: Field | None = None  # From a reset that came before the store's first step.

    def reset(self, observation: Any, mask: Any = None) -> None:
        """Starts an episode. One that is still open is truncated.

        Args:
            mask: With `n_envs`, which environments start one. By default all do.
        """
        chosen = np.ones(self._n, bool) if mask is None else self._flags("mask", mask)
        self._reset(fields.required("observations", observation), chosen)

    def _reset(self, observations: Field, chosen: Array) -> None:
        values = {"observations": observations}
        with self._engine.lock:
            storage = self._engine.storage
            if not chosen.all() and self._lanes is not storage.lanes and self._first is None:
                remedy = "this writer has no episodes yet. Reset every environment first."
                raise checks.refuse("mask", chosen.tolist(), remedy)
            if "rewards" not in storage.tape.schema.fields or self._first:
                # A mistaken observation must not fix the store's shapes, so it waits for a step.
                self._keep_first(stepping.as_rows(values, self._lead)["observations"], chosen)
                return
            tape, sources = (
                storage.tape,
                stepping.sources_for(storage.tape.schema, values, self._lead),
            )
            if sources is None:
                tape, [sources] = stepping.admitted(storage, [stepping.as_rows(values, self._lead)])
            self._begin(tape, sources, chosen)

    def _keep_first(self, rows: Field, chosen: Array) -> None:
        if self._first is None or chosen.all():
            self._first = Field(rows.structure, tuple([column.copy() for column in rows.columns]))
            return
        fields.check_layout("observations", self._first, rows)
        self._first = fields.where(chosen, rows, self._first)

    def _begin(self, tape: Tape, sources: list[Any], chosen: Array) -> None:
        storage = self._engine.storage
        if self._lanes is not storage.lanes:
            self._own, self._lanes = storage.lanes.claim(self, self._n), storage.lanes
        signals = Signals(np.zeros(self._n), chosen, chosen)
        self._engine.apply(
            Write(self._engine.kernel, storage, self._own, Mode.RESET, tape, sources, signals), ()
        )

    def _truncate(self) -> None:
        """Ends every open episode, and gives up the lanes."""
        with self._engine.lock:
            storage, self._first = self._engine.storage, None
            if self._lanes is storage.lanes:
                every, sources = np.ones(self._n, bool), [None] * len(storage.tape.schema.columns)
                arguments = (storage.tape, sources, Signals(np.zeros(self._n), every, every))
                self._engine.apply(
                    Write(self._engine.kernel, storage, self._own, Mode.CLOSE, *arguments), ()
                )
                self._leave_lanes()

    def _leave_lanes(self) -> None:
        lanes, self._lanes = self._lanes, None
        for lane in self._own.tolist() if lanes else ():
            del lanes.owners[lane]  # type: ignore[union-attr]

    def step(
        self,
        action: Any,
        reward: Any,
        new_observation: Any,
        *,
        terminated: Any = False,
        truncated: Any = False,
        dist_inputs: Any = None,
        extras: Mapping[str, Any] | None = None,
        epoch: int | None = None,
    ) -> None:
        """Copies in a step, or raises and adds nothing. By default to the newest epoch, or 0.

        If an episode's last step went to another epoch, the episode is cut there. With `n_envs`,
        an environment that has ended and not been reset is taken to spend this step on its reset:
        its `new_observation` starts the next episode, and nothing else of it is stored.
        """
        values = trajectory.split_step(new_observation, action, dist_inputs, extras)
        signals = self._signals(reward, terminated, truncated)
        self._step(values, signals, checks.optional_integer("epoch", epoch, least=0))

    def _signals(self, reward: Any, terminated: Any, truncated: Any) -> Signals:
        if self._n_envs is None:
            ending = trajectory.ending_of(terminated, truncated)
            rewards = np.array([fields.as_scalar("reward", reward)])
            return Signals(
                rewards, np.array([ending == TERMINATED]), np.array([ending == TRUNCATED])
            )
        rewards = self._each("reward", reward).astype(np.float64)
        return Signals(
            rewards, self._flags("terminated", terminated), self._flags("truncated", truncated)
        )

    def _each(self, name: str, value: Any) -> Array:
        array = fields.as_array(value, name)
        if array.shape != (self._n,) or array.dtype.kind == "c":
            raise InvalidData(
                f"{name} is {checks.brief(value)}, but it must have shape ({self._n},): "
                "one value for each environment."
            )
        return array

    def _flags(self, name: str, value: Any) -> Array:
        return np.zeros(self._n, bool) if value is False else self._each(name, value).astype(bool)

    def _step(self, values: Values, signals: Signals, epoch: int | None) -> int:
        """Returns how many steps it has stored."""
        engine = self._engine
        with engine.lock:
            engine.wait_for_room()
            storage = engine.storage
            tape, sources = (
                storage.tape,
                stepping.sources_for(storage.tape.schema, values, self._lead),
            )
            if self._first is None and self._lanes is not storage.lanes:
                raise stepping.refusal_without_episode()
            if self._first is not None:
                fields.as_float32("reward", signals.rewards)  # The last that can be refused.
                incoming = [{"observations": self._first}, stepping.as_rows(values, self._lead)]
                tape, [first, sources] = stepping.admitted(storage, incoming)
                self._begin(tape, first, np.ones(self._n, bool))
                tape, self._first = storage.tape, None
            elif sources is None:
                tape, [sources] = stepping.admitted(storage, [stepping.as_rows(values, self._lead)])
            epoch = storage.epochs.newest if epoch is None else epoch
            mode = Mode.STEP if self._n_envs is None else Mode.STEP_OR_RESET
            write = Write(engine.kernel, storage, self._own, mode, tape, sources, signals, epoch)
            engine.apply(write, engine.outdated_by(epoch))
            if self._n_envs is None and (signals.terminated[0] or signals.truncated[0]):
                self._leave_lanes()
            return write.steps

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a store has no open episodes, so a copy of its writer starts anew."""
        return Writer, (self._engine, self._n_envs)
