"""The sum tree. `layout.tree_levels` says where its levels lie."""

import numpy as np

from rltask.kernel.layout import FAN, tree_levels
from rltask.values.fields import Array

_GUIDED_NODES = 2**16 - 1


def _levels(nodes: Array, leaves: int) -> tuple[list[Array], list[Array]]:
    """Returns views of each level's sums, and of its least positive leaves."""
    sizes = tree_levels(leaves)
    parts = np.split(nodes, np.cumsum(sizes + sizes[1:])[:-1])
    return parts[: len(sizes)], parts[:1] + parts[len(sizes) :]


def assign(nodes: Array, leaves: int, where: Array, values: Array) -> None:
    """Sets some leaves, and rebuilds their ancestors from their children."""
    sums, least = _levels(nodes, leaves)
    sums[0][where] = values
    for level in range(1, len(sums)):
        where = np.unique(where // FAN)
        a, b, c, d = sums[level - 1].reshape(-1, 4, 2)[where].swapaxes(0, 1)
        sums[level][where] = np.add(*((a + b) + (c + d)).T)
        lows = least[level - 1].reshape(-1, FAN)[where]
        low = np.where(lows > 0, lows, np.inf).min(axis=1)
        least[level][where] = np.where(low < np.inf, low, 0)


def descend(nodes: Array, leaves: int, shares: Array) -> tuple[Array, Array]:
    """Returns the leaf in which each share of the total lies, and how far into it.

    It searches the running sum of the lowest level that has at most half as many nodes as there are
    shares, and goes down from there. A leaf of 0 is never found.
    """
    sums, _ = _levels(nodes, leaves)
    top = sum(len(own) > min(len(shares) // 2, _GUIDED_NODES) for own in sums[:-1])
    starts = np.append(0, sums[top].cumsum())
    each, targets = np.arange(len(shares)), shares * starts[-1]
    node = np.minimum(starts.searchsorted(targets, "right") - 1, sums[top].nonzero()[0][-1])
    targets = targets - starts[node]
    for level in reversed(sums[:top]):
        children = level.reshape(-1, FAN)[node]
        before = np.pad(children.cumsum(axis=1), ((0, 0), (1, 0)))
        chosen = (before[:, 1:] <= targets[:, None]).sum(axis=1)
        # Rounding can carry a target past every child. It then takes the last positive one.
        last = FAN - 1 - np.argmax(children[:, ::-1] > 0, axis=1)
        targets = np.where(chosen < FAN, targets - before[each, chosen], children[each, last])
        node = node * FAN + np.where(chosen < FAN, chosen, last)
    return node, targets
