"""Live streams of slices. They are not generators, so they go on working after an error."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rltask import checks, trajectory
from rltask.errors import NotEnoughData
from rltask.fields import Array
from rltask.samplers.index import Query, index_for
from rltask.store import generators
from rltask.store.batch import Plan, Recipe, check_fits
from rltask.store.engine import Engine
from rltask.store.layout import POSITION_COUNT, POSITION_ENDING, POSITION_STEPS, STEPS, Kind
from rltask.store.tape import Tape
from rltask.trajectory import TERMINATED, Record, Trajectory, TrajectoryNp

Item = TypeVar("Item")
POWER_OF_TWO = "power_of_two"
_CACHED_PLANS = 64
_SCRATCH_BYTES = 96  # Per slice, for its random numbers and its position, here and in C.


class SliceBatch(NamedTuple):
    """B slices of width L. Every member is [B, L, ...] but the last two, which are [B, ...]."""

    observations: Any
    actions: Any
    dist_inputs: Any
    rewards: Any
    returns: Any
    mask: Any
    terminated: Any
    truncated: Any
    extras: Any
    keys: Any
    weights: Any
    last_observations: Any


_TRAX_RECIPE: Recipe = {
    **{name: (Kind.ROWS, name) for name in TrajectoryNp._fields[:5]},
    "mask": (Kind.MASK, ""),
}
_SLICE_RECIPE: Recipe = {
    **_TRAX_RECIPE,
    "terminated": (Kind.TERMINATED, ""),
    "truncated": (Kind.TRUNCATED, ""),
    "extras": (Kind.ROWS, "extras"),
    "keys": (Kind.KEYS, ""),
    "weights": (Kind.ONES, ""),
    "last_observations": (Kind.NEXT, "observations"),
}


class _Stream(Iterator[Item]):
    """Draws positions from the store as it is at each call."""

    _min_length_name = "min_slice_length"

    def __init__(self, engine: Engine, query: Query, seed: int | None = None) -> None:
        self._engine = engine
        self._index = index_for(engine, query)
        self._own_generator = None if seed is None else generators.seeded(seed)

    @property
    def _generator(self) -> np.random.Generator:
        return self._own_generator or self._engine.generator

    def _draw(self, n: int) -> tuple[Array, int, int]:
        self._index.refresh(self._engine.storage)
        if not self._index.total:
            raise NotEnoughData(self._why_not())
        return self._index.draw(self._engine, self._generator, n)

    def _why_not(self) -> str:
        storage, query = self._engine.storage, self._index.query
        if not storage.epochs:
            return "The store is empty. Collect or add trajectories first."
        chosen = storage.choose(query.epochs)
        if not chosen:
            return (
                f"epochs={_listed(list(query.epochs))}, but the store holds epochs "
                f"{_listed(storage.epoch_ids)}. Choose among those, or raise n_replay_epochs."
            )
        where = f"epochs {_listed([epoch.id for epoch in chosen])}"
        if not any(epoch.n_steps for epoch in chosen):
            return f"There is no step in {where}: they are empty. Collect or add steps first."
        longest = max(storage.entries_of(epoch)[:, STEPS].max(initial=0) for epoch in chosen)
        name = self._min_length_name
        return (
            f"{name}={query.min_length}, but the longest trajectory in {where} has {longest} "
            f"steps. Lower {name}, or collect longer episodes."
        )


def _listed(ids: list[int]) -> str:
    return str(ids) if len(ids) <= 20 else f"{str(ids[:10])[:-1]}, ..., {str(ids[-10:])[1:]}"


class TrajectoryStream(_Stream[Trajectory]):
    """Single slices, as read-only trajectories."""

    def __next__(self) -> Trajectory:
        with self._engine.lock:
            row, length, steps, ending = self._draw(1)[0][0].tolist()
            storage = self._engine.storage
            record = Record(storage.tape.read(row, steps), steps, ending, storage.gamma)
        return trajectory.from_record(record, length)


class _BatchStream(_Stream[Item]):
    _recipe: Recipe

    def __init__(
        self,
        engine: Engine,
        query: Query,
        batch_size: int,
        pad_to: int | str | None,
        seed: int | None = None,
    ) -> None:
        super().__init__(engine, query, seed)
        self._batch_size, self._pad_to = batch_size, pad_to
        self._plans: dict[int, Plan] = {}
        width = pad_to if isinstance(pad_to, int) else 1
        check_fits(batch_size * (_SCRATCH_BYTES + 4 * width), batch_size, width)
        with engine.lock:
            self._plan(self._tape(), width)

    def _tape(self) -> Tape:
        return self._engine.storage.tape

    def _plan(self, tape: Tape, width: int) -> Plan:
        plan = self._plans.get(width)
        if plan is None or plan.schema is not tape.schema:
            if len(self._plans) >= _CACHED_PLANS:
                self._plans.clear()
            plan = self._plans[width] = Plan(tape.schema, self._recipe, self._batch_size, width)
        return plan

    def _gather(self) -> tuple[list[Any], Array]:
        """Returns the batch's members and positions. Call it while holding the lock."""
        positions, shortest, longest = self._draw(self._batch_size)
        if isinstance(self._pad_to, int):
            width = self._pad_to
        elif self._pad_to is None and shortest == longest:
            width = longest
        else:
            width = 1 << (longest - 1).bit_length()
        tape = self._tape()
        try:
            return self._plan(tape, width).gather(self._engine.kernel, tape, positions), positions
        except MemoryError:  # A refused draw leaves the generator where it was.
            drawn = self._batch_size * self._index.query.uniforms
            self._generator.bit_generator.advance(-drawn)  # type: ignore[attr-defined]
            raise


class SliceStream(_BatchStream[SliceBatch]):
    """What `ReplayStore.slices` returns."""

    _recipe = _SLICE_RECIPE
    _min_length_name = "min_length"

    def __next__(self) -> SliceBatch:
        with self._engine.lock:
            return SliceBatch._make(self._gather()[0])


class TrajectoryBatchStream(_BatchStream[TrajectoryNp]):
    """What `RLTask.trajectory_batch_stream` returns."""

    _recipe = _TRAX_RECIPE

    def __init__(
        self, engine: Engine, query: Query, batch_size: int, pad_to: int | str | None
    ) -> None:
        super().__init__(engine, query, batch_size, pad_to)
        # Finds a trajectory that is too long at once, and not only when chance draws it.
        self._too_long = None
        if isinstance(pad_to, int) and pad_to < query.length:
            self._too_long = index_for(engine, query._replace(min_length=pad_to + 1))

    def _tape(self) -> Tape:
        return self._engine.storage.converted or self._engine.storage.tape

    def _next(self) -> tuple[list[Any], Array]:
        with self._engine.lock:
            if self._too_long is not None:
                self._too_long.refresh(self._engine.storage)
                if self._too_long.total:
                    remedy = "a trajectory is longer. Raise pad_to, or set max_slice_length."
                    raise checks.refuse("pad_to", self._pad_to, remedy)
            return self._gather()

    def __next__(self) -> TrajectoryNp:
        return TrajectoryNp._make(self._next()[0])

    def next_with_terminated(self) -> tuple[TrajectoryNp, Array]:
        """Returns the next batch, and bool[B]: whether a slice ends a terminated episode.

        A learner bootstraps after every other slice. The six fields cannot say which is which.
        """
        members, positions = self._next()
        terminated = positions[:, POSITION_ENDING] == TERMINATED
        if self._index.query.final:  # Then the last position is the final state, not a step.
            terminated &= positions[:, POSITION_COUNT] > positions[:, POSITION_STEPS]
        return TrajectoryNp._make(members), terminated
