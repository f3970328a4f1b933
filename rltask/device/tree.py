"""A sum tree inside `jit`. Each node is summed afresh from its children, so nothing drifts."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp

_FAN = 8
_LEVELS_PER_UNIFORM = 4  # One float32 cannot tell millions of leaves apart, but 8 ** 4 it can.


class Tree(NamedTuple):
    leaves: jax.Array  # float32[nodes * _FAN]
    # From the leaves' parents to the root, each float32[nodes, 2]: a node's sum, and its least
    # positive leaf or infinity. The root aside, a level has a whole number of families.
    levels: tuple[jax.Array, ...]


def empty(leaves: int) -> Tree:
    sizes = [-(-leaves // _FAN) * _FAN]
    while sizes[-1] > _FAN:
        sizes.append(-(-sizes[-1] // _FAN**2) * _FAN)
    node = jnp.array([0, jnp.inf], jnp.float32)
    return Tree(
        jnp.zeros(sizes[0], jnp.float32), tuple(jnp.tile(node, (n, 1)) for n in [*sizes[1:], 1])
    )


def _children(level: jax.Array, parents: jax.Array) -> list[jax.Array]:
    """Returns a list, since XLA fuses arithmetic on its items far better than along an axis."""
    families = level.reshape(-1, _FAN, *level.shape[1:]).at[parents].get(mode="promise_in_bounds")
    return [families[:, child] for child in range(_FAN)]


def _summary(children: list[jax.Array]) -> jax.Array:
    if children[0].ndim == 1:
        sums, lows = children, [jnp.where(leaf > 0, leaf, jnp.inf) for leaf in children]
    else:
        sums, lows = [child[:, 0] for child in children], [child[:, 1] for child in children]
    return jnp.stack([functools.reduce(jnp.add, sums), functools.reduce(jnp.minimum, lows)], axis=1)


def assigned(tree: Tree, where: jax.Array, values: jax.Array) -> Tree:
    """Sets some leaves. Those beyond the last are skipped, and a repeated one needs one value."""
    levels = [tree.leaves.at[where].set(values, mode="drop")]
    where = jnp.minimum(where, len(tree.leaves) - 1)
    for level in tree.levels:
        where //= _FAN
        if (n := len(levels[-1]) // _FAN) <= len(where):  # Then it is quicker to rebuild them all.
            families = levels[-1].reshape(n, _FAN, *levels[-1].shape[1:])
            levels.append(level.at[:n].set(_summary([families[:, i] for i in range(_FAN)])))
        else:
            summary = _summary(_children(levels[-1], where))
            levels.append(level.at[where].set(summary, mode="promise_in_bounds"))
    return Tree(levels[0], tuple(levels[1:]))


def last_of_each(tree: Tree, where: jax.Array) -> tuple[Tree, jax.Array]:
    """Returns, for each of `where`, the index of its last repeat. Those leaves must be set next.

    It uses them as scratch, because a sort would cost more than all the rest of an update.
    """
    order = jnp.arange(len(where), dtype=jnp.float32)
    leaves = tree.leaves.at[where].set(0, mode="drop").at[where].max(order, mode="drop")
    return tree._replace(leaves=leaves), leaves.at[where].get(mode="clip").astype(jnp.int32)


def least(tree: Tree) -> jax.Array:
    return tree.levels[-1][0, 1]


def descend(tree: Tree, key: jax.Array, n: int) -> tuple[jax.Array, jax.Array]:
    """Returns n leaves and their values, drawn in proportion. A 0 comes only if all are 0."""
    below, total = [tree.leaves, *tree.levels[:-1]][::-1], tree.levels[-1][0, 0]
    node, mass = jnp.zeros(n, jnp.int32), jnp.full(n, total)
    for i, uniforms in enumerate(
        jax.random.uniform(key, (-(-len(below) // _LEVELS_PER_UNIFORM), n))
    ):
        target = uniforms * mass
        for level in below[i * _LEVELS_PER_UNIFORM :][:_LEVELS_PER_UNIFORM]:
            # The branch also stops XLA from fusing, and so repeating, this in all that uses it.
            node, target, mass = jax.lax.cond(
                total > 0, _step_down, _stay, level, node, target, mass
            )
    return node, mass


def _stay(level: jax.Array, *place: jax.Array) -> tuple[jax.Array, ...]:
    return place


def _step_down(
    level: jax.Array, node: jax.Array, target: jax.Array, _: jax.Array
) -> tuple[jax.Array, ...]:
    """Takes the last positive child that begins at or before the target, however the sums round."""
    sums = [child if child.ndim == 1 else child[:, 0] for child in _children(level, node)]
    chosen, start, mass = jnp.zeros_like(node), jnp.zeros_like(target), sums[0]
    for child, begins in enumerate(itertools.accumulate(sums[:-1]), 1):
        is_it = (sums[child] > 0) & (begins <= target)
        chosen, start = jnp.where(is_it, child, chosen), jnp.where(is_it, begins, start)
        mass = jnp.where(is_it, sums[child], mass)
    return node * _FAN + chosen, target - start, mass
