"""`ReplayStore.read`: the positions at some offsets from some keys."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from rltask.episodes import stacks
from rltask.episodes.stacks import Stack
from rltask.episodes.trajectory import TERMINATED, TRUNCATED
from rltask.kernel.layout import ENDING, FLAGS, FLOOR, POSITION_SIZE, ROW, START, STEPS
from rltask.store import reading
from rltask.store.columns.batch import Plan, Recipe, check_fits
from rltask.store.columns.schema import Schema
from rltask.store.store import Store
from rltask.values import checks, fields, joining, keys
from rltask.values.fields import Array
from rltask.views import batches
from rltask.views.batches import PositionBatch

_OF_STEPS = (
    "actions",
    "dist_inputs",
    "rewards",
    "returns",
    "extras",
    *fields.MARKS.values(),
    "step_discounts",
)
_SCRATCH_BYTES = 400  # For each position, while its row is worked out.


class Options(NamedTuple):
    fields: tuple[str, ...] | None
    stack: Stack | None
    ragged_size: int | None
    is_edge: bool


def read(store: Store, rows: Array, offsets: Any, options: Options) -> PositionBatch:
    """Takes the keys as row numbers."""
    rows, offsets = _broadcast(rows, offsets)
    shape, rows, offsets = rows.shape, rows.ravel(), offsets.ravel()
    with store.entered():
        storage = store.storage
        at = storage.locate(rows)
        entries = storage.table.array[at]
        final, origin = entries[:, ROW] + entries[:, STEPS], entries[:, ROW] - entries[:, START]
        # A position whose stack needs frames that have left counts as outside.
        stacked = np.where(
            entries[:, FLOOR] > origin, entries[:, FLOOR] + stacks.history(options.stack), 0
        )
        first, rows = np.maximum(entries[:, ROW], stacked), rows + offsets
        is_present = (at >= 0) & (rows >= first) & (rows <= final)
        is_step = is_present & (rows < final)

        members: dict[str, Any] = {}
        for names, last in ((("observations",), final), (_OF_STEPS, final - 1)):
            plan = _plan(storage.columns.schema, names, options, shape)
            if "returns" in names and storage.has_lazy_returns and _is_asked("returns", options):
                reading.refresh_returns(
                    store.kernel, storage.columns, storage.table, storage.gamma, at
                )
            nearest = np.minimum(np.maximum(rows, first), last)
            is_read = (at >= 0) & (nearest >= first) & (options.is_edge or nearest == rows)
            positions = _positions(nearest, is_read, final, origin, at)
            members |= zip(
                names,
                plan.gather(store.kernel, storage.columns, positions, storage.gamma),
                strict=True,
            )

    ending = np.where(is_step & (rows + 1 == final), entries[:, FLAGS] & ENDING, 0)
    made = {
        "mask": is_step.astype(np.float32),
        "terminated": ending == TERMINATED,
        "truncated": ending == TRUNCATED,
        "step_numbers": _as_int32((rows - origin) * is_present),
        "present": is_present,
        "steps_left": _as_int32((final - rows) * is_present),
    }
    for name, values in made.items():
        members[name] = (
            values.reshape(shape) if name == "mask" or _is_asked(name, options) else None
        )
    return PositionBatch(**members, keys=(rows * is_step).view(keys.DTYPE).reshape(*shape, 2))


def _broadcast(rows: Array, offsets: Any) -> list[Array]:
    given = fields.as_array(offsets, "offsets")
    if given.dtype.kind == "b" or not joining.holds(np.dtype(np.int64), given):
        raise checks.refuse("offsets", offsets, "they must be integers.")
    try:
        shape = np.broadcast_shapes(rows.shape, given.shape)
    except ValueError:
        remedy = (
            f"their shape {given.shape} does not broadcast against keys of shape "
            f"{(*rows.shape, 2)}. For a window at each key, pass keys[..., None, :]."
        )
        raise checks.refuse("offsets", offsets, remedy) from None
    check_fits((n := math.prod(shape)) * _SCRATCH_BYTES, n, 1)
    return list(np.broadcast_arrays(rows, given.astype(np.int64).clip(-(2**60), 2**60)))


def _positions(rows: Array, is_read: Array, final: Array, origin: Array, at: Array) -> Array:
    """Returns the gather's positions of single rows. It needs at least one."""
    positions = np.zeros((max(len(rows), 1), POSITION_SIZE), np.int64)
    columns = rows, 1, rows < final, 0, rows - origin, final - rows, at
    for own, values in zip(positions[: len(rows)].T, columns, strict=True):
        own[:] = values * is_read
    return positions


def _is_asked(name: str, options: Options) -> bool:
    return options.fields is None or name in options.fields


def _as_int32(counts: Array) -> Array:
    return np.minimum(counts, 2**31 - 1).astype(np.int32)


@functools.lru_cache(maxsize=64)
def _plan(schema: Schema, names: tuple[str, ...], options: Options, shape: tuple[int, ...]) -> Plan:
    members = {name: batches.SLICE[name] for name in names}
    recipe = Recipe(
        members, options.stack, options.ragged_size, options.fields, shape, has_width=False
    )
    return Plan(schema, recipe, max(math.prod(shape), 1), 1)
