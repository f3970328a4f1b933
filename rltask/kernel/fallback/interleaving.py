"""Joins batches, row by row."""

from typing import Any

import numpy as np

from rltask.system.memory import ALIGNMENT
from rltask.values.fields import Array


def interleave(
    parts: tuple[tuple[Any, ...], ...],
    rows: tuple[Array, ...],
    shape: tuple[int, ...],
    rank: int,
    left: list[int],
    spares: list[Any],
    /,
) -> tuple[Any, ...]:
    """Returns each member of some parts as one aligned array, which begins with `shape`.

    A part's first `rank` axes go to its flat int64 `rows`, and None stands for zeros. A member
    is None if it is so in all parts, or if they are not contiguous arrays of numbers with one dtype
    and one shape of row. Then its index is added to `left`. `spares` is as for `gather`.
    """
    joined: list[Any] = [None] * len(parts[0])
    for i, members in enumerate(zip(*parts, strict=True)):
        given = [(x, at) for x, at in zip(members, rows, strict=True) if x is not None]
        if any(
            type(x) is not np.ndarray
            or x.dtype.hasobject
            or not x.flags.c_contiguous
            or (x.dtype, x.shape[rank:]) != (given[0][0].dtype, given[0][0].shape[rank:])
            for x, _ in given
        ):
            left.append(i)
        elif given:
            dtype, own = given[0][0].dtype, given[0][0].shape[rank:]
            memory = np.zeros(np.prod(shape + own) * dtype.itemsize + ALIGNMENT, np.uint8)
            joined[i] = np.ndarray(shape + own, dtype, memory, -memory.ctypes.data % ALIGNMENT)
            for x, at in given:
                joined[i][np.unravel_index(at, shape)] = x.reshape(len(at), *own)
    return tuple(joined)
