"""A draw: under the store's lock, a source chooses items and the gather copies their rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rltask.episodes import trajectory
from rltask.episodes.trajectory import Trajectory
from rltask.errors import NotEnoughData
from rltask.kernel import layout
from rltask.store import reading
from rltask.store.columns.columns import Columns
from rltask.store.drawing.derived import Derived
from rltask.store.drawing.index import Placed, Query
from rltask.store.drawing.odds import Random
from rltask.store.drawing.plan import Plan, Recipe, check_fits, plan_of
from rltask.store.drawing.shortage import explain_shortage
from rltask.store.drawing.source import Source
from rltask.store.store import Store
from rltask.system import ahead
from rltask.values import generators
from rltask.values.fields import Array

_CACHED_PLANS = 64
_SCRATCH_BYTES = 160  # Per item, for its position, and for what a sampler needs to choose it.

Width = int | Callable[[int, int], int]  # Fixed, or from the shortest and the longest slice.


class Positions:
    """Where a batch's items lie. Each attribute is int64[B]."""

    def __init__(self, lines: Array) -> None:
        self.count = lines[:, layout.POSITION_COUNT]  # Its positions, a final state included.
        self.steps = lines[:, layout.POSITION_STEPS]
        self.ending = lines[:, layout.POSITION_ENDING]  # OPEN, unless it reaches the end.
        self.left = lines[:, layout.POSITION_LEFT]  # The steps from its first to the end.


