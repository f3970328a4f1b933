"""Columns: the steps' values on numbered rows, held in blocks.

A row's number is never reused, so it is the step's key. A step that is held never changes, but for
lazy returns and annotations, so a reader needs no lock: a Columns keeps its rows.
"""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from rltask import kernel
from rltask.kernel.layout import LANE_ROWS, POSITION_NUMBER, POSITION_ROW, POSITION_STEPS
from rltask.store.columns import blocks, chunks, extents
from rltask.store.columns import tier as tiers
from rltask.store.columns.blocks import Block
from rltask.store.columns.chunks import Chunks
from rltask.store.columns.extents import BLOCK, FIRST, OFFSET, ROWS, Ranges
from rltask.store.columns.pieces import Pieces
from rltask.store.columns.schema import Schema
from rltask.store.columns.tier import Tier
from rltask.store.columns.unchecked import Unchecked
from rltask.system import mapping, memory
from rltask.system.atomic import Call, putting
from rltask.values import joining
from rltask.values.fields import Array, Field, Fields
from rltask.values.pickling import Plain


class Columns:
    """A schema, blocks and extents. A method that would change those returns new Columns."""

    def __init__(
        self,
        schema: Schema,
        held: Sequence[Block] = (),
        lines: Array = extents.NONE,
        unchecked: Unchecked | None = None,
        tier: Tier | None = None,
    ) -> None:
        self.schema, self.blocks, self.extents = schema, tuple(held), lines
        self._firsts: Any = lines[:, FIRST].data
        self.attached: Any = None  # The handle, once it is made.
        self.unchecked = unchecked  # If any, call `check` before each gather.
        self.tier = tier  # If any, a gather's handle comes from `unpacking`.
        self.unpacker: Any = None  # What that has worked out of these columns.

    def over(self, held: Sequence[Block], lines: Array) -> "Columns":
        """Returns the like columns on other blocks and extents."""
        return Columns(self.schema, held, lines, self.unchecked, self.tier)

    @classmethod
    def mapped(
        cls, schema: Schema, held: Sequence[Block], lines: Array, tier: Tier | None = None
    ) -> "Columns":
        """Returns columns of blocks of which some may lie in files. Chunks check themselves."""
        is_viewed = [bool(b.file) and Chunks not in map(type, b.columns) for b in held]
        in_files = lines[np.array(is_viewed, bool)[lines[:, BLOCK]]]
        widest = max((column.gathered_bytes for column in schema.columns), default=0)
        return cls(
            schema, held, lines, Unchecked(in_files, widest) if len(in_files) else None, tier
        )

    @classmethod
    def covering(cls, schema: Schema, ranges: Ranges) -> "Columns":
        """Returns columns of zeros that hold these ranges."""
        ranges = extents.as_array(ranges)
        n_lanes = max(len(np.unique(ranges[:, 0] // LANE_ROWS)), 1)
        usual = blocks.extent_rows(schema, int(np.diff(ranges).sum()) // n_lanes, n_lanes)
        return cls(schema)._grown(ranges, usual, memory.zeros, is_ahead=False)  # noqa: SLF001

    def to_plain(self) -> Plain:
        tier = self.tier and (*self.tier, [block.is_cold for block in self.blocks])
        return {"blocks": list(self.blocks), "extents": self.extents, "tier": tier}

    @classmethod
    def from_plain(cls, schema: Schema, plain: Plain) -> "Columns":
        """The inverse of `to_plain`. The rows of a cold block go to the tier again."""
        given, lines = plain["blocks"], plain["extents"]
        *options, is_cold = plain["tier"] or (None, None, [False] * len(given))
        tier, held = tiers.checked(*options), list(given)
        for at, own in enumerate(given):
            if not isinstance(own, Block):  # As which a mapped one comes to a worker process.
                columns = blocks.unpickled(own)
                held[at] = tier.block(schema, columns) if tier and is_cold[at] else Block(columns)
        return cls.mapped(schema, held, np.array(lines, np.int64), tier)

    def admitting(
        self,
        incoming: Sequence[Fields],
        held_ranges: Callable[[], Ranges],
        narrowed: joining.Narrowed = None,
    ) -> tuple["Columns", Sequence[Fields]]:
        """Returns columns that take the incoming fields, and those in the form to write."""
        columns, given = self, [each["observations"] for each in incoming if "observations" in each]
        example = self.schema.fields.get("observations") or next(iter(given), None)
        if example and any(field.structure != example.structure for field in given):
            for field in given:
                example = joining.completed(example.rows(0, 0), field)
            columns = self._completed(example)
            incoming = [
                each | {"observations": joining.completed(field, example)}
                for each, field in zip(incoming, given, strict=True)
            ]
        if any("annotations" in each for each in incoming):
            columns, incoming = columns.with_all_annotations(incoming)
        schema = columns.schema.joined(
            incoming, lambda column: columns.held_of(held_ranges()).read(column), narrowed
        )
        return columns if schema is columns.schema else columns.recast(schema), incoming

    def check_fits(self, schema: Schema, ranges: Ranges) -> None:
        """Refuses a wider schema, such as another shard needs, that would lose a value."""
        wider = {column.name: column.dtype for column in schema.columns}
        for at, column in enumerate(self.schema.columns):
            dtype = wider.get(column.name, column.dtype)
            pieces = self.held_of(ranges).read(at) if dtype != column.dtype else ()
            if not all(joining.holds(dtype, piece) for piece in pieces):
                raise joining.no_joint_dtype(column.path, column.dtype, str(dtype))

    def fitted(self, schema: Schema) -> "Columns":
        """Returns these columns under a schema that `check_fits` takes."""
        example = schema.fields.get("observations")
        return (self._completed(example) if example else self).recast(schema)

    def _completed(self, example: Field) -> "Columns":
        """Gives the held observations the absent parts and flags that the example has."""
        old = self.schema.fields.get("observations")
        if old is None or old.structure == example.structure:
            return self
        columns = self.recast(self.schema.having({"observations": example}))
        zeros = tuple(np.zeros((1, *c.shape[1:]), c.dtype) for c in old.columns)
        for at, row in enumerate(joining.completed(Field(old.structure, zeros), example).columns):
            if row.dtype == bool and row.any():  # The new flag of a part that was always there.
                for block in columns.blocks:
                    block.columns[at][:] = True
        return columns

    def with_all_annotations(self, incoming: Sequence[Fields]) -> tuple["Columns", list[Fields]]:
        """Gives these columns and the incoming fields each other's annotations, as zeros."""
        held, own = self.schema.fields.get("annotations"), [e.get("annotations") for e in incoming]
        example = joining.united([field.rows(0, 0) for field in [held, *own] if field])
        columns = self
        if held is None or held.structure != example.structure:
            columns = self.recast(self.schema.having({"annotations": example}))
        return columns, [
            each | {"annotations": joining.united([field, example])} if field else each
            for each, field in zip(incoming, own, strict=True)
        ]

    def with_copies(self, columns: Sequence[int]) -> "Columns":
        """Returns the same columns, of which the chosen are copies that may be changed."""
        held = [
            b.with_columns(
                [
                    b.rows(i).copy() if i in columns and type(c) is not Chunks else c
                    for i, c in enumerate(b.columns)
                ]
            )
            for b in self.blocks
        ]
        return self.over(held, self.extents)

    def recast(self, schema: Schema) -> "Columns":
        """Returns them under another schema. Only a column that widens is copied."""
        before = {column.name: i for i, column in enumerate(self.schema.columns)}
        sources = [before.get(column.name) for column in schema.columns]
        widens = any(
            i is not None and self.schema.columns[i].dtype != column.dtype
            for i, column in zip(sources, schema.columns, strict=True)
        )
        held = []
        for old in self.blocks:
            if self.tier and old.is_cold:
                held.append(self.tier.recast(old, schema, sources))
                continue
            if widens:
                held.append(blocks.zeros(schema, old.size))
                for target, source in zip(held[-1].columns, sources, strict=True):
                    if source is not None:
                        with np.errstate(invalid="ignore"):  # Of rows that are no longer held.
                            joining.assign(target, slice(None), old.rows(source))
                continue
            columns = [
                np.zeros((old.size, *c.shape), c.dtype) if i is None else old.columns[i]
                for i, c in zip(sources, schema.columns, strict=True)
            ]
            held.append(old.with_columns(columns))
        return Columns(schema, held, self.extents, self.unchecked, self.tier)

    def reserving(
        self,
        ranges: Ranges,
        lane_rows: int,
        final_rows: int = 0,
        allocate: blocks.Allocate = memory.zeros,
    ) -> "Columns":
        """Returns columns that have these rows, in lanes as `blocks.extent_rows` takes them.

        If any are lacking, all ranges that have little room after them get more, the empty ones
        too. So lanes that fill together share their blocks, and seldom need another.
        """
        ranges = extents.as_array(ranges)
        lanes = ranges[:, 0] // LANE_ROWS
        n_lanes = 1 + int(np.count_nonzero(lanes[1:] != lanes[:-1]))
        usual = blocks.extent_rows(self.schema, lane_rows, n_lanes, final_rows)
        if self.tier:
            usual = min(usual, max(self._block_rows() // n_lanes, chunks.MOST_ROWS))
        return self._grown(ranges, usual, allocate, is_ahead=True)

    def _grown(
        self, ranges: Array, usual: int, allocate: blocks.Allocate, is_ahead: bool
    ) -> "Columns":
        schema = self.schema
        # A rollout's rows stay together, in one extent of each lane, unless they are very many.
        bounds = (
            usual if self.tier else blocks.longest_extent(schema),
            blocks.rows_in(schema, blocks.SMALLEST_BLOCK) * is_ahead,
        )
        grown = kernel.select().reserve(
            self.extents, ranges, len(self.blocks), usual, *bounds, is_ahead
        )
        if grown is None:
            return self
        lines, sizes = grown
        new = [blocks.zeros(schema, size, allocate) for size in sizes.tolist()]
        return self.over([*self.blocks, *new], lines)

    def _block_rows(self) -> int:
        return (self.tier or Tier()).block_rows(self.schema, int(self.extents[:, ROWS].sum()))

    def is_hot(self) -> Array:
        """Says of each extent whether its block is."""
        return ~np.array([block.is_cold for block in self.blocks], bool)[self.extents[:, BLOCK]]

    def cooled(self, finished: Array, unfinished: Array) -> "Columns":
        """Returns them with the finished rows in cold blocks, if enough of those are hot.

        The unfinished rows go to a new hot block, and all other hot ones are dropped.
        """
        assert self.tier
        hot, size = self.extents[is_hot := self.is_hot()], self._block_rows()
        done, rest = extents.within(hot, finished), extents.within(hot, unfinished)
        if done[:, ROWS].sum() < max(size // 2, rest[:, ROWS].sum(), 1):
            return self
        new = [*self.tier.moved(self.schema, self.blocks, done, size)]
        if len(rest):
            new.append(self._hot_copy(rest))
        return self._with(self.extents[~is_hot], new)

    def copied(self, ranges: Ranges) -> "Columns":
        """Returns a copy, in the same tier, of as much of some ranges as is held."""
        lines, size = extents.within(self.extents, extents.as_array(ranges)), self._block_rows()
        if self.tier:
            return self.of_blocks(self.tier.moved(self.schema, self.blocks, lines, size))
        new = Columns.covering(self.schema, ranges := extents.ranges_of(lines))
        for part in tiers.stretches(ranges, size):
            source, target = self.held_of(part), new.held_of(part)
            for column in range(len(self.schema.columns)):
                target.write(column, source.whole(column))
        return new

    def of_blocks(self, new: Iterable[tuple[Block, Array]]) -> "Columns":
        """Returns the like columns of just these blocks, each with its extents as if it were 0."""
        return Columns(self.schema, tier=self.tier)._with(extents.NONE, new)  # noqa: SLF001

    def _hot_copy(self, lines: Array) -> tuple[Block, Array]:
        moved = Pieces(self.schema, self.blocks, lines)
        block = blocks.zeros(self.schema, moved.n_rows)
        for column, target in enumerate(block.columns):
            moved.read_into(column, target)
        return block, extents.end_to_end(extents.ranges_of(lines))

    def _with(self, lines: Array, new: Iterable[tuple[Block, Array]]) -> "Columns":
        """Returns the blocks of some of its extents, which this renumbers, and then new ones."""
        is_used = np.bincount(lines[:, BLOCK], minlength=len(self.blocks)) > 0
        lines[:, BLOCK] = (is_used.cumsum() - 1)[lines[:, BLOCK]]
        held, parts = [*itertools.compress(self.blocks, is_used.tolist())], [lines]
        for block, own in new:
            own[:, BLOCK] = len(held)
            held.append(block)
            parts.append(own)
        return self.over(held, extents.in_order(*parts))

    def write(self, row: int, given: Fields, steps: int) -> None:
        """Writes a trajectory to reserved rows. What it lacks becomes zero."""
        done = 0
        for block, start, stop in self.split(row, row + steps + 1):
            assert block is not None
            for target, column in zip(block.columns, self.schema.columns, strict=True):
                end = start
                if field := given.get(column.field):
                    rows = steps + (column.field == "observations")
                    end = start + min(stop - start, rows - done)
                    values = field.columns[column.leaf][done : done + end - start]
                    joining.assign(target, slice(start, end), values)
                if end < stop:  # Not known to be zero: a write that failed may have been here.
                    target[end:stop] = 0
            done += stop - start

    def only(self, ranges: Ranges, may_copy: bool = True) -> "Columns":
        """Returns them without the blocks that these ranges, and the room after them, do not need.

        If it `may_copy`, it also empties the blocks of which they need little. An idle lane would
        otherwise keep the memory of all that once were written beside it.
        """
        given = self.extents, extents.as_array(ranges), len(self.blocks), not self.unchecked
        lines, counts = kernel.select().keep(*given, False)
        used = counts.tolist()
        held = [*itertools.compress(self.blocks, used)]
        if not may_copy or not any(is_sparse := blocks.sparse(held, [*filter(None, used)])):
            return self if lines is None else self.over(held, lines)
        if lines is None:
            lines, _ = kernel.select().keep(*given, True)
        kept, moves = self.over(held, lines), np.take(is_sparse, lines[:, BLOCK])
        return kept._with(lines[~moves], [kept._hot_copy(lines[moves])])  # noqa: SLF001

    def without(self, spent: Array | Sequence[int]) -> "Columns":
        """As `only`, for the rows of each lane from `spent[lane]` on."""
        bounds = np.arange(0, (len(spent) + 1) * LANE_ROWS, LANE_ROWS)
        ranges = np.empty((len(spent), 2), np.int64)
        ranges[:, 0], ranges[:, 1] = np.maximum(spent, bounds[:-1]), bounds[1:]
        return self.only(ranges)

    def split(self, start: int, stop: int) -> Iterator[tuple[Block | None, int, int]]:
        """Yields the parts of a range: each one's block or None, and its two offsets there."""
        lowest = max(bisect.bisect_right(self._firsts, start) - 1, 0)
        own = self.extents[lowest : bisect.bisect_left(self._firsts, stop, lowest)]
        for first, rows, block, offset in own.tolist():
            if start < first:
                yield None, 0, first - start
                start = first
            if start < (end := min(first + rows, stop)):
                yield self.blocks[block], offset + start - first, offset + end - first
                start = end
        if start < stop:
            yield None, 0, stop - start

    def pieces(self, column: int, start: int, stop: int) -> Iterator[Array]:
        """Yields views of as much of a range of one column as is held."""
        for block, a, b in self.split(start, stop):
            if block is not None:
                yield block.rows(column, a, b)

    def held_of(self, ranges: Ranges) -> Pieces:
        """Returns as much of some ranges as is held."""
        return Pieces(
            self.schema, self.blocks, extents.within(self.extents, extents.as_array(ranges))
        )

    def places_of(self, ranges: Ranges) -> Pieces:
        """Returns all rows of some ranges, held or not."""
        held = extents.within(self.extents, ranges := extents.as_array(ranges))
        return Pieces(self.schema, self.blocks, extents.padded(held, ranges))

    def field(self, name: str, start: int, stop: int) -> Field:
        """Returns some rows of a field. Do not write to them."""
        empty, columns = self.schema.fields[name], []
        for column, nothing in zip(self.schema.spans[name], empty.columns, strict=True):
            pieces = list(self.pieces(column, start, stop)) or [nothing]
            columns.append(pieces[0] if len(pieces) == 1 else np.concatenate(pieces))
        return Field(empty.structure, tuple(columns))

    def take(self, column: int, rows: Array) -> Array:
        """Returns a column's values at row numbers of any shape. Row 0 gives zeros.

        It is for text and lists, which are never mapped.
        """
        kind = self.schema.columns[column]
        values = np.zeros((*rows.shape, *kind.shape), kind.dtype)
        flat = values.reshape(rows.size, *kind.shape)
        for block, where, offsets in self._by_block(rows.ravel()):
            flat[where] = block.columns[column][offsets]
        return values

    def putting(self, column: int, rows: Array, values: Array) -> Iterator[Call]:
        """Yields the calls that write values which the dtype holds. A row takes its last."""
        for block, where, offsets in self._by_block(rows):
            target = block.writable(column)
            yield putting(target, offsets, joining.assignable(target, values[where]))

    def check(self, positions: Array, history: int) -> None:
        """Raises unless the mapped bytes that a gather of these positions reads are as saved."""

        def read(start: int, stop: int) -> None:
            for column in range(len(self.schema.columns)):
                list(self.pieces(column, start, stop))

        if self.unchecked and self.unchecked.n_left:
            rows, before = positions[:, POSITION_ROW], positions[:, POSITION_NUMBER]
            firsts = rows - np.minimum(before, history) if history else rows
            self.unchecked.check(firsts, rows + positions[:, POSITION_STEPS], read)

    def _by_block(self, rows: Array) -> Iterator[tuple[Block, Array, Array]]:
        """Yields blocks, each with which of the rows it holds, and where. Row 0 is in none."""
        wanted = np.flatnonzero(rows)
        lines = self.extents.take(extents.holders(self.extents, rows[wanted]), 0)
        offsets = rows[wanted] - lines[:, FIRST] + lines[:, OFFSET]
        order = lines[:, BLOCK].argsort(kind="stable")
        numbers = lines[order, BLOCK]
        edges = np.flatnonzero(np.diff(numbers, prepend=-1, append=-1)).tolist()
        for a, b in itertools.pairwise(edges):
            yield self.blocks[numbers[a]], wanted[order[a:b]], offsets[order[a:b]]

    def handle(self, kernel: ModuleType) -> Any:
        """Returns what the kernel takes. With a tier it has the hot rows alone, for writing."""
        if self.attached is None:
            sizes = np.array([column.gathered_bytes for column in self.schema.columns], np.int64)
            arrays = itertools.chain.from_iterable([block.columns for block in self.blocks])
            lines, listed = self.extents, tuple(arrays)
            if self.tier:
                lines, listed = lines[self.is_hot()], chunks.left_out(listed)
            self.attached = kernel.attach(lines, sizes, listed)
        return self.attached

    def memory(self, mapped: bool = False) -> list[int]:
        """Returns each column's bytes in memory, or also those that are `mapped` from files."""
        return [
            sum(
                own.nbytes
                for own in (block.columns[at] for block in self.blocks)
                if mapped or not mapping.is_mapped(own.data if type(own) is Chunks else own)
            )
            for at in range(len(self.schema.columns))
        ]
