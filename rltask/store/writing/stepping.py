"""A writer's episodes in progress, and the one call to the kernel that adds to them.

If the kernel's `write` returns a Status, Python changes the schema, makes room or words the error,
and calls it again.
"""

import weakref
from typing import Any

import numpy as np

from rltask.errors import Error, InvalidData
from rltask.kernel import layout
from rltask.kernel.layout import (
    LANE_ORIGIN,
    LANE_STATE,
    Mode,
    Owned,
    State,
    Status,
    Step,
)
from rltask.store import reading
from rltask.store.columns.columns import Columns
from rltask.store.observations import Observed, observed
from rltask.store.store import Store
from rltask.store.tables.epochs import Epoch
from rltask.store.writing import admitting
from rltask.store.writing.progress import Progress, reopened, saved
from rltask.values import checks, fields, joining
from rltask.values.fields import FLOAT32_MAX, Array
from rltask.values.pickling import Plain

_REFUSALS = {
    Status.NO_EPISODE: "has no open episode. Call reset(observation) first, and again after an "
    "episode ends or the store is loaded. If the environment resets itself, pass "
    "reset_observation. To go on with an episode after a load, give the writer a name.",
    Status.BAD_REWARD: "is given a reward of {reward}, but it must be finite in float32. Fix or "
    "scale it at its source.",
    Status.NOT_BLANK: "has ended its episode, and is given a reward or an ending. A step that only "
    "resets has neither. If it has reset already, call reset(observations, mask) first, or "
    "pass reset_observation with the step that ends the episode.",
    Status.NO_KEYS: "has used up its keys. Go on with a new writer.",
}
_LARGE_REWARD = 1e18  # A whole lane of smaller ones adds less to a return than a rounding error.
_MISFIT, _OVER_LIMIT = Status.MISFIT, Status.OVER_LIMIT  # Quicker to look up.
_CLOCK = int(layout.Count.CLOCK)


