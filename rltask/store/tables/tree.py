"""A sum tree, which turns uniform numbers into leaves in proportion to their values."""

from types import ModuleType

import numpy as np

from rltask.kernel.layout import tree_levels
from rltask.system import memory
from rltask.values.fields import Array


class SumTree:
    """Each node is the sum of its 8 children, summed afresh so that nothing drifts."""

    def __init__(self, kernel: ModuleType, leaves: int) -> None:
        self._kernel, self.leaves = kernel, max(leaves, 1)
        sizes = tree_levels(self.leaves)
        self._root = sum(sizes) - 1
        self.nodes = memory.zeros(8 * sum(sizes + sizes[1:])).view(np.float64)  # Leaves first.

    @property
    def total(self) -> float:
        return self.nodes.item(self._root)

    @property
    def least(self) -> float:
        """The least leaf that is not 0."""
        return self.nodes.item(-1)

    def assign(self, where: Array, values: Array) -> None:
        self._kernel.assign(self.nodes, self.leaves, where, values)
