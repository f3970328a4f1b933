"""Writer: episodes into a store, one step at a time."""

import _thread
import operator
import sys
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from rltask.episodes import trajectory
from rltask.errors import InvalidData
from rltask.kernel.layout import LANE_STATE, Mode, State, Status
from rltask.store.columns.columns import Columns
from rltask.store.store import Store
from rltask.store.tables.epochs import Epoch
from rltask.store.tables.lanes import Lanes
from rltask.store.writing import stepping
from rltask.store.writing.sources import Matcher, Sources, admitted, as_rows
from rltask.store.writing.stepping import Owned, Signals, Write, Written
from rltask.values import checks, fields, joining, summaries
from rltask.values.fields import Array, Field
from rltask.values.settings import Fixed

_BOOL, _REWARDS = np.dtype(bool), (np.dtype(np.float64), np.dtype(np.float32))
_UNTRIED: tuple[int, Written] = Status.NEEDS_ROOM, (0, [])
_LARGE_REWARD = 1e18  # As in step.c. A whole lane of smaller ones adds less than a rounding error.
_NO_EPOCH = Epoch(0)  # For a write that stores no step.
_FLAGS = np.array([False]), np.array([True])


class Writer:
    """Writes one episode after another, of one environment or of each of `n_envs`.

    Give each thread its own. Dropping it truncates its open episodes.
    """

    _lanes: Lanes | None = None  # In which `_own` are its own. A load replaces them.
    n_envs: Fixed[int | None] = Fixed(lambda self: self._n_envs)

    def __init__(self, owner: object, store: Store, n_envs: int | None) -> None:
        self._owner = owner  # The ReplayStore, by which it is pickled.
        self._store, self._n_envs, self._n = store, n_envs, n_envs or 1
        self._lead = () if n_envs is None else (n_envs,)  # The first axis of every argument.
        self._mode = Mode.STEP if n_envs is None else Mode.STEP_OR_RESET
        self._own = Owned(np.zeros(0, np.int64), np.zeros(self._n))
        self._no_rewards, self._all = np.zeros(self._n), np.ones(self._n, bool)
        self._first: Field | None = None  # From a reset that came before the store's first step.
        self._matcher = Matcher(store.storage.columns.schema, self._lead)
        self._written: Any = 0, []  # By the last step. It begins as a Written does.

    def _match(self, columns: Columns, values: tuple[Any, ...]) -> Sources | None:
        if self._matcher.schema is not columns.schema:
            self._matcher = Matcher(columns.schema, self._lead)
        return self._matcher.match(values)

    def reset(self, observation: Any, mask: Any = None) -> None:
        """Starts an episode. One that is still open is truncated.

        Args:
            mask: With `n_envs`, which environments start one. By default all do.
        """
        chosen = self._all if mask is None else self._flags("mask", mask)
        with self._store.entered():
            storage = self._store.storage
            if (
                self._lanes is not storage.lanes
                and mask is not None
                and self._first is None
                and not chosen.all()
            ):
                remedy = "this writer has no episodes yet. Reset every environment first."
                raise checks.refuse("mask", chosen.tolist(), remedy)
            columns, sources = storage.columns, self._match(storage.columns, (observation,))
            if sources is None or self._first:
                rows = as_rows(
                    {"observations": fields.required("observations", observation)}, self._lead
                )
                if not columns.schema.fields or self._first:
                    # It waits for a step, so that a mistake does not fix the store's shapes.
                    self._keep_first(rows["observations"], chosen)
                    return
                columns, [sources] = admitted(storage, [rows])
            self._mark(Mode.RESET, columns, sources, chosen)

    def _keep_first(self, rows: Field, chosen: Array) -> None:
        if self._first is None or chosen.all():
            self._first = rows.copy()
            return
        both = joining.concatenated("observations", [self._first, rows])
        self._first = fields.where(chosen, both.rows(self._n, 2 * self._n), both.rows(0, self._n))

    def _mark(self, mode: Mode, columns: Columns, sources: Sources, chosen: Array) -> None:
        """Ends the chosen environments' episodes, and for a RESET begins their next."""
        store, storage = self._store, self._store.storage
        if self._lanes is not storage.lanes:
            self._own = self._own._replace(lanes=storage.lanes.claim(self._n))
            self._lanes = storage.lanes
        signals, kernel = (self._no_rewards, chosen, chosen), store.kernel
        if (
            columns is storage.columns
            and storage.has_lazy_returns
            and not (columns.schema.cells or store.limiter)
        ):
            given = self._own, mode, sources, signals
            if stepping.attempt(kernel, storage, columns, _NO_EPOCH, *given)[0] == Status.WRITTEN:
                return
        store.apply(Write(kernel, storage, self._own, mode, columns, sources, signals), ())

    def __del__(self) -> None:
        """The garbage collector may call it at any moment, also in the middle of a write."""
        if self._lanes is None or sys.is_finalizing():
            return
        store = self._store
        if store.is_held() or not store.lock.acquire(timeout=1):
            _thread.start_new_thread(self._truncate, ())  # `threading` would take locks of its own.
            return
        try:
            self._truncate()
        finally:
            store.lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        with self._store.lock:
            storage, n_open = self._store.storage, 0 if self._first is None else self._n
            if self._lanes is storage.lanes:
                n_open = int(np.count_nonzero(storage.lanes.array[self._own.lanes, LANE_STATE]))
            title = f"Writer with {n_open} of {self._n} episode{'s' * (self._n > 1)} open"
            return summaries.block(title, storage.columns.schema.summary())

    def close(self) -> None:
        """Truncates its open episodes. A `reset` can begin others later."""
        with self._store.entered():
            self._truncate()

    def _truncate(self) -> None:
        with self._store.lock:
            storage, self._first = self._store.storage, None
            if self._lanes is storage.lanes:
                nothing: Sources = [None] * len(storage.columns.schema.columns)
                self._mark(Mode.CLOSE, storage.columns, nothing, self._all)
                self._leave()

    def _cut(self, chosen: Array) -> None:
        """Has the chosen environments' open episodes go on in new trajectories."""
        with self._store.lock:
            if self._lanes is (lanes := self._store.storage.lanes):
                own = self._own.lanes[chosen]
                lanes.array[own[lanes.array[own, LANE_STATE] == State.OPEN], LANE_STATE] = State.CUT

    def _leave(self) -> None:
        lanes, self._lanes = self._lanes, None
        assert lanes is not None
        lanes.in_use.difference_update(self._own.lanes.tolist())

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
        discount: Any = None,
    ) -> None:
        """Copies in a step, or raises and adds nothing. By default to the newest epoch, or 0.

        If an episode's last step went to another epoch, the episode is cut there. With `n_envs`,
        an environment that has ended and not been reset is taken to spend this step on its reset:
        its `new_observation` starts the next episode, and nothing else of it is stored.

        `discount`, from -1 to 1, multiplies gamma between this step and the next.
        """
        # The usual step is one call to the kernel. A call of a Python function would add a tenth
        # to its cost, so this makes none. What is not usual declines, and takes the long way.
        store, written = self._store, None
        gap = None if discount is None else fields.as_gaps("discount", discount, self._lead)
        with store.entered() if store.is_held() else store.lock:
            storage, keep = store.storage, store.n_replay_epochs
            columns, table, (lowest, oldest, at, tally) = (
                storage.columns,
                storage.table,
                storage.epochs.ends,
            )
            if (
                (epoch is None or (type(epoch) is int and epoch == at))
                and tally
                and self._lanes is storage.lanes
                and self._matcher.schema is columns.schema
                and not (store.limiter or (keep and lowest <= at - keep))
            ):
                runs, lanes = storage.insertions.array, storage.lanes.array
                try:
                    written = store.kernel.step(
                        (table.array, runs, table.journal, lanes, storage.counters, tally),
                        columns.attached or columns.handle(store.kernel),
                        self._own,
                        self._mode,
                        self._matcher.description,
                        store.max_replay_steps,
                        storage.history,
                        oldest,
                        storage.release_at,
                        new_observation,
                        action,
                        dist_inputs,
                        extras,
                        gap,
                        reward,
                        terminated,
                        truncated,
                    )
                    if written and written[2]:
                        store.follow_write()
                except BaseException:  # A Ctrl-C must not leave the store over its limit.
                    store.follow_write()
                    raise
            if written is None:
                values = new_observation, action, dist_inputs, extras, gap
                signals = self._signals(reward, terminated, truncated)
                written = self._step(values, signals, checks.optional_integer("epoch", epoch, 0))
            self._written = written
            if written[1] and self._n_envs is None:
                self._leave()

    def _signals(self, reward: Any, terminated: Any, truncated: Any) -> Signals:
        if self._n_envs is None:
            return (
                np.array([fields.as_scalar("reward", reward)]),
                _FLAGS[fields.as_flag("terminated", terminated)],
                _FLAGS[fields.as_flag("truncated", truncated)],
            )
        if not (
            type(reward) is type(terminated) is type(truncated) is np.ndarray
            and reward.shape == terminated.shape == truncated.shape == self._lead
            and terminated.dtype is truncated.dtype is _BOOL
            and reward.dtype in _REWARDS
            and terminated.strides == truncated.strides == (1,)
            and reward.flags.c_contiguous
        ):
            reward = self._each("reward", reward).astype(np.float64)
            terminated, truncated = (
                self._flags("terminated", terminated),
                self._flags("truncated", truncated),
            )
        return reward, terminated, truncated

    def _each(self, name: str, value: Any) -> Array:
        array = fields.as_array(value, name)
        if array.shape != (self._n,) or array.dtype.kind == "c":
            raise InvalidData(
                f"{name} is {checks.brief(value)}, but it must have shape ({self._n},): "
                "one value for each environment."
            )
        return array

    def _flags(self, name: str, value: Any) -> Array:
        if value is False:
            return np.zeros(self._n, bool)
        return fields.as_flags(name, self._each(name, value))

    def _step(self, values: tuple[Any, ...], signals: Signals, epoch: int | None) -> Written:
        """Takes the values in the order of `sources.NAMES`. Hold the lock."""
        store = self._store
        store.wait_for_room()
        storage = store.storage
        columns, epoch = storage.columns, storage.epochs.newest if epoch is None else epoch
        if (
            _LARGE_REWARD < abs(signals[0]).max() <= fields.FLOAT32_MAX
            and self._lanes is storage.lanes
        ):
            stepping.check_returns(store, self._own.lanes, signals[0], epoch)
        sources, held = self._match(columns, values), storage.epochs.get(epoch)
        status, written = _UNTRIED
        is_usual = self._lanes is storage.lanes and not (columns.schema.cells)
        if sources and held and is_usual and not store.outdated_by(epoch):
            try:
                status, _, written = stepping.attempt(
                    store.kernel, storage, columns, held, self._own, self._mode, sources, signals
                )
                store.follow_write()
            except BaseException:
                store.follow_write()
                raise
        return self._step_with_care(values, sources, signals, epoch) if status else written

    def _step_with_care(
        self, values: tuple[Any, ...], sources: Sources | None, signals: Signals, epoch: int
    ) -> Written:
        store, storage = self._store, self._store.storage
        if self._first is None and self._lanes is not storage.lanes:
            raise stepping.refusal_without_episode()
        columns, outdated = storage.columns, store.outdated_by(epoch)
        if self._first is not None:
            fields.as_float32("reward", signals[0])  # The last that can be refused.
            rows = as_rows(trajectory.split_step(*values), self._lead)
            columns, [first, sources] = admitted(storage, [{"observations": self._first}, rows])
            self._mark(Mode.RESET, columns, first, self._all)
            columns, self._first = storage.columns, None
        elif sources is None:
            columns, [sources] = admitted(
                storage, [as_rows(trajectory.split_step(*values), self._lead)]
            )
        write = Write(
            store.kernel, storage, self._own, self._mode, columns, sources, signals, epoch
        )
        store.apply(write, outdated)
        return write.written

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a store has no open episodes, so a copy of its writer starts anew."""
        return operator.methodcaller("writer", self._n_envs), (self._owner,)