class Episodes:
    """One writer's open episodes, of `n_envs` environments or of one. Hold the store's lock."""

    def __init__(self, store: Store, n_envs: int | None, name: str | None = None) -> None:
        self._store, self.n, self.name = store, n_envs or 1, name
        self.lead = () if n_envs is None else (n_envs,)  # The first axis of every value.
        self.progress = Progress(n_envs)
        self._first_steps: Array | int = 0  # Those that its episodes had before `progress.first`.
        self.n_stored = 0  # The steps that the last write stored, ...
        self.returns: Any = None  # ... and the total returns of the episodes that it ended, if any.

    def are_open(self) -> Array:
        storage = self._store.storage
        own = self.progress if self.name is None else storage.lanes.writers.get(self.name)
        is_own = own is not None and own.n_envs == self.progress.n_envs
        return own.are_open(storage.lanes) if own and is_own else np.zeros(self.n, bool)

    def n_open(self) -> int:
        return int(np.count_nonzero(self.are_open()))

    def take_name(self) -> None:
        """Takes up what the store keeps under its name, as after a load or a `close`."""
        storage, name, n_envs = self._store.storage, self.name, self.progress.n_envs
        if name is None or (kept := storage.lanes.writers.get(name)) is self.progress:
            return
        if kept and kept.holder and kept.holder():
            remedy = "another writer has it. Close that one first, or give each its own name."
            raise checks.refuse("name", name, remedy)
        if kept and kept.n_envs != n_envs:
            if kept.are_open(storage.lanes).any():
                remedy = (
                    f"the writer {name!r} has open episodes with n_envs={kept.n_envs}. Give that, "
                    f"or end them first: store.writer({kept.n_envs}, name={name!r}).truncate()"
                )
                raise checks.refuse("n_envs", n_envs, remedy)
            _leave(kept)
        self.progress = kept if kept and kept.n_envs == n_envs else Progress(n_envs)
        self.progress.holder, storage.lanes.writers[name] = weakref.ref(self), self.progress

    def close(self) -> None:
        """Truncates the open episodes, or leaves them to the next writer of its name."""
        if self.name is None:
            self.truncate()
            return
        writers, left = self._store.storage.lanes.writers, self.progress
        self.progress, left.holder = Progress(left.n_envs), None
        if writers.get(self.name) is left and not (left.lanes or left.first):
            del writers[self.name]

    def saved(self) -> Plain:
        """Returns what `reopen` takes after a load, for a writer that has no name to go by."""
        with self._store.lock:
            return saved(self.progress, self._store.storage, self._store.columns)

    def reopen(self, plain: Plain) -> None:
        """Goes on with episodes that the store's load has truncated. It takes the lock."""
        with self._store.entered():
            self.progress = reopened(self._store.storage, plain)

    def observed(self, env: int) -> Observed | None:
        """Returns what is held of an environment's open episode, if it has one."""
        with self._store.lock:
            line = self._store.storage.lanes.array[self.progress.own.lanes[env]].tolist()
            end, state, origin, floor, episode, *_ = line
            last = floor - origin, floor, end - 1 - floor
            return observed(self._store, episode, last) if state else None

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
        log, status, progress = storage.insertions, _MISFIT, self.progress
        tables = (
            table.array,
            table.hints,
            log.array,
            log.notes,
            table.journal,
            lanes.array,
            storage.counters,
            counters,
        )
        try:
            if progress.lanes is lanes:
                status, _, self.n_stored, self.returns = store.kernel.write(
                    None if counters is None or (keep and lowest <= at - keep) else tables,
                    None if cap is None else (cap, storage.history, oldest, storage.release_at),
                    columns.attached or columns.handle(store.kernel),
                    columns.blocks,
                    columns.schema.form,
                    progress.own,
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
        if self.lead:
            if storage.counters[_CLOCK] >= storage.prepare_at and step[-1] is None:  # No rollout.
                storage.prepare()
        elif self.returns is not None and not lanes.array.item(
            self.progress.own.lanes.item(), LANE_STATE
        ):
            _leave(self.progress)

    def _prepare_and_write(self, status: int, mode: Mode, step: Step, at: int) -> None:
        """Refuses what cannot be stored, and grows the schema, the epochs and the blocks."""
        self.take_name()
        store, storage, progress = self._store, self._store.storage, self.progress
        needs = self.returns if status == Status.NEEDS_ROOM else None
        self.n_stored, self.returns, columns, outdated = 0, None, storage.columns, []
        lead = self.lead if step.times is None else (step.times, *self.lead)
        if mode >= Mode.STEP and (needs is None or progress.first):  # Or the kernel has checked it.
            step = admitting.checked(step, lead)
            if step.mask is not None and not step.mask.any():
                admitting.rows_of(step, lead)
                return
            if progress.lanes is not storage.lanes and progress.first is None:
                names = ", ".join(map(checks.brief, store.open_writers()))
                hint = f" Episodes are open under these names: {names}." * bool(names)
                raise InvalidData(f"This writer {_REFUSALS[Status.NO_EPISODE]}{hint}")
            self._check_returns(step, at)
            outdated = store.outdated_by(at)
        has_begun = (
            progress.first
            and progress.lanes is storage.lanes
            and storage.lanes.array[progress.own.lanes, LANE_STATE].any()
        )
        if progress.first and not has_begun:
            fields.as_float32("reward", step.reward)
            rows = admitting.rows_of(step, lead)
            given, leads = (
                [{"observations": progress.first}, *rows],
                [self.lead] + [lead] * len(rows),
            )
            columns, [first, *values] = admitting.admitted(storage, given, leads)
            self._claim()
            store.apply(_Write(store, progress.own, Mode.RESET, Step(**first), columns, at), ())
            storage.lanes.array[progress.own.lanes, LANE_ORIGIN] -= self._first_steps
            columns, step, progress.first = storage.columns, _with(step, values), None
        elif status == Status.MISFIT:
            if mode == Mode.RESET:
                rows = [admitting.only(admitting.observations(step.observations, lead), step.mask)]
            else:
                rows = admitting.rows_of(step, lead)
            columns, values = admitting.admitted(storage, rows, [lead] * len(rows))
            step = _with(step, values)
        store.apply(write := _Write(store, progress.own, mode, step, columns, at, needs), outdated)
        self.n_stored, self.returns = write.n_stored, write.returns

    def _check_returns(self, step: Step, epoch: int) -> None:
        """Refuses rewards that would take an earlier step's return beyond float32."""
        rewards, storage = step.reward.reshape(-1, self.n), self._store.storage
        if not _LARGE_REWARD < abs(rewards).max().item() <= FLOAT32_MAX:
            return
        gaps = np.where(
            step.terminated | step.truncated,
            1.0,
            0 if step.discount_gaps is None else step.discount_gaps,
        )
        is_read = np.broadcast_to(True if step.mask is None else step.mask, gaps.shape)
        for env in np.flatnonzero(abs(rewards).max(axis=0) > _LARGE_REWARD).tolist():
            own, held = is_read.reshape(-1, self.n)[:, env], {}
            for name, new in zip(reading.SUMMED, (rewards.astype(np.float32), gaps), strict=True):
                before = self._so_far(env, name, epoch).astype(new.dtype)
                held[name] = fields.plain(np.append(before, new.reshape(-1, self.n)[own, env]))
            try:
                reading.returns_of(self._store.kernel, held, storage.gamma)
            except InvalidData:
                largest = max(rewards[:, env], key=abs)
                problem = f"reward is {largest:g}, which would take its episode's returns"
                raise InvalidData(f"{problem} beyond float32. Scale the rewards down.") from None

    def _so_far(self, env: int, name: str, epoch: int) -> Array:
        """Returns a field of the trajectory that an environment's next step would add to."""
        storage = self._store.storage
        if (
            self.progress.lanes is storage.lanes
            and (lane := storage.lanes.array[self.progress.own.lanes[env]])[LANE_STATE]
            == State.OPEN
        ):
            at = storage.table.find(lane[layout.LANE_ENTRY])
            if at >= 0 and (entry := storage.table.array[at].tolist())[layout.EPOCH] == epoch:
                row, steps = entry[layout.ROW], entry[layout.STEPS]
                if name not in storage.columns.schema.fields:
                    return np.zeros(steps)
                return storage.columns.field(name, row, row + steps).columns[0]
        return np.zeros(0)

    def reset(self, observation: Any, mask: Any) -> None:
        """Begins the episodes that `mask` chooses, or all for None, and truncates those before."""
        self.take_name()
        storage, n = self._store.storage, self.n
        chosen = None if mask is None else admitting.flags("mask", mask, self.lead)
        is_new = self.progress.lanes is not storage.lanes
        if is_new and chosen is not None and self.progress.first is None and not chosen.all():
            remedy = "this writer has no episodes yet. Reset every environment first."
            raise checks.refuse("mask", chosen.tolist(), remedy)
        if is_new and (self.progress.first or not storage.columns.schema.fields):
            # It waits for a step, so that a mistake does not fix the store's shapes.
            rows = admitting.observations(observation, self.lead)["observations"]
            if self.progress.first and chosen is not None and not chosen.all():
                both = joining.concatenated("observations", [self.progress.first, rows])
                rows = fields.where(chosen, both.rows(n, 2 * n), both.rows(0, n))
            storage.columns.schema.check_first(rows)
            self.progress.first = rows.copy()
            return
        self.progress.first = None
        self._claim()
        try:
            self.write(Mode.RESET, Step(observation, mask=chosen))
        except Error:
            if is_new:
                _leave(self.progress)
            raise

    def take_up(self, observation: Any, first_steps: Array) -> None:
        """A new writer's reset, for episodes that have had so many steps. It takes the lock."""
        with self._store.entered():
            self.reset(observation, None)
            if self.progress.first:
                self._first_steps = first_steps
            else:
                self._store.storage.lanes.array[self.progress.own.lanes, LANE_ORIGIN] -= first_steps

    def truncate(self) -> None:
        """Ends the open episodes. The store forgets its name."""
        self.take_name()
        self.progress.first = None
        if self.progress.lanes is self._store.storage.lanes:
            self.write(Mode.CLOSE, Step())
        _leave(self.progress)
        if self.name is not None:
            del self._store.storage.lanes.writers[self.name]

    def cut(self, chosen: Array) -> None:
        """Has the chosen open episodes go on in new trajectories. This takes the lock itself."""
        with self._store.lock:
            if self.progress.lanes is (lanes := self._store.storage.lanes):
                own = self.progress.own.lanes[chosen]
                lanes.array[own[lanes.array[own, LANE_STATE] == State.OPEN], LANE_STATE] = State.CUT

    def _claim(self) -> None:
        if self.progress.lanes is not (storage := self._store.storage).lanes:
            self.progress.own = Owned(
                storage.lanes.claim(self.n), self.progress.own.totals, bool(self.lead)
            )
            storage.has_lazy_returns, self.progress.lanes = True, storage.lanes


def _leave(progress: Progress) -> None:
    lanes, progress.lanes, progress.first = progress.lanes, None, None
    if lanes is not None:
        lanes.leave(progress.own.lanes)


def _with(step: Step, values: list[dict[str, Any]]) -> Step:
    """Returns a step with admitted values: its own, after those of its resets if it makes any."""
    resets = values[0]["observations"] if len(values) > 1 else None
    return step._replace(**values[-1], reset_observations=resets)


class _Write:
    """A write that brings new columns, rows or an epoch with it, as a `snapshots.Change`."""

    def __init__(
        self,
        store: Store,
        own: Owned,
        mode: Mode,
        step: Step,
        columns: Columns,
        epoch: int,
        needs: Array | None = None,
    ) -> None:
        self._store, self._own, self._mode, self._step = store, own, mode, step
        self.columns, self._version, self._needs = columns, store.storage.version, needs
        self._epoch = store.storage.epochs.get(epoch) or Epoch(epoch)

    @property
    def epochs(self) -> list[Epoch]:
        return [self._epoch] if self._epoch.n_trajectories else []

    def commit(self) -> None:
        storage, kernel, lanes = self._store.storage, self._store.kernel, self._own.lanes
        while storage.version == self._version:
            if self._needs is not None:
                storage.make_room(len(lanes), *self._needs[:3].tolist())
                if len(rows := self._needs[3:]):
                    ranges = storage.lanes.wanted(lanes, rows)
                    self.columns = storage.with_room(self.columns, ranges)
            tables, target = storage.tables(self._epoch), self.columns
            status, culprit, self.n_stored, self.returns = kernel.write(
                *(tables, None, target.handle(kernel), target.blocks, target.schema.form),
                *(self._own, self._mode, FLOAT32_MAX, self._step),
            )
            if status == Status.NEEDS_ROOM:
                self._needs = self.returns
            elif status:
                t, env = divmod(culprit, len(lanes))
                who = f"Environment {env}" if self._own.is_vector else "This writer"
                when = "" if self._step.times is None else f", at time {t} of the rollout,"
                reward = self._step.reward.flat[culprit] if status == Status.BAD_REWARD else None
                raise InvalidData(f"{who}{when} {_REFUSALS[status].format(reward=reward)}")
        storage.columns = self.columns
        for epoch in self.epochs:
            storage.epochs.put(epoch)
