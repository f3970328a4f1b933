"""A writer's episodes in progress, and the one call to the kernel that adds to them.

If the kernel's `write` returns a Status, Python changes the schema, makes room or words the error,
and calls it again.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rltask.episodes import trajectory
from rltask.errors import Error, InvalidData
from rltask.kernel import layout
from rltask.kernel.layout import LANE_END, LANE_STATE, Mode, Owned, State, Status, Step
from rltask.store import reading
from rltask.store.columns import blocks
from rltask.store.columns.columns import Columns
from rltask.store.store import Store
from rltask.store.tables.epochs import Epoch
from rltask.store.tables.lanes import Lanes
from rltask.values import checks, fields, joining
from rltask.values.fields import FLOAT32_MAX, Array, Field, Fields

_REFUSALS = {
    Status.NO_EPISODE: "has no open episode. Call reset(observation) first, and again after an "
    "episode ends or the store is loaded.",
    Status.BAD_REWARD: "is given a reward of {reward}, but it must be finite in float32. Fix or "
    "scale it at its source.",
    Status.NOT_BLANK: "has ended its episode, and is given a reward or an ending. A step that only "
    "resets has neither. If it has reset already, call reset(observations, mask) first.",
    Status.NO_KEYS: "has used up its keys. Go on with a new writer.",
}
_LARGE_REWARD = 1e18  # A whole lane of smaller ones adds less to a return than a rounding error.
_MISFIT, _OVER_LIMIT = Status.MISFIT, Status.OVER_LIMIT  # Quicker to look up.
_ONE_NUMBER = fields.plain(np.zeros(1, np.float32))


class Episodes:
    """One writer's open episodes, of `n_envs` environments or of one. Hold the store's lock."""

    def __init__(self, store: Store, n_envs: int | None) -> None:
        self._store, self.n = store, n_envs or 1
        self.lead = () if n_envs is None else (n_envs,)  # The first axis of every value.
        self.lanes: Lanes | None = None  # In which it has claimed its own. A load replaces them.
        self._own = Owned(np.zeros(0, np.int64), np.zeros(self.n), n_envs is not None)
        self._all = np.ones(self.n, bool)
        self._first: Field | None = None  # From a reset that came before the store's first step.
        self.n_stored = 0  # The steps that the last write stored, ...
        self.returns: Sequence[
            float
        ] = ()  # ... and the total returns of the episodes that it ended.

    def n_open(self) -> int:
        if self.lanes is not (lanes := self._store.storage.lanes):
            return 0 if self._first is None else self.n
        return int(np.count_nonzero(lanes.array[self._own.lanes, LANE_STATE]))

    def write(self, mode: Mode, step: tuple[Any, ...], epoch: int | None = None) -> None:
        """Writes a `Step`, or raises and changes nothing. By default to the newest epoch.

        A call of a Python function costs a tenth of a step, so until a Status this makes none.
        """
        store = self._store
        storage, keep, cap = store.storage, store.n_replay_epochs, store.max_replay_steps
        columns, table, lanes = storage.columns, storage.table, storage.lanes
        lowest, oldest, at, counters = storage.epochs.ends
        if epoch is not None and (type(epoch) is not int or epoch != at):
            at = checks.integer("epoch", epoch, least=0)
            counters = storage.epochs[at].counters if at in storage.epochs else None
        runs, status = storage.insertions.array, _MISFIT
        tables = table.array, runs, table.journal, lanes.array, storage.counters, counters
        try:
            if self.lanes is lanes:
                status, _, self.n_stored, self.returns = store.kernel.write(
                    None if counters is None or (keep and lowest <= at - keep) else tables,
                    None if cap is None else (cap, storage.history, oldest, storage.release_at),
                    columns.attached or columns.handle(store.kernel),
                    columns.blocks,
                    columns.schema.form,
                    self._own,
                    mode,
                    _LARGE_REWARD,
                    step,
                )
            if status and status != _OVER_LIMIT:
                self._prepare_and_write(status, mode, Step(*step), at)
            elif status or store.limiter:
                store.follow_write()
        except BaseException:  # A Ctrl-C must not leave the store over its limit.
            store.follow_write()
            raise
        if self.returns and not self.lead:
            self._leave()

    def _prepare_and_write(self, status: int, mode: Mode, step: Step, at: int) -> None:
        """Refuses what cannot be stored, and grows the schema, the epochs and the blocks."""
        store, storage = self._store, self._store.storage
        columns, outdated = storage.columns, []
        if mode >= Mode.STEP:
            reward, ended, cut = checked_signals(
                self.lead, step.reward, step.terminated, step.truncated
            )
            step = step._replace(reward=reward, terminated=ended, truncated=cut)
            if self.lanes is storage.lanes:
                self._check_returns(step.reward, at)
            elif self._first is None:
                raise InvalidData(f"This writer {_REFUSALS[Status.NO_EPISODE]}")
            outdated = store.outdated_by(at)
        if self._first and not (self.lanes is storage.lanes and self.n_open()):
            fields.as_float32("reward", step.reward)  # The last that can be refused.
            given = [{"observations": self._first}, self._rows(mode, step)]
            columns, [first, values] = self._admitted(given)
            self._claim()
            begin = Step(terminated=self._all, **first)
            store.apply(_Write(store, self._own, Mode.RESET, begin, columns, at), ())
            columns, step, self._first = storage.columns, step._replace(**values), None
        elif status == Status.MISFIT:
            columns, [values] = self._admitted([self._rows(mode, step)])
            step = step._replace(**values)
        store.apply(write := _Write(store, self._own, mode, step, columns, at), outdated)
        self.n_stored, self.returns = write.n_stored, write.returns

    def _rows(self, mode: Mode, step: Step) -> Fields:
        if mode == Mode.RESET:
            observation = fields.required("observations", step.observations)
            return as_rows({"observations": observation}, self.lead)
        return as_rows(trajectory.split_step(*step[: len(layout.STEP_FIELDS)]), self.lead)

    def _admitted(self, incoming: list[Fields]) -> tuple[Columns, list[dict[str, Any]]]:
        """Returns columns whose schema takes some steps' fields, and those fields in its form."""
        storage = self._store.storage
        incoming[-1] = fields.marked(incoming[-1]) | {
            "rewards": _ONE_NUMBER,
            "returns": _ONE_NUMBER,
        }
        columns, completed = storage.columns.admitting(incoming, storage.ranges, storage.narrowed)

        def nested(name: str, field: Field | None) -> Any:
            rows = columns.schema.cast(name, field) if field else []
            leaves = (leaf if self.lead else leaf[0, ...] for leaf in rows)
            return field and columns.schema.fields[name].structure.build(leaves)

        return columns, [
            {n: nested(n, own.get(n)) for n in layout.STEP_FIELDS} for own in completed
        ]

    def _check_returns(self, rewards: Array, epoch: int) -> None:
        """Refuses rewards that would take an earlier step's return beyond float32."""
        if not _LARGE_REWARD < abs(rewards).max().item() <= FLOAT32_MAX:
            return
        storage = self._store.storage
        for lane, reward in zip(storage.lanes.array[self._own.lanes], rewards, strict=True):
            at = (
                storage.table.find(lane[layout.LANE_ENTRY])
                if lane[LANE_STATE] == State.OPEN
                else -1
            )
            if at < 0 or (entry := storage.table.array[at].tolist())[layout.EPOCH] != epoch:
                continue
            row, held = entry[layout.ROW], {}
            for name in storage.columns.schema.fields.keys() & reading.SUMMED:
                [own] = storage.columns.field(name, row, row + entry[layout.STEPS]).columns
                new = reward if name == "rewards" else 0  # The last step's gap changes nothing.
                held[name] = fields.plain(np.append(own, own.dtype.type(new)))
            try:
                reading.returns_of(self._store.kernel, held, storage.gamma)
            except InvalidData:
                problem = f"reward is {reward:g}, which would take its episode's returns"
                raise InvalidData(f"{problem} beyond float32. Scale the rewards down.") from None

    def reset(self, observation: Any, mask: Any) -> None:
        """Begins the episodes that `mask` chooses, or all for None, and truncates those before."""
        storage = self._store.storage
        chosen = self._all if mask is None else _flags("mask", mask, self.n)
        is_new, step = self.lanes is not storage.lanes, Step(observation, terminated=chosen)
        if is_new and mask is not None and self._first is None and not chosen.all():
            remedy = "this writer has no episodes yet. Reset every environment first."
            raise checks.refuse("mask", chosen.tolist(), remedy)
        if is_new and (self._first or not storage.columns.schema.fields):
            # It waits for a step, so that a mistake does not fix the store's shapes.
            rows, n = self._rows(Mode.RESET, step)["observations"], self.n
            if self._first and not chosen.all():
                both = joining.concatenated("observations", [self._first, rows])
                rows = fields.where(chosen, both.rows(n, 2 * n), both.rows(0, n))
            self._first = rows.copy()
            return
        self._first = None
        self._claim()
        try:
            self.write(Mode.RESET, step)
        except Error:
            if is_new:
                self._leave()
            raise

    def truncate(self) -> None:
        """Ends the open episodes."""
        self._first = None
        if self.lanes is self._store.storage.lanes:
            self.write(Mode.CLOSE, Step(terminated=self._all))
            self._leave()

    def cut(self, chosen: Array) -> None:
        """Has the chosen open episodes go on in new trajectories. This takes the lock itself."""
        with self._store.lock:
            if self.lanes is (lanes := self._store.storage.lanes):
                own = self._own.lanes[chosen]
                lanes.array[own[lanes.array[own, LANE_STATE] == State.OPEN], LANE_STATE] = State.CUT

    def _claim(self) -> None:
        if self.lanes is not (storage := self._store.storage).lanes:
            self._own = Owned(storage.lanes.claim(self.n), self._own.totals, bool(self.lead))
            storage.has_lazy_returns, self.lanes = True, storage.lanes

    def _leave(self) -> None:
        lanes, self.lanes, self._first = self.lanes, None, None
        assert lanes is not None
        lanes.in_use.difference_update(self._own.lanes.tolist())


