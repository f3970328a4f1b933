"""The sum tree. `layout.tree_levels` says where its levels lie."""

import numpy as np

from rltask.kernel.layout import FAN, tree_levels
from rltask.values.fields import Array


def _levels(nodes: Array, leaves: int) -> tuple[list[Array], list[Array]]:
    """Returns views of each level's sums, and of its least positive leaves."""
    sizes = tree_levels(leaves)
    parts = np.split(nodes, np.cumsum(sizes + sizes[1:])[:-1])
    return parts[: len(sizes)], parts[:1] + parts[len(sizes) :]


def total_of(nodes: Array, leaves: int) -> float:
    return float(nodes[sum(tree_levels(leaves)) - 1])


def assign(nodes: Array, leaves: int, where: Array, values: Array, /) -> None:
    """Sets some leaves, and rebuilds their ancestors from their children."""
    sums, least = _levels(nodes, leaves)
    sums[0][where] = values
    for level in range(1, len(sums)):
        where = np.unique(where // FAN)
        sums[level][where] = sums[level - 1].reshape(-1, FAN)[where].cumsum(axis=1)[:, -1]
        lows = least[level - 1].reshape(-1, FAN)[where]
        low = np.where(lows > 0, lows, np.inf).min(axis=1)
        least[level][where] = np.where(low < np.inf, low, 0)


def descend(nodes: Array, leaves: int, targets: Array) -> tuple[Array, Array]:
    """Returns the leaf in which each share of the total lies, and how far into it.

    A leaf of 0 is never found.
    """
    sums, _ = _levels(nodes, leaves)
    each, node = np.arange(len(targets)), np.zeros(len(targets), np.int64)
    for level in reversed(sums[:-1]):
        children = level.reshape(-1, FAN)[node]
        before = np.pad(children.cumsum(axis=1), ((0, 0), (1, 0)))
        chosen = (before[:, 1:] <= targets[:, None]).sum(axis=1)
        # Rounding can carry a target past every child. It then takes the last positive one.
        last = FAN - 1 - np.argmax(children[:, ::-1] > 0, axis=1)
        targets = np.where(chosen < FAN, targets - before[each, chosen], children[each, last])
        node = node * FAN + np.where(chosen < FAN, chosen, last)
    return node, targets
