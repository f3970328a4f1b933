"""Live streams. They are not generators, so they go on working after an error."""

from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from rltask.episodes import trajectory
from rltask.episodes.trajectory import TERMINATED, Trajectory, TrajectoryNp
from rltask.errors import FixedSetting, NotEnoughData
from rltask.kernel.layout import POSITION_COUNT, POSITION_ENDING, POSITION_ENTRY, POSITION_STEPS
from rltask.samplers import own, shortage
from rltask.samplers.index import Query
from rltask.samplers.sampler import Sampler
from rltask.samplers.uniform import UniformSource
from rltask.store import reading
from rltask.store.columns.batch import Plan, Recipe, check_fits
from rltask.store.columns.columns import Columns
from rltask.store.store import Store
from rltask.values import checks, generators, summaries
from rltask.values.fields import GAPS, Array
from rltask.views import ahead, batches
from rltask.views.batches import SliceBatch, TransitionBatch

Item = TypeVar("Item")
POWER_OF_TWO = "power_of_two"
_CACHED_PLANS = 64
_SCRATCH_BYTES = 160  # Per item, for its random numbers and its position, here and in C.


def padded_width(shortest: int, longest: int) -> int:
    """Trax's rule: slices of one length are not padded, and others are to a power of two."""
    return longest if shortest == longest else 1 << (longest - 1).bit_length()


class Stream(Iterator[Item]):
    """An iterator that draws from a store as it is at each call, and goes on after an error."""

    _min_length_name = "min_slice_length"
    _has_returns = True

    def __init__(
        self, store: Store, query: Query, sampler: Sampler, seed: int | None = None
    ) -> None:
        self._store, self._query, self._sampler = store, query, sampler
        self._source = own.source_of(sampler, store, query)
        self._own_generator = None if seed is None else generators.seeded(seed)

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            raise FixedSetting(
                f"A stream cannot change. Make a new one with {name}={checks.brief(value)}."
            )
        super().__setattr__(name, value)

    def _summary(self) -> tuple[str, list[str]]:
        return "trajectories", self._store.storage.columns.schema.summary()

    def __repr__(self) -> str:
        (items, leaves), epochs = self._summary(), self._query.epochs
        options = summaries.options(
            sampler=self._sampler, epochs=None if epochs is None else list(epochs)
        )
        return summaries.block(f"Stream of {items}, {options}", leaves)

    @property
    def _generator(self) -> np.random.Generator:
        return self._own_generator or self._store.generator

    def _draw(self, n: int) -> tuple[Array, int, int]:
        """Returns n positions with their least and greatest length. Hold the lock."""
        store, source, storage = self._store, self._source, self._store.storage
        if (found := source.draw(store, self._generator, n)) is None:
            if ahead.wait_until_asked(store.lock):
                return self._draw(n)
            query = self._query._replace(newest=source.index.query.newest)
            reason = source.why_not() or shortage.explain(storage, query, self._min_length_name)
            raise NotEnoughData(reason)
        try:
            if self._has_returns and storage.has_lazy_returns:
                reading.refresh_returns(
                    store.kernel, storage.columns, storage.table, storage.gamma, found[0]
                )
            return source.index.place(storage, found)
        except BaseException:
            source.undo(self._generator, n)
            raise


class TrajectoryStream(Stream[Trajectory]):
    """Single slices, as read-only trajectories."""

    def __next__(self) -> Trajectory:
        with self._store.entered():
            position = self._draw(1)[0][0].tolist()
            (row, length, steps), storage = position[:3], self._store.storage
            entry = storage.table.array[position[POSITION_ENTRY]].tolist()
            record = reading.record_of(
                storage.columns, entry, storage.gamma, storage.stack, row, steps
            )
        return trajectory.from_record(record, length)


