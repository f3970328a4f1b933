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
from rltask.values.fields import Array


def attach(extents: Array, row_bytes: Array, columns: tuple[Any, ...], /) -> Any:
    """Returns a handle on some blocks, for `gather`.

    extents: int64[blocks, 2], each block's first row and number of rows.
    row_bytes: int64[columns].
    columns: the bytes of each column of the first block, then of the second, and so on.
    """
    buffers = iter(columns)
    blocks = [
        [np.frombuffer(next(buffers), np.uint8).reshape(rows, size) for size in row_bytes]
        for rows in extents[:, 1]
    ]
    return extents[:, 0].copy(), row_bytes, blocks


def join(row_bytes: Array, handles: tuple[Any, ...], /) -> Any:
    """Returns a handle on the blocks of some handles, each of which is on one."""
    firsts = np.array([first for [first], _, _ in handles], np.int64)
    return firsts, row_bytes, [block for _, _, [block] in handles]


def pieces(handle: Any, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Yields (block, row within it, rows) for a range of rows, up to its first gap."""
    firsts, _, blocks = handle
    at = int(firsts.searchsorted(start, side="right")) - 1
    while start < stop and 0 <= at < len(blocks):
        if not 0 <= (offset := start - int(firsts[at])) < (size := len(blocks[at][0])):
            return
        yield at, offset, (rows := min(size - offset, stop - start))
        start, at = start + rows, at + 1


def gather(
    columns: Any,
    positions: Array,
    width: int,
    gamma: float,
    outputs: Array,
    out: Array,
    is_shared: bool = False,
    /,
) -> int:
    """Writes each Output into the bytes `out`, and returns the aligned index they count from.

    If it `is_shared`, the C extension has a second thread do some of it.
    """
    shift = int(-out.ctypes.data % ALIGNMENT)
    for output in map(Output._make, outputs.tolist()):
        values = np.ascontiguousarray(_values(columns, positions, width, gamma, output))
        out[shift + output.offset :][: values.nbytes] = values.reshape(-1).view(np.uint8)
    return shift


def views(buffer: Array, shift: int, layouts: tuple[Any, ...], /) -> list[Any]:
    """Returns an array for each (shape, dtype, offset after the shift), and None for each None."""
    return [at and np.ndarray(at[0], at[1], buffer, shift + at[2]) for at in layouts]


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
    if output.kind == Kind.MASK:
        return (rows > 0).astype(np.float32)
    if output.kind == Kind.NUMBER:
        numbers = positions[:, layout.POSITION_NUMBER, None] + np.arange(width)
        return (np.minimum(numbers, 2**31 - 1) * (np.arange(width) < steps[:, None])).astype(
            np.int32
        )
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
    first, count, steps, _, number, left, _ = positions.T[:, :, None, None]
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
    firsts, row_bytes, blocks = columns
    data = np.zeros((*rows.shape, row_bytes[column]), np.uint8)
    holders = np.where(rows > 0, np.searchsorted(firsts, rows, side="right") - 1, -1)
    for block in np.unique(holders[holders >= 0]):
        where = holders == block
        data[where] = blocks[block][column][rows[where] - firsts[block]]
    return data