class Reader:
    """One stream's way into a store. A draw that fails changes nothing.

    Args:
        recipe: What a batch holds, and its shape.
        seed: Of a generator of its own, in place of the store's.
        derived: Columns to gather in place of the store's, if it has any.
        min_length_name: What the user calls the query's `min_length`.
    """

    def __init__(
        self,
        store: Store,
        query: Query,
        source: Source,
        recipe: Recipe,
        width: Width = 1,
        *,
        seed: int | None = None,
        derived: Derived | None = None,
        min_length_name: str = "min_length",
    ) -> None:
        self.store, self.query, self.source, self.recipe = store, query, source, recipe
        self.n, self._width, self._derived = math.prod(recipe.shape), width, derived
        self.fixed_width = width if isinstance(width, int) else 0
        self._own_generator = None if seed is None else generators.seeded(seed)
        self._min_length_name, self._plans = min_length_name, dict[int, Plan]()
        self._has_returns = recipe.has_returns
        names = list(recipe.members)
        self._weights_at = names.index("weights") if "weights" in names else None
        check_fits(self.n * _SCRATCH_BYTES, self.n, self.fixed_width or 1)
        self._room = source.positions = np.empty((self.n, layout.POSITION_SIZE), np.int64)
        self._spares = [None, None]  # A learner still holds one batch while it draws the next.
        # Whether the kernel can both choose its items and gather them, and by which plan.
        self._is_direct = isinstance(source, Random) and not (
            self._has_returns or derived or query.rule.burn_in or not self.fixed_width
        )
        self._direct: Plan | None = None
        self.plan()

    @property
    def generator(self) -> np.random.Generator:
        return self._own_generator or self.store.generator

    def plan(self) -> Plan:
        """Returns the layout of its next batch. Of a width that varies, it takes 1."""
        with self.store.lock:
            return self._plan(self._columns(), self.fixed_width or 1)

    def batch(self) -> Any:
        """Draws, and returns a tuple of the recipe's members.

        If it can, it does so in one call of the kernel, and leaves no `positions`. That way is
        written out here, since each call of a Python function costs as much as a few items do.
        """
        store = self.store
        with store.entered() if store.is_held() else store.lock:
            if (plan := self._direct) is None or store.ratio_limit is not None:
                return self.gather()
            source: Any = self.source
            source.index.refresh()
            storage = store.storage
            columns = storage.columns
            if plan.schema is not columns.schema or columns.tier or columns.unchecked:
                return self.gather()
            drawn = store.kernel.draw(
                source.index.handle,
                storage.table.array,
                self._own_generator or store.generator,
                source.weighing.beta,
                plan.handle,
                columns.attached or columns.handle(store.kernel),
                storage.gamma,
                self._spares,
            )
            if drawn is None:
                return self.gather()
            try:
                return drawn if plan.is_flat else plan.built(drawn, columns)
            except BaseException:
                source.undo(self.generator, self.n)
                raise

    def gather(self, is_counted: bool = False) -> Any:
        """As `batch`, step by step. A view may do more within the same `store.entered()`."""
        store, source = self.store, self.source
        if store.ratio_limit and not is_counted and not source.is_over():
            return store.ratio_limit.draw(self.n, self.gather, True)
        shortest, longest, _ = self._draw(self._has_returns)
        try:
            storage = store.storage
            columns = self._columns() if self._derived else storage.columns
            width = self.fixed_width or self._width(shortest, longest)  # type: ignore[operator]
            plan = self._plans.get(width)
            if plan is None or plan.schema is not columns.schema:
                plan = self._plan(columns, width)
            members = plan.gather(columns, source.positions, storage.gamma, self._spares)
        except BaseException:
            source.undo(self.generator, self.n)
            raise
        if source.weights is not None and self._weights_at is not None:
            members[self._weights_at].ravel()[...] = source.weights
        return members

    def positions(self) -> Positions:
        """Returns those of the batch that it has just gathered."""
        return Positions(self.source.positions.copy())

    def more(self, recipe: Recipe, width: int) -> Sequence[Any]:
        """Returns other members of the batch that it has just gathered."""
        columns, store = self.store.storage.columns, self.store
        plan = plan_of(store.kernel, columns.schema, recipe, width)
        return plan.gather(columns, self.source.positions, store.gamma)

    def trajectory(self, is_whole: bool = False) -> Trajectory:
        """Draws one item, and returns it or all of its trajectory, read-only."""
        with self.store.entered():
            if limit := self.store.ratio_limit:
                limit.draw(1, self._draw, True)
            else:
                self._draw(True)
            [position], storage = self.source.positions.tolist(), self.store.storage
            entry = storage.table.array[position[layout.POSITION_ENTRY]].tolist()
            row, steps = position[layout.POSITION_ROW], position[layout.POSITION_STEPS]
            held = storage.columns, entry, storage.gamma, storage.stack
            record = (
                reading.whole_record(*held) if is_whole else reading.record_of(*held, row, steps)
            )
        return trajectory.from_record(record, None if is_whole else position[layout.POSITION_COUNT])

    def _draw(self, needs_returns: bool) -> Placed:
        """Fills the source's positions."""
        store, source = self.store, self.source
        source.index.refresh()
        generator = self._own_generator or store.generator
        if not (placed := source.place(store.storage.table.array, generator, self._room)):
            if ahead.wait_until_asked(store.lock):
                return self._draw(needs_returns)
            query = self.query._replace(newest=source.index.query.newest)
            reason = source.why_not() or explain_shortage(store, query, self._min_length_name)
            raise NotEnoughData(reason)
        if needs_returns and placed[-1]:
            try:
                reading.refresh_returns(store.kernel, store.storage, source.positions)
            except BaseException:
                source.undo(generator, self.n)
                raise
        return placed

    def _columns(self) -> Columns:
        return (self._derived and self._derived.columns()) or self.store.storage.columns

    def _plan(self, columns: Columns, width: int) -> Plan:
        if len(self._plans) >= _CACHED_PLANS:
            self._plans.clear()
        is_derived = columns is not self.store.storage.columns  # From stacks, so stacked already.
        recipe = self.recipe._replace(stack=None) if is_derived else self.recipe
        plan = self._plans[width] = plan_of(self.store.kernel, columns.schema, recipe, width)
        self._direct = plan if self._is_direct and plan.is_light else None
        return plan
