"""Writing one step, or one first observation, to each of a writer's lanes."""

import functools
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from rltask import fields
from rltask.errors import InvalidData
from rltask.fields import Array, Field, Fields
from rltask.store import blocks
from rltask.store.epochs import Epoch
from rltask.store.layout import LANE_END, LANE_ENTRY, LANE_STATE, Counters, Mode, State, Status
from rltask.store.schema import Schema
from rltask.store.storage import Storage
from rltask.store.tape import Tape

Values = Mapping[str, Field | None]  # The observation is the one after the step.

_ONE_NUMBER = fields.plain(np.zeros(1, np.float32))
_REFUSALS = {
    Status.NO_EPISODE: "has no open episode. Call reset(observation) first, and again after an "
    "episode ends or the store is loaded.",
    Status.BAD_REWARD: "is given a reward of {reward}, but it must be finite in float32. Fix or "
    "scale it at its source.",
    Status.NOT_BLANK: "has ended its episode, and is given a reward or an ending. A step that only "
    "resets has neither. If it has reset already, call reset(observations, mask) first.",
    Status.NO_KEYS: "has used up its keys. Go on with a new writer.",
}


def refusal_without_episode() -> InvalidData:
    return InvalidData(f"This writer {_REFUSALS[Status.NO_EPISODE]}")


class Signals(NamedTuple):
    """One for each environment."""

    rewards: Array  # float64
    terminated: Array
    truncated: Array


def sources_for(schema: Schema, values: Values, lead: tuple[int, ...]) -> list[Any] | None:
    """Returns the rows for each column, or None unless the schema plainly takes them."""
    sources: list[Any] = [None] * len(schema.columns)
    for name, field in values.items():
        if field is None:
            continue
        held = schema.fields.get(name)
        if held is None or (
            field.structure is not held.structure and field.structure != held.structure
        ):
            return None
        for at, leaf in zip(schema.spans[name], field.columns, strict=True):
            _, _, _, dtype, shape = schema.columns[at]
            if leaf.shape != lead + shape:
                return None
            if leaf.dtype != dtype or not leaf.flags.c_contiguous:
                if not _always_holds(dtype, leaf.dtype):
                    return None
                leaf = leaf.astype(dtype, order="C")
            sources[at] = leaf
    return sources


@functools.cache
def _always_holds(dtype: np.dtype[Any], given: np.dtype[Any]) -> bool:
    is_rounded = given.kind in "iu" and dtype.kind in "fc" and given.itemsize == 8
    return dtype == given or (
        "V" not in (dtype.kind, given.kind) and not is_rounded and np.can_cast(given, dtype)
    )


def as_rows(values: Values, lead: tuple[int, ...]) -> Fields:
    """Returns the values with a row axis, which `lead` says that they have already or not."""
    given = {name: field if lead else field.as_row() for name, field in values.items() if field}
    for name, field in given.items():
        for leaf, column in enumerate(field.columns):
            if lead and column.shape[:1] != lead:
                raise InvalidData(
                    f"{field.structure.paths(name)[leaf]} has shape {column.shape}, but it needs a "
                    f"first axis of {lead[0]}: one row for each environment."
                )
    return given


def admitted(storage: Storage, incoming: list[Fields]) -> tuple[Tape, list[list[Any]]]:
    """Returns a tape whose schema takes some values, and the rows of each for its columns."""
    incoming[-1] = incoming[-1] | {"rewards": _ONE_NUMBER, "returns": _ONE_NUMBER}
    tape, completed = storage.tape.admitting(incoming, storage.ranges)
    all_sources = []
    for given in completed:
        sources: list[Any] = [None] * len(tape.schema.columns)
        for at, column in enumerate(tape.schema.columns):
            if column.field in given and column.field not in ("rewards", "returns"):
                leaf = given[column.field].columns[column.leaf]
                sources[at] = np.zeros(leaf.shape, column.dtype)
                fields.assign(sources[at], slice(None), leaf)
        all_sources.append(sources)
    return tape, all_sources


