"""Keys: a step's row number, as the two uint32 halves that survive 32-bit JAX."""

import numpy as np

from rltask.values import checks, fields, joining
from rltask.values.fields import Array

_SHARD_SHIFT, MAX_SHARDS = 24, 256  # A row number leaves the top 8 bits free for a shard's.
DTYPE, _ROW = np.dtype("<u4"), np.dtype("<i8")


def rows_of(keys: Array) -> Array:
    """Returns the row numbers of keys. Shapes: uint32[..., 2] -> int64[...]."""
    return np.ascontiguousarray(keys, DTYPE).view(_ROW)[..., 0]


def on_shard(keys: Array, shard: int) -> Array:
    """Returns a shard's own keys as the whole store's. Padding's stays null."""
    marked = np.array(keys, DTYPE)
    marked[..., 1] |= marked.any(axis=-1) * np.uint32(shard << _SHARD_SHIFT)
    return marked


def by_shard(keys: Array) -> tuple[Array, Array]:
    """The inverse of `on_shard`. Shapes: uint32[..., 2] -> int64[N], uint32[N, 2]."""
    own = keys.reshape(-1, 2).copy()
    shards = (own[:, 1] >> _SHARD_SHIFT).astype(np.int64)
    own[:, 1] &= (1 << _SHARD_SHIFT) - 1
    return shards, own


def checked(keys: object) -> Array:
    """Returns the row numbers of keys that a user gave."""
    array = fields.as_array(keys, "keys")
    if array.dtype is DTYPE and array.shape[-1:] == (2,):
        return rows_of(array)
    if array.shape == (0,):
        return np.zeros(0, np.int64)
    if (
        array.shape[-1:] != (2,)
        or array.dtype.kind not in "iu"
        or not joining.holds(np.dtype(np.uint32), array)
    ):
        remedy = f"that is {array.dtype}{list(array.shape)}. Give a batch's keys: uint32[..., 2]."
        raise checks.refuse("keys", keys, remedy)
    return rows_of(array)
