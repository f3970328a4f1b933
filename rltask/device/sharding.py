"""Splitting a batch among devices."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rltask.device import leaves
from rltask.errors import InvalidData
from rltask.values import checks
from rltask.values.ragged import RaggedBatch

Batch = TypeVar("Batch")


def shard(batch: Batch, n: int, remainder: str = "raise") -> Batch:
    """Splits every leaf into n contiguous shards, for `pmap`. Shapes: [B, ...] -> [n, B / n, ...].

    Args:
        remainder: If n does not divide B: "raise", "drop" the last rows, or "pad" with zeros.
    """
    n = checks.integer("n", n, most=2**16)
    remainder = checks.choice("remainder", remainder, ("raise", "drop", "pad"))
    parts = jax.tree_util.tree_leaves(batch, lambda x: isinstance(x, RaggedBatch))
    if any(isinstance(x, RaggedBatch) for x in parts):
        raise InvalidData("The batch has lists laid end to end. Draw it with a ragged_size.")
    [size] = leaves.leading_shape(batch, "batch", 1)
    rows = -(-size // n) if remainder == "pad" else size // n
    if not rows or (size % n and remainder == "raise"):
        remedy = (
            'Use a multiple of it, or pass remainder="drop" or "pad".' if rows else "Draw more."
        )
        raise checks.refuse("n", n, f"the batch has {size} rows. {remedy}")

    def split(leaf: Any) -> Any:
        if n * rows > size:
            padding = [(0, n * rows - size)] + [(0, 0)] * (leaf.ndim - 1)
            blank = type(leaf.flat[0])() if leaves.is_text(leaf) and leaf.size else 0
            pad: Any = jnp.pad if isinstance(leaf, jax.Array) else np.pad
            leaf = pad(leaf, padding, constant_values=blank)
        return leaf[: n * rows].reshape(n, rows, *leaf.shape[1:])

    return jax.tree_util.tree_map(split, batch)  # type: ignore[no-any-return]
