"""The gather: copies the rows at the drawn positions into a batch."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from rltask.episodes.trajectory import TERMINATED, TRUNCATED
from rltask.kernel import layout
from rltask.kernel.layout import Kind, Output, Window
from rltask.returns import backward_sums
from rltask.system.memory import ALIGNMENT
from rltask.values.fields import Array, expand


def attach(extents: Array, row_bytes: Array, arrays: tuple[Array, ...], /) -> Any:
    """Returns a handle on some blocks, for `gather`.

    extents: int64[n, 4], in order: a first row, a number of rows, their block, and their offset.
    row_bytes: int64[columns]. A column of objects has 0.
    arrays: each column of the first block, then of the second, and so on.
    """
    return extents.T.copy(), row_bytes, arrays


def pieces(handle: Any, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Yields (block, row within it, rows) for a range of rows, up to its first gap."""
    extents = handle[0]
    at = int(extents[0].searchsorted(start, side="right")) - 1
    while start < stop and 0 <= at < extents.shape[1]:
        first, size, block, offset = extents[:, at].tolist()
        if not first <= start < first + size:
            return
        yield block, offset + start - first, (rows := min(first + size, stop) - start)
        start, at = start + rows, at + 1


def rows_of(handle: Any, block: int, column: int) -> Array:
    """Returns one column of a block as uint8[rows, bytes]. It must have some bytes."""
    _, row_bytes, arrays = handle
    held: Array = arrays[block * len(row_bytes) + column]
    return held.reshape(-1).view(np.uint8).reshape(-1, row_bytes[column])


def transfer(arrays: list[Array], extents: Array, values: Array, is_stored: bool, /) -> None:
    """Copies the rows of some extents to `values`, end to end, or from there if `is_stored`.

    `arrays` has one column of each block. An extent whose block is -1 is passed over.
    """
    done = 0
    for _, rows, block, offset in extents.tolist():
        if block >= 0:
            held, own = arrays[block][offset : offset + rows], values[done : done + rows]
            (held if is_stored else own)[:] = own if is_stored else held
        done += rows


def plan(
    row_bytes: Array,
    outputs: Array,
    layouts: tuple[Any, ...],
    n: int,
    width: int,
    size: int,
    is_shared: bool,
    batch_type: type[tuple[Any, ...]],
    /,
) -> Any:
    """Returns a handle on some Outputs for n positions, which lie in a buffer of `size` bytes.

    A layout is an array's (shape, dtype, offset), or None. If the batch `is_shared`, the C
    extension has a second thread fill some of it.
    """
    return list(map(Output._make, outputs.tolist())), layouts, n, width, size, batch_type


def gather(positions: Array, plan: Any, columns: Any, gamma: float, spares: list[Any], /) -> Any:
    """Writes each Output into a buffer, and returns a batch: an array or None for each layout.

    The C extension keeps its last batches in the list, and refills one that nothing else refers to.
    """
    return weighed(positions, plan, columns, gamma, np.ones(1, np.float32))


def weighed(positions: Array, plan: Any, columns: Any, gamma: float, weights: Array) -> Any:
    """As `gather`, for positions that have float32 weights."""
    outputs, layouts, n, width, size, batch_type = plan
    is_packed = any(output.kind in (Kind.SEGMENT, Kind.BEGINS) for output in outputs)
    if is_shifted := size and (is_packed or positions[:, layout.POSITION_SHIFT].any()):
        singles = _singles(positions, n, width)
    buffer = np.empty(size + ALIGNMENT, np.uint8)
    shift = int(-buffer.ctypes.data % ALIGNMENT)
    for output in outputs if size else ():
        own, wide = (
            (singles, 1) if is_shifted and output.window <= Window.STEPS else (positions, width)
        )
        values = np.ascontiguousarray(_values(columns, own, wide, gamma, output))
        if output.kind == Kind.WEIGHT:
            values = values.ravel() * weights
        buffer[shift + output.offset :][: values.nbytes] = values.reshape(-1).view(np.uint8)
    arrays = (at and np.ndarray(at[0], at[1], buffer, shift + at[2]) for at in layouts)
    return tuple.__new__(batch_type, arrays)


