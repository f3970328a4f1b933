"""The gather in NumPy: the oracle for `_native.c`, and the fallback where it is not built."""

from typing import Any

import numpy as np

from rltask.fields import Array
from rltask.store.layout import ALIGNMENT, ENDING, FLAGS, ROW, STEPS, Kind
from rltask.trajectory import OPEN, TERMINATED, TRUNCATED


def attach(extents: Array, row_bytes: Array, columns: tuple[Array, ...], /) -> Any:
    """Returns a handle on a tape, for `gather`.

    extents: int64[blocks, 2], each block's first row and number of rows.
    row_bytes: int64[columns].
    columns: the bytes of each column of the first block, then of the second, and so on.
    """
    buffers = iter(columns)
    blocks = [[next(buffers).reshape(rows, size) for size in row_bytes] for rows in extents[:, 1]]
    return extents[:, 0].copy(), row_bytes, blocks


def locate(
    table: Array,
    cumulative: Array,
    lo: int,
    hi: int,
    uniforms: Array,
    length: int,
    final: bool,
    by_trajectory: bool,
    positions: Array,
    /,
) -> tuple[int, int]:
    """Turns uniform numbers into positions, and returns their least and greatest count.

    Entry i of `table[lo:hi]` is drawn with weight `cumulative[i + 1] - cumulative[i]`. That is
    its number of slices, or 1 if `by_trajectory`; then B more uniforms choose the slices.
    """
    n = len(positions)
    targets = cumulative[lo] + _below(uniforms[:n], cumulative[hi] - cumulative[lo])
    found = lo + np.searchsorted(cumulative[lo:hi], targets, side="right") - 1
    entries = table[found]
    usable = entries[:, STEPS] + final
    count = np.minimum(usable, length)
    t = _below(uniforms[n:], usable - count + 1) if by_trajectory else targets - cumulative[found]
    left = entries[:, STEPS] - t
    ending = np.where(left <= count, entries[:, FLAGS] & ENDING, OPEN)
    positions[:] = np.stack([entries[:, ROW] + t, count, np.minimum(left, count), ending], axis=1)
    return int(count.min()), int(count.max())


def _below(uniforms: Array, n: Array) -> Array:
    return np.asarray(np.minimum((uniforms * n).astype(np.int64), n - 1))


def gather(tape: Any, positions: Array, width: int, outputs: Array, out: Array, /) -> int:
    """Writes the outputs into the bytes `out`, and returns the aligned index they count from."""
    shift = int(-out.ctypes.data % ALIGNMENT)
    first, count, steps, ending = positions.T[:, :, None]
    t = np.arange(width)
    rows, is_step, is_last = first + t, t < steps, t == steps - 1
    within = _by_block(tape, np.where(t < count, rows, -1))
    after = _by_block(tape, first + steps)
    for kind, column, offset in outputs.tolist():
        start = shift + offset
        if kind in (Kind.ROWS, Kind.NEXT):
            items, groups = (rows.size, within) if kind == Kind.ROWS else (len(rows), after)
            size = int(tape[1][column])
            target = out[start : start + items * size].reshape(items, size)
            target[:] = 0
            for block, where, offsets in groups:
                target[where] = block[column][offsets]
            continue
        values: Array
        if kind == Kind.MASK:
            values = is_step.astype(np.float32)
        elif kind == Kind.KEYS:
            keys = np.where(is_step, rows, 0)
            values = np.stack([keys & 0xFFFFFFFF, keys >> 32], axis=-1).astype(np.uint32)
        elif kind == Kind.ONES:
            values = np.ones(len(rows), np.float32)
        else:
            values = is_last & (ending == (TERMINATED if kind == Kind.TERMINATED else TRUNCATED))
        out[start : start + values.nbytes] = values.reshape(-1).view(np.uint8)
    return shift


def _by_block(tape: Any, rows: Array) -> list[tuple[list[Array], Array, Array]]:
    """Returns each block with which of the rows it holds, and where. Row -1 is in none."""
    firsts, _, blocks = tape
    rows = rows.reshape(-1)
    order = np.argsort(rows, kind="stable")
    bounds = np.append(np.searchsorted(rows[order], firsts), len(rows))
    wheres = {b: order[bounds[b] : bounds[b + 1]] for b in np.flatnonzero(np.diff(bounds))}
    return [(blocks[b], where, rows[where] - firsts[b]) for b, where in wheres.items()]
