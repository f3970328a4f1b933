"""A sum tree inside `jit`. Each node is summed afresh from its children, so nothing drifts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

_FAN = 16


class Tree(NamedTuple):
    """Each level is float32[nodes, _FAN], from the leaves up to the root's children."""

    sums: tuple[jax.Array, ...]
    least: tuple[jax.Array, ...]  # Above the leaves: the least positive leaf, or infinity.


def empty(leaves: int) -> Tree:
    sizes = [-(-leaves // _FAN)]
    while sizes[-1] > 1:
        sizes.append(-(-sizes[-1] // _FAN))
    sums = tuple(jnp.zeros((size, _FAN), jnp.float32) for size in sizes)
    return Tree(sums, tuple(jnp.full((size, _FAN), jnp.inf, jnp.float32) for size in sizes[1:]))


def _positive(values: jax.Array) -> jax.Array:
    return jnp.where(values > 0, values, jnp.inf)


def assigned(tree: Tree, where: jax.Array, values: jax.Array, is_kept: jax.Array | bool) -> Tree:
    """Sets the leaves that are kept, of which no two may be the same."""
    rows = jnp.where(is_kept, where // _FAN, len(tree.sums[0]))
    sums, least = [tree.sums[0].at[rows, where % _FAN].set(values, mode="drop")], []
    lows = _positive(sums[0][where // _FAN])
    for level, low_level in zip(tree.sums[1:], tree.least, strict=True):
        where //= _FAN
        place = where // _FAN, where % _FAN
        sums.append(level.at[place].set(sums[-1][where].sum(axis=1)))
        least.append(low_level.at[place].set(lows.min(axis=1)))
        lows = least[-1][where // _FAN]
    return Tree(tuple(sums), tuple(least))


def least(tree: Tree) -> jax.Array:
    return (tree.least[-1] if tree.least else _positive(tree.sums[0])).min()


def descend(tree: Tree, key: jax.Array, n: int) -> tuple[jax.Array, jax.Array]:
    """Returns n leaves and their values, drawn in proportion. A 0 comes only if all are 0."""
    node = jnp.zeros(n, jnp.int32)
    # A new uniform for each level, since one float32 cannot tell millions of leaves apart.
    uniforms = jax.random.uniform(key, (len(tree.sums), n, 1))
    for level, uniform in zip(reversed(tree.sums), uniforms, strict=True):
        children = level[node]
        totals = children.cumsum(axis=1)
        may_be = (children > 0) & (totals - children <= uniform * totals[:, -1:])
        first = jnp.argmax(children > 0, axis=1)
        chosen = jnp.maximum(jnp.where(may_be, jnp.arange(_FAN), 0).max(axis=1), first)
        node = node * _FAN + chosen.astype(jnp.int32)
    return node, tree.sums[0][node // _FAN, node % _FAN]
