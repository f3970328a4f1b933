"""Checks on a pytree's leaves. Under `jit` they cost nothing after the first trace."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rltask.errors import InvalidData

_NUMPY = np.ndarray, np.generic


def named(tree: Any, root: str) -> list[tuple[str, Any]]:
    leaves = jax.tree_util.tree_leaves_with_path(tree)
    return [("/".join([root, *map(spelt, path)]), leaf) for path, leaf in leaves]


def spelt(entry: Any) -> str:
    """Returns one key of a path. JAX's own spelling has changed between its releases."""
    return str(
        next((getattr(entry, k) for k in ("name", "key", "idx") if hasattr(entry, k)), entry)
    )


def leading_shape(tree: Any, root: str, axes: int) -> tuple[int, ...]:
    """Returns the first axes, which every leaf must share."""
    leaves = named(tree, root)
    if not leaves:
        raise InvalidData(f"{root} has no arrays.")
    first, shape = leaves[0][0], np.shape(leaves[0][1])[:axes]
    for path, leaf in leaves:
        if len(np.shape(leaf)) < axes or np.shape(leaf)[:axes] != shape:
            other = "" if path == first else f", and {first} begins with {shape}"
            raise InvalidData(
                f"{path} has shape {np.shape(leaf)}{other}. "
                f"Every leaf must have the same {('first axis', 'first two axes')[axes - 1]}."
            )
    return tuple(shape)


def check_integers_survive(tree: Any, root: str) -> None:
    """Refuses 64-bit integers that JAX, without its 64-bit mode, would wrap without a word."""
    for leaf in jax.tree_util.tree_leaves(tree):
        if isinstance(leaf, _NUMPY) and leaf.dtype.char in "lLqQ":
            narrow = np.asarray(leaf).astype(jax.dtypes.canonicalize_dtype(leaf.dtype), copy=False)
            if narrow.dtype != leaf.dtype and (lost := np.asarray(leaf)[narrow != leaf]).size:
                path = next(path for path, each in named(tree, root) if each is leaf)
                raise InvalidData(
                    f"{path} has the value {lost[0]}, which JAX would cut to 32 bits. "
                    "Turn on jax_enable_x64, or bring the values into a smaller range."
                )


def is_text(leaf: Any) -> bool:
    """Bytes count as text."""
    is_array = isinstance(leaf, np.ndarray)
    return leaf.dtype.kind in "OSUT" if is_array else isinstance(leaf, str | bytes)


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def on_host(tree: Any) -> Any:
    """Returns NumPy arrays. A typed PRNG key becomes its `jax.random.key_data`."""
    return jax.device_get(
        jax.tree_util.tree_map(lambda x: jax.random.key_data(x) if is_key(x) else x, tree)
    )


def zeros(example: Any, axes: tuple[int, ...]) -> Any:
    """Returns room for values like the example, in buffers of their own that can be donated."""

    def room(leaf: Any) -> jax.Array:
        dtype = leaf.dtype if hasattr(leaf, "dtype") else jnp.asarray(leaf).dtype
        dtype = dtype if is_key(leaf) else jax.dtypes.canonicalize_dtype(dtype)
        return jnp.zeros(axes + np.shape(leaf), dtype)

    return jax.tree_util.tree_map(room, example)


def conformed(given: Any, held: Any, root: str, axes: int) -> Any:
    """Returns `given` in `held`'s dtypes. Beyond their first axes, the two must be alike."""
    structure: Any = jax.tree_util.tree_structure(held)
    if structure != (theirs := jax.tree_util.tree_structure(given)):
        raise InvalidData(f"{root} has the structure {theirs}, but the example had {structure}.")
    check_integers_survive(given, root)
    leaves = []
    for (path, leaf), column in zip(
        named(given, root), jax.tree_util.tree_leaves(held), strict=True
    ):
        leaf = jnp.asarray(leaf)
        if leaf.shape[axes:] != column.shape[axes:]:
            raise InvalidData(
                f"{path} has rows of shape {leaf.shape[axes:]}, but the example had "
                f"{column.shape[axes:]}."
            )
        if not _holds(column, leaf):
            raise InvalidData(
                f"{path} is {leaf.dtype}, which the example's {column.dtype} does not hold. "
                "Cast it yourself, or make the example wider."
            )
        leaves.append(leaf if is_key(leaf) else leaf.astype(column.dtype))
    return jax.tree_util.tree_unflatten(structure, leaves)


def _holds(column: jax.Array, leaf: jax.Array) -> bool:
    if is_key(column) or is_key(leaf):
        return column.dtype == leaf.dtype
    # JAX's rule promotes int32 to float32, which rounds. NumPy's does not.
    is_rounded = leaf.dtype.kind in "iu" and not np.can_cast(leaf.dtype, column.dtype)
    return jnp.result_type(leaf, column) == column.dtype and not is_rounded


def check_state(held: Any, shape: tuple[int, ...]) -> None:
    """Refuses the state of a ring of another size, and one that `vmap` has added an axis to."""
    if (given := leading_shape(held, "state", len(shape))) != shape:
        raise InvalidData(
            f"The state has room for {list(given)} steps, but this ring is for {list(shape)}. "
            "Give it one state that its own init made."
        )


def below(key: jax.Array, n: jax.Array, size: int) -> jax.Array:
    """Returns int32[size], uniform in [0, n), with a relative error of at most n / 2 ** 32.

    `jax.random.randint` takes twice the random bits, and those are most of a draw's cost.
    """
    bits = jax.random.bits(key, (size,), jnp.uint32)
    return (bits % jnp.maximum(n, 1).astype(jnp.uint32)).astype(jnp.int32)
