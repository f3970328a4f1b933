"""Writing one step, or one first observation, to each of a writer's lanes.

The kernel's `write` does it all when the store has the room, the rows and the epoch. `Write` is
for every other time.
"""

from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from rltask.errors import InvalidData
from rltask.kernel.layout import (
    EPOCH,
    LANE_END,
    LANE_ENTRY,
    LANE_STATE,
    ROW,
    STEPS,
    Mode,
    State,
    Status,
)
from rltask.store import reading
from rltask.store.columns import blocks
from rltask.store.columns.columns import Columns
from rltask.store.storage import Storage
from rltask.store.store import Store
from rltask.store.tables.epochs import Epoch
from rltask.store.writing.sources import Sources
from rltask.system.atomic import at_once
from rltask.values import fields
from rltask.values.fields import Array

_REFUSALS = {
    Status.NO_EPISODE: "has no open episode. Call reset(observation) first, and again after an "
    "episode ends or the store is loaded.",
    Status.BAD_REWARD: "is given a reward of {reward}, but it must be finite in float32. Fix or "
    "scale it at its source.",
    Status.NOT_BLANK: "has ended its episode, and is given a reward or an ending. A step that only "
    "resets has neither. If it has reset already, call reset(observations, mask) first.",
    Status.NO_KEYS: "has used up its keys. Go on with a new writer.",
}

Signals = tuple[Array, Array, Array]  # Each environment's reward, terminated and truncated.
Written = tuple[int, list[float]]  # The steps stored, and the returns of the episodes that ended.


def refusal_without_episode() -> InvalidData:
    return InvalidData(f"This writer {_REFUSALS[Status.NO_EPISODE]}")


class Owned(NamedTuple):
    """A writer's lanes, and the total return so far in each."""

    lanes: Array
    totals: Array


def attempt(
    kernel: ModuleType,
    storage: Storage,
    columns: Columns,
    epoch: Epoch,
    own: Owned,
    mode: int,
    sources: Sources,
    signals: Signals,
) -> Any:
    """Returns a Status, the environment that caused it, and then what was Written."""
    tables, roles = storage.tables(epoch), columns.schema.roles
    return kernel.write(tables, columns.handle(kernel), own, mode, roles, sources, *signals)


def check_returns(store: Store, lanes: Array, rewards: Array, epoch: int) -> None:
    """Refuses rewards that would take an earlier step's return beyond float32."""
    storage = store.storage
    for lane, reward in zip(storage.lanes.array[lanes].tolist(), rewards, strict=True):
        at = storage.table.find(lane[LANE_ENTRY]) if lane[LANE_STATE] == State.OPEN else -1
        if at >= 0 and (entry := storage.table.array[at].tolist())[EPOCH] == epoch:
            rows, held = (entry[ROW], entry[ROW] + entry[STEPS]), {}
            for name in storage.columns.schema.fields.keys() & reading.SUMMED:
                [own] = storage.columns.field(name, *rows).columns
                new = reward if name == "rewards" else 0  # The last step's gap changes nothing.
                held[name] = fields.plain(np.append(own, own.dtype.type(new)))
            try:
                reading.returns_of(store.kernel, held, storage.gamma)
            except InvalidData:
                problem = f"reward is {reward:g}, which would take its episode's returns"
                raise InvalidData(f"{problem} beyond float32. Scale the rewards down.") from None


class Write:
    """One write, as a `snapshot.Change`. It changes nothing if it refuses."""

    def __init__(
        self,
        kernel: ModuleType,
        storage: Storage,
        own: Owned,
        mode: Mode,
        columns: Columns,
        sources: Sources,
        signals: Signals,
        epoch: int = 0,
    ) -> None:
        self._kernel, self._storage, self._own, self._mode = kernel, storage, own, mode
        self.columns, self._sources, self._signals = columns, sources, signals
        self._epoch = storage.epochs.get(epoch) or Epoch(epoch)
        self._version = storage.version
        self.written: Written = 0, []

    @property
    def epochs(self) -> list[Epoch]:
        return [self._epoch] if self._epoch.n_trajectories else []

    def commit(self) -> None:
        storage = self._storage
        while storage.version == self._version:
            self._try()
        storage.columns, storage.has_lazy_returns = self.columns, True
        for epoch in self.epochs:
            storage.epochs.put(epoch)

    def _try(self) -> None:
        sources, n = self._sources, len(self._own.lanes)
        self._storage.make_room(n)
        if self.columns.schema.cells and self._mode != Mode.CLOSE:
            self._reserve()
            sources = self._write_cells()
        status, env, self.written = attempt(
            self._kernel,
            self._storage,
            self.columns,
            self._epoch,
            self._own,
            self._mode,
            sources,
            self._signals,
        )
        if status == Status.NEEDS_ROOM:
            self._reserve(ahead=n > 1)
        elif status:
            who = f"Environment {env}" if self._mode == Mode.STEP_OR_RESET else "This writer"
            raise InvalidData(f"{who} {_REFUSALS[status].format(reward=self._signals[0][env])}")

    def _reserve(self, ahead: bool = False) -> None:
        """Lanes that fill together get their blocks together, since each new tape has a cost."""
        lane_rows = self._storage.lane_rows
        n = 1 + ahead * (blocks.rows_for(self.columns.schema, lane_rows) // 2)
        ends = self._storage.lanes.array[self._own.lanes, LANE_END].tolist()
        self.columns = self.columns.reserving(
            [(end, end + n) for end in ends], lane_rows, self._storage.recycler.zeros
        )

    def _write_cells(self) -> Sources:
        """Writes text and lists, where nothing reads them yet. Returns the other sources."""
        schema, sources = self.columns.schema, list(self._sources)
        lanes = self._storage.lanes.array[self._own.lanes]
        is_stepping = (lanes[:, LANE_STATE] != State.CLOSED) & (self._mode != Mode.RESET)
        for at in schema.cells:
            column, source = schema.columns[at], sources[at]
            shape = (len(lanes), *column.shape)
            cells = np.zeros(shape, column.dtype) if source is None else source.reshape(shape)
            sources[at] = None
            if column.field == "observations":
                at_once(self.columns.putting(at, lanes[:, LANE_END], cells))
            else:
                at_once(
                    self.columns.putting(at, lanes[is_stepping, LANE_END] - 1, cells[is_stepping])
                )
        return sources
