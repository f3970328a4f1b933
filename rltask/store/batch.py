"""Lays a batch out in one buffer, and has the gather fill it."""

import math
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from rltask import nest
from rltask.errors import BatchTooLarge
from rltask.fields import Array
from rltask.store import memory
from rltask.store.layout import ALIGNMENT, Kind, aligned
from rltask.store.schema import Schema
from rltask.store.tape import Tape

# For each member of a batch: what the gather writes there, and from which field, if any.
Recipe = Mapping[str, tuple[Kind, str]]

_MADE: dict[Kind, tuple[type, tuple[int, ...]]] = {
    Kind.MASK: (np.float32, ()),
    Kind.TERMINATED: (np.bool_, ()),
    Kind.TRUNCATED: (np.bool_, ()),
    Kind.KEYS: (np.uint32, (2,)),
    Kind.ONES: (np.float32, ()),
}
_SURELY_FITS = 256 << 20


def check_fits(size: int, batch_size: int, width: int) -> None:
    """Refuses in time: an allocation that is too large often succeeds, and kills when filled."""
    if size > _SURELY_FITS and size > (available := memory.available()):
        raise BatchTooLarge(
            f"batch_size={batch_size} at a width of {width} needs {size / 2**30:,.1f} GiB of "
            f"memory, but {available / 2**30:,.1f} GiB are available. "
            "Lower batch_size or the slice length."
        )


class Plan:
    """Where each array of a batch lies, for one schema, batch size and width."""

    def __init__(self, schema: Schema, recipe: Recipe, batch_size: int, width: int) -> None:
        self.schema = schema
        self._batch_size, self._width = batch_size, width
        self._arrays: list[tuple[tuple[int, ...], np.dtype[Any], int]] = []
        self._structures: list[nest.Structure] = []
        outputs, offset = [], 0
        for kind, field in recipe.values():
            axes = (batch_size,) if kind in (Kind.NEXT, Kind.ONES) else (batch_size, width)
            if kind in _MADE:
                self._structures.append(nest.LEAF)
                leaves = [(0, np.dtype(_MADE[kind][0]), _MADE[kind][1])]
            else:
                held = schema.fields.get(field)
                self._structures.append(held.structure if held else nest.NONE)
                span = schema.spans.get(field, ())
                leaves = [(i, schema.columns[i].dtype, schema.columns[i].shape) for i in span]
            for column, dtype, shape in leaves:
                outputs.append((kind, column, offset))
                self._arrays.append(((*axes, *shape), dtype, offset))
                offset += aligned(math.prod(axes) * math.prod(shape) * dtype.itemsize)
        self._size = offset + ALIGNMENT
        check_fits(self._size, batch_size, width)
        self._outputs = np.array(outputs, np.int64)
        self._is_flat = all(structure is nest.LEAF for structure in self._structures)

    def gather(self, kernel: ModuleType, tape: Tape, positions: Array) -> list[Any]:
        """Returns the recipe's members, as fresh arrays that share one allocation."""
        check_fits(self._size, self._batch_size, self._width)
        buffer = np.empty(self._size, np.uint8)
        shift = kernel.gather(tape.handle(kernel), positions, self._width, self._outputs, buffer)
        arrays = [np.ndarray(shape, dtype, buffer, shift + at) for shape, dtype, at in self._arrays]
        if self._is_flat:
            return arrays
        leaves = iter(arrays)
        return [structure.build(leaves) for structure in self._structures]
