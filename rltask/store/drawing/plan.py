"""Lays a batch out in one buffer, and has the gather fill it."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from rltask.episodes import stacks
from rltask.episodes.stacks import Stack
from rltask.errors import BatchTooLarge
from rltask.kernel import threads
from rltask.kernel.layout import Kind, Output, Window
from rltask.store.columns import unpacking
from rltask.store.columns.columns import Columns
from rltask.store.columns.schema import Schema
from rltask.system import memory
from rltask.system.memory import aligned
from rltask.values import cells, keys, nest, selection, summaries
from rltask.values.fields import GAPS, Array


class Member(NamedTuple):
    """What the gather writes to one member of a batch."""

    kind: Kind
    window: Window
    field: str = ""


class Recipe(NamedTuple):
    """What a view asks the gather for."""

    members: Mapping[str, Member | None]  # By name. None stands for a member that is None.
    shape: tuple[int, ...] = (1,)  # The batch's axes.
    stack: Stack | None = None
    ragged_size: int | None = None
    fields: tuple[str, ...] | None = None  # The paths to gather, if not all.
    once: tuple[str, ...] = ()  # The paths to read at a row's first step alone.
    batch_type: type[tuple[Any, ...]] = tuple  # Or a named tuple of the members.

    @property
    def has_returns(self) -> bool:
        """Whether it gathers returns, which must then be brought up to date first."""
        return "returns" in self.members and (self.fields is None or "returns" in self.fields)


class _Merged(NamedTuple):
    """Builds one dict of the extras and the annotations."""

    parts: list[nest.Structure]

    def build(self, leaves: Iterator[Any]) -> Any:
        return {k: v for part in self.parts for k, v in (part.build(leaves) or {}).items()}


_MADE: dict[Kind, tuple[type, tuple[int, ...]]] = {
    Kind.MASK: (np.float32, ()),
    Kind.KEYS: (np.uint32, (2,)),
    Kind.TERMINATED: (np.bool_, ()),
    Kind.TRUNCATED: (np.bool_, ()),
    Kind.SUM: (np.float32, ()),
    Kind.COUNT: (np.int32, ()),
    Kind.DISCOUNT: (np.float32, ()),
    Kind.NUMBER: (np.int32, ()),
    Kind.STEP_DISCOUNT: (np.float32, ()),
    Kind.SEGMENT: (np.int32, ()),
    Kind.BEGINS: (np.bool_, ()),
    Kind.WEIGHT: (np.float32, ()),
    Kind.BLANK: (np.float32, ()),
}
_SHARED_FROM = 200 << 10  # A smaller batch is copied before a second thread has woken.
_BYTES_PER_ITEM = 128  # Finding an item's rows takes about as long as copying so many.
_LIGHT_ITEM = 4096  # In bytes.


def check_fits(size: int, batch_size: int, width: int) -> None:
    """Refuses in time: an allocation that is too large often succeeds, and kills when filled."""
    if size > memory.SURELY_FITS and size > (available := memory.available()):
        raise BatchTooLarge(
            f"batch_size={batch_size} at a width of {width} needs {size / 2**30:,.1f} GiB of "
            f"memory, but {available / 2**30:,.1f} GiB are available. "
            "Lower batch_size or the slice length."
        )


class Plan:
    """Where each array of a batch lies in its buffer. A width of None is 1, with no axis."""

    def __init__(
        self, kernel: ModuleType, schema: Schema, recipe: Recipe, width: int | None
    ) -> None:
        self.schema, self._recipe, self._has_width = schema, recipe, width is not None
        self._batch_size, self._width = math.prod(recipe.shape), width or 1
        self._arrays: list[tuple[tuple[int, ...], np.dtype[Any], int]] = []
        self._cells: list[tuple[int, int, Stack | None]] = []  # Array, column, stack.
        self._outputs: list[Output] = []
        self.size = self.nbytes = 0  # With the padding that aligns its arrays, and without.
        self.summary: list[str] = []  # Each array's path, dtype and shape.
        self._structures = [self._structure_of(*pair) for pair in recipe.members.items()]
        # A padded id takes 8 bytes, its score 4 and its mask 4, and as much again while it is made.
        n_cells = sum(
            math.prod(self._arrays[i][0][:-1] + schema.columns[column].shape)
            for i, column, _ in self._cells
        )
        self._peak = self.size + n_cells * 32 * (recipe.ragged_size or 1)
        check_fits(self._peak, self._batch_size, self._width)
        self.is_flat = not self._cells and all(
            s in (nest.LEAF, nest.NONE) for s in self._structures
        )
        # Whether the kernel's `draw` suits it. That chooses heavy items too few at a time.
        self.is_light = self._peak <= min(memory.SURELY_FITS, self._batch_size * _LIGHT_ITEM)
        layouts = iter(self._arrays)
        flat = (next(layouts) if s is nest.LEAF else None for s in self._structures)
        self._kernel = kernel
        copies = [output for output in self._outputs if output.kind in (Kind.COLUMN, Kind.SUM)]
        self._reads = unpacking.Reads(
            frozenset([o.column for o in copies] + [o.gaps for o in self._outputs if o.gaps >= 0]),
            frozenset(o.column for o in copies if o.window <= Window.STEPS),
            stacks.history(recipe.stack),
        )
        self.handle = kernel.plan(
            np.array([column.gathered_bytes for column in schema.columns], np.int64),
            np.array(self._outputs if self._batch_size else [], np.int64),
            tuple(flat if self.is_flat else layouts),
            max(self._batch_size, 1),
            self._width,
            self.size,
            self.size + self._batch_size * _BYTES_PER_ITEM >= _SHARED_FROM and threads() > 1,
            recipe.batch_type if self.is_flat else tuple,
        )

    def _structure_of(self, name: str, member: Member | None) -> nest.Structure | _Merged:
        """Lays out as much of a member as is asked for. Annotations count as extras."""
        held, paths = (
            self.schema.fields,
            self._recipe.fields if name not in selection.ALWAYS else None,
        )
        if member is None or (member.field and not held):
            return nest.NONE
        names = [member.field] + ["annotations"] * (member.field == "extras")
        is_column = member.kind == Kind.COLUMN
        structures = {
            n: held[n].structure if is_column else nest.LEAF for n in names if not n or n in held
        }
        before = len(self._arrays)
        is_once = selection.chosen(self._recipe.once, name, structures, "once")
        parts = [
            self._lay_out(member._replace(field=field), is_chosen, is_once[field])
            for field, is_chosen in selection.chosen(paths, name, structures).items()
            if any(is_chosen)
        ]
        shown = zip(
            [path for part in parts for path in part.paths(name)],
            self._arrays[before:],
            strict=True,
        )
        cells_at = {at: self.schema.columns[column] for at, column, _ in self._cells}
        for at, (path, (shape, dtype, _)) in enumerate(shown, before):
            if column := cells_at.get(at):
                shape, dtype = shape[:-1] + column.shape, column.dtype
            self.summary.append(summaries.leaf(path, dtype, shape))
        return _Merged(parts) if len(parts) > 1 else parts[0] if parts else nest.NONE

    def _lay_out(
        self, member: Member, is_chosen: list[bool], is_once: list[bool]
    ) -> nest.Structure:
        (kind, window, field), spans = member, self.schema.spans
        axes = self._recipe.shape + (self._width,) * (window <= Window.STEPS and self._has_width)
        if kind != Kind.COLUMN:
            at, gaps = spans[field][0] if field else 0, spans.get(GAPS, [-1])[0]
            output = Output(kind, window, at, self.size, gaps=gaps)
            if kind == Kind.SUM and self._width == 1:  # The sum of one reward is a copy.
                output = Output(Kind.COLUMN, window, at, self.size)
            self._add(output, axes + _MADE[kind][1], np.dtype(_MADE[kind][0]))
            return nest.LEAF
        goes_with = field.replace("annotations", "extras").removeprefix("has_")
        stack = stacks.covering(self._recipe.stack, goes_with)
        frames = (stack.k,) if stack else ()
        whole = axes
        for index, once in itertools.compress(zip(spans[field], is_once, strict=True), is_chosen):
            column, axes = self.schema.columns[index], self._recipe.shape if once else whole
            output = Output(kind, Window.FIRST if once else window, index, self.size)
            if stack:
                output = output._replace(frames=stack.k, zeros=stack.fill == "zeros")
            if column.dtype.hasobject:  # The gather says which rows, and Python takes the cells.
                self._cells.append((len(self._arrays), index, stack))
                self._add(output._replace(kind=Kind.KEYS), (*axes, *frames, 2), np.dtype(np.uint32))
            elif stack and stack.axis:
                output = output._replace(interleave=column.dtype.itemsize)
                self._add(output, axes + column.shape + frames, column.dtype)
            else:
                self._add(output, axes + frames + column.shape, column.dtype)
        structure = self.schema.fields[field].structure
        return structure if all(is_chosen) else structure.only(iter(is_chosen))

    def _add(self, output: Output, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._outputs += [output] * (output.kind != Kind.BLANK)
        self._arrays.append((shape, dtype, self.size))
        self.nbytes += (size := math.prod(shape) * dtype.itemsize)
        self.size += aligned(size)

    def gather(
        self, columns: Columns, positions: Array, gamma: float, spares: list[Any] | None = None
    ) -> Sequence[Any]:
        """Returns the recipe's members. Their numbers share a buffer that no other array is in.

        `spares` is where the kernel keeps the last few batches, to use again once they are let go.
        """
        if self._peak > memory.SURELY_FITS:
            check_fits(self._peak, self._batch_size, self._width)
            spares = None
        if columns.unchecked:
            columns.check(positions, self._reads.history)
        if columns.tier:
            with unpacking.handle(self._kernel, columns, positions, self._reads) as own:
                gathered: Sequence[Any] = self._kernel.gather(
                    positions, self.handle, own, gamma, spares or []
                )
        else:
            own = columns.attached or columns.handle(self._kernel)
            gathered = self._kernel.gather(positions, self.handle, own, gamma, spares or [])
        return gathered if self.is_flat else self.built(gathered, columns)

    def built(self, gathered: Sequence[Any], columns: Columns) -> Sequence[Any]:
        """Returns the members that the kernel's arrays stand for, unless it `is_flat`."""
        arrays = list(gathered)
        for i, column, stack in self._cells:
            rows = keys.rows_of(arrays[i])
            taken = columns.take(column, rows)
            if stack and stack.axis:
                taken = np.moveaxis(taken, rows.ndim - 1, -1)
            path = self.schema.columns[column].path
            arrays[i] = cells.batched(taken, path, self._recipe.ragged_size)
        leaves = iter(arrays)
        members = [structure.build(leaves) for structure in self._structures]
        return tuple.__new__(self._recipe.batch_type, members)


def plan_of(kernel: ModuleType, schema: Schema, recipe: Recipe, width: int | None) -> Plan:
    """Returns a recent plan if there is one, since making one takes as long as many draws."""
    return _plan_of(kernel, schema, width, tuple(recipe.members.items()), *recipe[1:])


@functools.lru_cache(maxsize=256)
def _plan_of(kernel: Any, schema: Any, width: Any, members: tuple[Any, ...], *rest: Any) -> Plan:
    return Plan(kernel, schema, Recipe(dict(members), *rest), width)