class Write:
    """One write. Calling it again does no harm, and it changes nothing if it raises."""

    def __init__(
        self,
        kernel: ModuleType,
        storage: Storage,
        own: Array,
        mode: Mode,
        tape: Tape,
        sources: list[Any],
        signals: Signals,
        epoch: int = 0,
    ) -> None:
        self._kernel, self._storage, self._own, self._mode = kernel, storage, own, mode
        self._tape, self._sources, self._signals, self._epoch_id = tape, sources, signals, epoch
        storage.make_room(len(own))
        self._books = storage.books()
        self._epoch = storage.epochs.get(epoch) or Epoch(epoch, first_stamp=storage.arrivals.clock)
        epoch_counts = self._epoch.n_trajectories, self._epoch.n_steps
        self._before = (
            storage.next_id,
            storage.arrivals.clock,
            storage.n_trajectories,
            storage.n_steps,
            *epoch_counts,
        )
        self.steps = 0

    def __call__(self) -> None:
        counters = self._books[-1]
        while not counters[0]:
            self._try()
        after, storage, epoch = Counters._make(counters.tolist()), self._storage, self._epoch
        next_id, clock, n_trajectories, n_steps, own_trajectories, own_steps = self._before
        storage.tape, storage.version = self._tape, object()
        storage.take_over(after)
        if steps := after.clock - clock:
            begun, self.steps = after.next_id - next_id, steps
            storage.n_trajectories, storage.n_steps = n_trajectories + begun, n_steps + steps
            epoch.n_trajectories, epoch.n_steps = own_trajectories + begun, own_steps + steps
            epoch.last_stamp = after.clock - 1
            if begun:
                epoch.first_id, epoch.last_id = epoch.first_id or next_id, after.next_id - 1
                storage.epochs.put(epoch)
                storage.has_lazy_returns = True
            if storage.conversion:
                storage.conversion.pending.update(
                    storage.lanes.array[self._own, LANE_ENTRY].tolist()
                )

    def _try(self) -> None:
        schema, sources = self._tape.schema, self._sources
        if schema.cells and self._mode != Mode.CLOSE:
            self._reserve()
            sources = self._write_cells()
        dist_inputs = schema.spans.get("dist_inputs")
        has_dist = bool(dist_inputs and self._sources[dist_inputs[0]] is not None)
        self._kernel.write(
            self._books, self._tape.handle(self._kernel), self._own, self._mode, sources,
            schema.roles, *self._signals, self._epoch_id, has_dist,
        )  # fmt: skip
        if self._books[-1][0]:
            return
        after = Counters._make(self._books[-1].tolist())
        if after.status != Status.NEEDS_ROWS:
            who = f"Environment {after.env}" if self._mode == Mode.STEP_OR_RESET else "This writer"
            problem = _REFUSALS[Status(after.status)].format(
                reward=self._signals.rewards[after.env]
            )
            raise InvalidData(f"{who} {problem}")
        self._reserve(ahead=len(self._own) > 1)

    def _reserve(self, ahead: bool = False) -> None:
        """Lanes that fill together get their blocks together, since each new tape has a cost."""
        lane_rows = self._storage.lane_rows
        n = 1 + ahead * (blocks.rows_for(self._tape.schema, lane_rows) // 2)
        ends = self._storage.lanes.array[self._own, LANE_END].tolist()
        self._tape = self._tape.reserving([(end, end + n) for end in ends], lane_rows)

    def _write_cells(self) -> list[Any]:
        """Writes text and lists, where nothing reads them yet. Returns the other sources."""
        schema, sources = self._tape.schema, list(self._sources)
        lanes = self._storage.lanes.array[self._own]
        is_stepping = (lanes[:, LANE_STATE] != State.CLOSED) & (self._mode != Mode.RESET)
        for at in schema.cells:
            column, source, sources[at] = schema.columns[at], sources[at], None
            shape = (len(lanes), *column.shape)
            cells = np.zeros(shape, column.dtype) if source is None else source.reshape(shape)
            if column.field == "observations":
                self._tape.put(at, lanes[:, LANE_END], cells)
            else:
                self._tape.put(at, lanes[is_stepping, LANE_END] - 1, cells[is_stepping])
        return sources