class BatchStream(Stream[Item]):
    def __init__(
        self,
        store: Store,
        query: Query,
        sampler: Sampler,
        recipe: Recipe,
        batch_size: int,
        pad_to: int | str | None,
        seed: int | None = None,
    ) -> None:
        super().__init__(store, query, sampler, seed)
        self._recipe, self._batch_size, self._pad_to = recipe, batch_size, pad_to
        self._plans: dict[int, Plan] = {}
        self._has_returns = "returns" in (
            recipe.members if recipe.fields is None else recipe.fields
        )
        self._fixed_width = pad_to if isinstance(pad_to, int) else 0
        width = self._fixed_width or 1
        check_fits(batch_size * _SCRATCH_BYTES, batch_size, width)
        with store.lock:
            self._plan(self._columns(), width)

    def _columns(self) -> Columns:
        return self._store.storage.columns

    def _summary(self) -> tuple[str, list[str]]:
        """Of a width that varies, it shows 1."""
        with self._store.lock:
            plan = self._plan(self._columns(), self._fixed_width or 1)
        return f"batches of {summaries.size(plan.size)}" + " for each position" * (
            not self._fixed_width
        ), plan.summary

    def _plan(self, columns: Columns, width: int) -> Plan:
        if len(self._plans) >= _CACHED_PLANS:
            self._plans.clear()
        # Converted observations were made from stacks, and are not stacked again.
        is_raw = columns is self._store.storage.columns
        recipe = self._recipe if is_raw else self._recipe._replace(stack=None)
        plan = self._plans[width] = Plan(columns.schema, recipe, self._batch_size, width)
        return plan

    def _width(self, shortest: int, longest: int) -> int:
        return padded_width(0 if self._pad_to else shortest, longest)

    def _gather(self) -> tuple[list[Any], Array]:
        """Returns the batch's members and positions. Hold the lock."""
        store = self._store
        positions, shortest, longest = self._draw(self._batch_size)
        try:
            columns, width = self._columns(), self._fixed_width or self._width(shortest, longest)
            plan = self._plans.get(width)
            if plan is None or plan.schema is not columns.schema:
                plan = self._plan(columns, width)
            return plan.gather(store.kernel, columns, positions, store.storage.gamma), positions
        except BaseException:  # A failed draw changes nothing.
            self._source.undo(self._generator, self._batch_size)
            raise


class _WeightedStream(BatchStream[Item]):
    _batch_type: Any
    _min_length_name = "min_length"

    def __next__(self) -> Item:
        store = self._store
        with store.entered() if store.is_held() else store.lock:
            batch: Any = tuple.__new__(self._batch_type, self._gather()[0])
            if self._source.weights is not None:
                batch.weights.flat = self._source.weights
        return batch  # type: ignore[no-any-return]


class SliceStream(_WeightedStream[SliceBatch]):
    """What `ReplayStore.slices` returns."""

    _batch_type = SliceBatch


class TransitionStream(_WeightedStream[TransitionBatch]):
    """What `ReplayStore.transitions` returns."""

    _batch_type = TransitionBatch


class ConvertedStream(BatchStream[Item]):
    """Draws what `timestep_to_np` has made of the steps, if the store has one."""

    def _columns(self) -> Columns:
        return self._store.storage.converted() or self._store.storage.columns


class TrajectoryBatchStream(ConvertedStream[TrajectoryNp]):
    """What `RLTask.trajectory_batch_stream` returns."""

    def __init__(
        self,
        store: Store,
        query: Query,
        sampler: Sampler,
        batch_size: int,
        pad_to: int | str | None,
    ) -> None:
        recipe = Recipe(batches.TRAJECTORY_NP, store.storage.stack)
        super().__init__(store, query, sampler, recipe, batch_size, pad_to)
        # Finds a trajectory that is too long at once, and not only when chance draws it.
        self._too_long = None
        if isinstance(pad_to, int) and pad_to < query.length:
            rule = query.rule._replace(min_length=pad_to + 1)
            self._too_long = UniformSource(store, query._replace(rule=rule))

    def _next(self) -> tuple[list[Any], Array]:
        if self._too_long is not None and self._too_long.has_items(self._store):
            remedy = "a trajectory is longer. Raise pad_to, or set max_slice_length."
            raise checks.refuse("pad_to", self._pad_to, remedy)
        return self._gather()

    def __next__(self) -> TrajectoryNp:
        with self._store.entered():
            return TrajectoryNp._make(self._next()[0])

    def next_with_terminated(self) -> tuple[TrajectoryNp, Array]:
        """Returns the next batch, and bool[B]: whether a slice ends a terminated episode.

        A learner bootstraps after every other slice. The six fields cannot say which is which.
        """
        return self.next_with_discounts()[:2]

    def next_with_discounts(self) -> tuple[TrajectoryNp, Array, Array | None]:
        """Returns what `next_with_terminated` does, and the batch's `step_discounts` or None."""
        store, discounts = self._store, None
        with store.entered():
            (members, positions), columns = self._next(), store.storage.columns
            batch = TrajectoryNp._make(members)
            if GAPS in columns.schema.fields:
                recipe = Recipe({"step_discounts": batches.SLICE["step_discounts"]})
                plan = Plan(columns.schema, recipe, *batch.mask.shape)
                [discounts] = plan.gather(store.kernel, columns, positions, store.storage.gamma)
        terminated = positions[:, POSITION_ENDING] == TERMINATED
        if self._query.rule.margin:  # Then the last position is the final state, not a step.
            terminated &= positions[:, POSITION_COUNT] > positions[:, POSITION_STEPS]
        return batch, terminated, discounts
