"""Reprs that tell in a few lines what an object holds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rltask.system import terminal
from rltask.values import cells, checks, nest

_WIDTH, _MOST_LEAVES = 100, 24


def counts(steps: int, trajectories: int, epochs: int) -> str:
    return (
        f"{steps:,} step{'s' * (steps != 1)} in {count_trajectories(trajectories)} "
        f"and {epochs:,} epoch{'s' * (epochs != 1)}"
    )


def count_trajectories(n: int) -> str:
    return f"{n:,} trajector{'y' if n == 1 else 'ies'}"


def size(n_bytes: int) -> str:
    power = min((len(str(n_bytes)) - 1) // 3, 4)
    return f"{n_bytes / 1000**power:.{bool(power):d}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def options(**values: object) -> str:
    """Returns those that are not None, as keywords."""
    return ", ".join(f"{name}={checks.brief(v)}" for name, v in values.items() if v is not None)


def leaf(path: str, dtype: Any, shape: Sequence[int]) -> str:
    kind = cells.kind_of(dtype) if isinstance(dtype, np.dtype) else ""
    return f"{path}: {kind or dtype}{list(shape)}"


def block(title: str, leaves: Sequence[str]) -> str:
    """Returns a title, and under it as many leaves to a line as fit."""
    lines = [title]
    more = [f"and {len(leaves) - _MOST_LEAVES:,} more"] * (len(leaves) > _MOST_LEAVES)
    for each in [*leaves[:_MOST_LEAVES], *more]:
        if len(lines) == 1 or len(lines[-1]) + len(each) + 3 > _WIDTH:
            lines.append("")
        lines[-1] += f"  {each}"
    return terminal.safe("<" + "\n".join(lines) + ">")


def leaves_of(batch: Any) -> list[tuple[str, Any]]:
    """Returns each leaf of a namedtuple's members, with its path."""
    found: list[tuple[str, Any]] = []
    for name, member in zip(batch._fields, batch, strict=True):
        structure, leaves = nest.flatten(member, name)
        found += zip(structure.paths(name), leaves, strict=True)
    return found


def of_batch(batch: Any) -> str:
    """Returns a batch's repr. It is a pytree, so its leaves may have been mapped to anything."""
    leaves = leaves_of(batch)
    if not all(hasattr(x, "dtype") and hasattr(x, "shape") for _, x in leaves):
        members = (f"{k}={v!r}" for k, v in zip(batch._fields, batch, strict=True))
        return f"{type(batch).__name__}({', '.join(members)})"
    total = sum(x.nbytes for _, x in leaves if isinstance(getattr(x, "nbytes", None), int))
    title = f"{type(batch).__name__} of {size(total)}"
    return block(title, [leaf(path, x.dtype, x.shape) for path, x in leaves])
