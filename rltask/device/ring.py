"""A ring of rows, as pure functions on a pytree."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rltask.device import leaves
from rltask.errors import InvalidData
from rltask.values import checks

MAX_SLOTS = 2**30  # Two slot numbers can be added in int32.


class RingState(NamedTuple):
    data: Any  # Each leaf is [capacity, ...].
    cursor: jax.Array  # The slot that is written next.
    size: jax.Array


@dataclasses.dataclass(frozen=True)
class RingBuffer:
    """Holds the newest `capacity` rows. Donate the state to `jit`, and it is updated in place."""

    capacity: int

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "capacity", checks.integer("capacity", self.capacity, most=MAX_SLOTS)
        )

    def init(self, example: Any) -> RingState:
        """Returns an empty ring for rows like the example, which has no batch axis."""
        return RingState(leaves.zeros(example, (self.capacity,)), jnp.int32(0), jnp.int32(0))

    def insert(self, state: RingState, batch: Any, mask: Any = None) -> RingState:
        """Adds in order the rows where `mask` [B] is true, or all. Each leaf is [B, ...]."""
        [n], capacity = leaves.leading_shape(batch, "batch", 1), self.capacity
        leaves.check_state(state.data, (capacity,))
        batch = leaves.conformed(batch, state.data, "batch", 1)
        ranks, count = jnp.arange(n, dtype=jnp.int32), jnp.int32(n)
        is_kept: Any = True
        if mask is not None:
            is_kept = jnp.asarray(mask).astype(bool)
            if jnp.shape(is_kept) != (n,):
                raise InvalidData(
                    f"mask has shape {jnp.shape(is_kept)}, but the batch has {n} rows."
                )
            ranks = jnp.cumsum(is_kept, dtype=jnp.int32) - 1
            count = jnp.sum(is_kept, dtype=jnp.int32)
        # Rows aimed at one slot would land in no promised order, so only the last of them is kept.
        is_kept = is_kept & (ranks >= count - capacity) if n > capacity else is_kept
        slots = jnp.where(is_kept, (state.cursor + ranks) % capacity, capacity)
        data = jax.tree_util.tree_map(
            lambda held, new: held.at[slots].set(new, mode="drop"), state.data, batch
        )
        return RingState(
            data, (state.cursor + count) % capacity, jnp.minimum(state.size + count, capacity)
        )

    def sample(self, state: RingState, key: jax.Array, batch_size: int) -> Any:
        """Draws rows uniformly, with replacement. An empty ring gives zeros: check `size`."""
        slots = leaves.below(
            key, state.size, checks.integer("batch_size", batch_size, most=MAX_SLOTS)
        )
        return jax.tree_util.tree_map(
            lambda held: held.at[slots].get(mode="promise_in_bounds"), state.data
        )

    def size(self, state: RingState) -> jax.Array:
        """Returns how many rows it holds."""
        return state.size
