"""`ReplayStore.read`: the positions at some offsets from some keys."""

import math
from typing import Any

import numpy as np

from rltask.episodes import stacks
from rltask.episodes.stacks import Stack
from rltask.episodes.trajectory import TERMINATED, TRUNCATED
from rltask.store import Recipe, Store, check_fits, gather_rows, locate
from rltask.values import checks, fields, joining, keys, selection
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


def read(
    store: Store,
    row_keys: Any,
    offsets: Any,
    paths: object,
    stack: Stack | None,
    fill: object,
    ragged_size: object,
) -> PositionBatch:
    chosen = selection.checked(paths, PositionBatch._fields)
    is_edge = checks.choice("fill", fill, ("zeros", "edge")) == "edge"
    size = checks.optional_integer("ragged_size", ragged_size)
    rows, offsets = broadcast(keys.checked(row_keys), offsets)
    shape, members = rows.shape, dict[str, Any]()
    with store.entered():
        at = locate(store, rows.ravel())
        rows, final, origin = (rows + offsets).ravel(), at.final, at.origin
        # A position whose stack needs frames that have left counts as outside.
        stacked = np.where(at.floor > origin, at.floor + stacks.history(stack), 0)
        first = np.maximum(at.first, stacked)
        for names, last in ((("observations",), final), (_OF_STEPS, final - 1)):
            recipe = Recipe({n: batches.SLICE[n] for n in names}, shape, stack, size, chosen)
            nearest = np.minimum(np.maximum(rows, first), last)
            is_read = (at.entry >= 0) & (nearest >= first) & (is_edge or nearest == rows)
            members |= zip(names, gather_rows(store, recipe, nearest, is_read, at), strict=True)

    is_present = (at.entry >= 0) & (rows >= first) & (rows <= final)
    is_step = is_present & (rows < final)
    ending = np.where(is_step & (rows + 1 == final), at.ending, 0)
    made = {
        "mask": is_step.astype(np.float32),
        "terminated": ending == TERMINATED,
        "truncated": ending == TRUNCATED,
        "step_numbers": _as_int32((rows - origin) * is_present),
        "present": is_present,
        "steps_left": _as_int32((final - rows) * is_present),
    }
    for name, values in made.items():
        is_asked = chosen is None or name in ("mask", *chosen)
        members[name] = values.reshape(shape) if is_asked else None
    return PositionBatch(**members, keys=(rows * is_step).view(keys.DTYPE).reshape(*shape, 2))


def broadcast(rows: Array, offsets: Any) -> list[Array]:
    """Returns row numbers and a user's offsets, as int64 of one shape."""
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


def _as_int32(counts: Array) -> Array:
    return np.minimum(counts, 2**31 - 1).astype(np.int32)