def _singles(positions: Array, n: int, width: int) -> Array:
    """Returns a position of one row for each of n * width. Its shift is its index in the whole.

    Its entry is the number of that whole within the batch's row.
    """
    counts, order = positions[:, layout.POSITION_COUNT], np.arange(len(positions))
    begins = order * width + positions[:, layout.POSITION_SHIFT]
    own, t = np.repeat(order, counts), expand(0 * counts, counts)
    row, _, steps, ending, number, left, _, _ = positions[own].T
    segment = (order - begins.searchsorted(begins // width * width))[own]
    lines = row + t, t >= 0, t < steps, ending * (t + 1 == steps), number + t, left - t, segment, t
    singles = np.zeros((n * width, layout.POSITION_SIZE), np.int64)
    singles[begins[own] + t] = np.stack(lines, axis=1)
    return singles


def _values(columns: Any, positions: Array, width: int, gamma: float, output: Output) -> Array:
    steps, ending = positions[:, layout.POSITION_STEPS], positions[:, layout.POSITION_ENDING]
    if output.kind == Kind.COUNT:
        return steps.astype(np.int32)
    if output.kind in (Kind.DISCOUNT, Kind.SUM):
        rows = _rows(positions, steps.max(), output._replace(window=Window.STEPS))[..., 0].T
        factors = np.where(rows > 0, gamma * _discounts(columns, output, rows), 1)
        if output.kind == Kind.DISCOUNT:
            products = functools.reduce(np.multiply, factors, np.ones(len(steps)))
            return np.where((steps > 0) & (ending != TERMINATED), products, 0).astype(np.float32)
        rewards = _read(columns, output.column, rows).view(np.float32)[..., 0]
        with np.errstate(over="ignore"):
            return np.array(backward_sums(rewards, factors, np.zeros(len(steps)))[0], np.float32)
    width = width if output.window <= Window.STEPS else 1
    if output.kind in (Kind.TERMINATED, Kind.TRUNCATED):
        wanted = TERMINATED if output.kind == Kind.TERMINATED else TRUNCATED
        is_last = np.arange(width) == np.minimum(steps, width)[:, None] - 1
        return np.asarray(is_last & (ending == wanted)[:, None])
    rows = _rows(positions, width, output)
    if output.kind in (Kind.MASK, Kind.WEIGHT):
        return (rows > 0).astype(np.float32)
    if output.kind == Kind.NUMBER:
        numbers = positions[:, layout.POSITION_NUMBER, None] + np.arange(width)
        return (np.minimum(numbers, 2**31 - 1) * (rows[..., 0] > 0)).astype(np.int32)
    if output.kind == Kind.SEGMENT:
        return np.array((positions[:, layout.POSITION_ENTRY] + 1) * (rows[:, 0, 0] > 0), np.int32)
    if output.kind == Kind.BEGINS:
        return np.asarray((positions[:, layout.POSITION_SHIFT] == 0) & (rows[:, 0, 0] > 0))
    if output.kind == Kind.STEP_DISCOUNT:
        return np.where(rows > 0, _discounts(columns, output, rows), 0).astype(np.float32)
    if output.kind == Kind.KEYS:
        return np.stack([rows & 0xFFFFFFFF, rows >> 32], axis=-1).astype(np.uint32)
    data = _read(columns, output.column, rows)
    if output.interleave and data.size:
        return data.reshape(*rows.shape, -1, output.interleave).swapaxes(2, 3)
    return data


def _discounts(columns: Any, output: Output, rows: Array) -> Any:
    return 1 if output.gaps < 0 else 1 - _read(columns, output.gaps, rows).view(np.float64)[..., 0]


def _rows(positions: Array, width: int, output: Output) -> Array:
    """Returns the row numbers, [B, width, frames], that an output covers. 0 stands for zeros."""
    first, count, steps, _, number, left, _, _ = positions.T[:, :, None, None]
    skip, size = {
        Window.POSITIONS: (0, count),
        Window.STEPS: (0, steps),
        Window.FIRST: (0, steps > 0),
        Window.AFTER: (steps, count > 0),
        Window.NEXT_STEP: (steps, (count > 0) & (left > steps)),
    }[output.window]
    t = np.arange(width)[:, None]
    rows, origin = first + skip + t + np.arange(1 - output.frames, 1), first - number
    return np.where(t < size, np.where(rows >= origin, rows, 0 if output.zeros else origin), 0)


def _read(columns: Any, column: int, rows: Array) -> Array:
    """Returns the bytes of a column's rows, on a new last axis."""
    (firsts, _, blocks, offsets), row_bytes, _ = columns
    data = np.zeros((*rows.shape, size := row_bytes[column]), np.uint8)
    if size and len(firsts):
        at = np.searchsorted(firsts, rows, side="right") - 1
        holders, places = np.where(rows > 0, blocks[at], -1), rows - firsts[at] + offsets[at]
        for block in np.unique(holders[holders >= 0]):
            data[holders == block] = rows_of(columns, block, column)[places[holders == block]]
    return data