class _Write:
    """A write that brings new columns, rows or an epoch with it, as a `snapshots.Change`."""

    def __init__(
        self, store: Store, own: Owned, mode: Mode, step: Step, columns: Columns, epoch: int
    ) -> None:
        self._store, self._own, self._mode, self._step = store, own, mode, step
        self.columns, self._version = columns, store.storage.version
        self._epoch = store.storage.epochs.get(epoch) or Epoch(epoch)

    @property
    def epochs(self) -> list[Epoch]:
        return [self._epoch] if self._epoch.n_trajectories else []

    def commit(self) -> None:
        storage, kernel, lanes = self._store.storage, self._store.kernel, self._own.lanes
        while storage.version == self._version:
            storage.make_room(len(lanes))
            tables, target = storage.tables(self._epoch), self.columns
            status, env, self.n_stored, self.returns = kernel.write(
                *(tables, None, target.handle(kernel), target.blocks, target.schema.form),
                *(self._own, self._mode, FLOAT32_MAX, self._step),
            )
            if status == Status.NEEDS_ROOM:
                # Lanes that fill together get their blocks together, which costs less.
                n = 1 + (len(lanes) > 1) * (blocks.rows_for(target.schema, storage.lane_rows) // 2)
                rows = [(end, end + n) for end in storage.lanes.array[lanes, LANE_END].tolist()]
                self.columns = target.reserving(rows, storage.lane_rows, storage.recycler.zeros)
            elif status:
                who = f"Environment {env}" if self._mode == Mode.STEP_OR_RESET else "This writer"
                reward = self._step.reward[env] if status == Status.BAD_REWARD else None
                raise InvalidData(f"{who} {_REFUSALS[status].format(reward=reward)}")
        storage.columns = self.columns
        for epoch in self.epochs:
            storage.epochs.put(epoch)


def as_rows(given: dict[str, Field | None], lead: tuple[int, ...]) -> Fields:
    """Returns fields with a row axis, which `lead` says that they have already or not."""
    rows = {name: field if lead else field.as_row() for name, field in given.items() if field}
    for name, field in rows.items():
        for leaf, column in enumerate(field.columns):
            if lead and column.shape[:1] != lead:
                raise InvalidData(
                    f"{field.structure.paths(name)[leaf]} has shape {column.shape}, but it needs a "
                    f"first axis of {lead[0]}: one row for each environment."
                    + " A tuple is a nest: give a list or an array."
                    * (field.structure.kind == "tuple")
                )
    return rows


def checked_signals(
    lead: tuple[int, ...], reward: Any, terminated: Any, truncated: Any
) -> tuple[Array, Array, Array]:
    """Returns each environment's reward and its two flags as arrays, or says what is wrong."""
    if not lead:
        reward = np.array([fields.as_scalar("reward", reward)])
        terminated = np.array([fields.as_flag("terminated", terminated)])
        truncated = np.array([fields.as_flag("truncated", truncated)])
    [n] = lead or [1]
    if (reward := _each("reward", reward, n)).dtype.char not in "fd":
        reward = reward.astype(np.float64)
    return reward, _flags("terminated", terminated, n), _flags("truncated", truncated, n)


def _each(name: str, value: Any, n: int) -> Array:
    array = fields.as_array(value, name)
    if array.shape != (n,) or array.dtype.kind == "c":
        problem = f"{name} is {checks.brief(value)}, but it must have shape ({n},)"
        raise InvalidData(f"{problem}: one value for each environment.")
    return array


def _flags(name: str, value: Any, n: int) -> Array:
    is_none = np.isscalar(value) and value == 0
    flags = np.zeros(n, bool) if is_none else _each(name, value, n)
    return flags if flags.dtype.kind == "b" else fields.as_flags(name, flags)
