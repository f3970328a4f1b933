"""Making NumPy values of the records that the unpickler leaves."""

import re
from typing import Any

import numpy as np

from rltask.checkpoint.trax.unpickling import OBJECT_BYTES, Budget, Call, Name
from rltask.values import nest

_NUMERIC = re.compile(r"[biufc]\d\d?")


def built(value: Any, budget: Budget, depth: int = 0) -> Any:
    """Returns a nest of numbers, text and arrays. A part that is used twice is charged twice."""
    budget.spend(OBJECT_BYTES + (len(value) if type(value) is str else 0))
    if value is None or type(value) in (bool, int, float, str):
        return value
    if depth > nest.MAX_DEPTH:
        raise ValueError(f"a value is nested more than {nest.MAX_DEPTH} deep")
    if type(value) in (tuple, list):
        return type(value)(built(item, budget, depth + 1) for item in value)
    if isinstance(value, dict):
        return type(value)((key, built(item, budget, depth + 1)) for key, item in value.items())
    if type(value) is Name:
        value.refuse()
    array = _array(value)
    budget.spend(array.nbytes)
    return array


def _array(call: Any) -> Any:
    match (call.kind, call.arguments, call.state) if type(call) is Call else None:
        case "scalar", (dtype, bytes(data)), _:
            return _from_bytes(data, dtype, (), "C")[()]
        case "_frombuffer", (bytes(data), dtype, shape, order), _:
            return _from_bytes(data, dtype, shape, order)
        case ("_reconstruct", _, state) | ("jax", (_, _, state, _), _):
            _, shape, dtype, is_fortran, data = state
            return _from_bytes(data, dtype, shape, "F" if is_fortran else "C")
    raise ValueError("a step holds something that is not a number, text or an array")


def _from_bytes(data: Any, dtype: Any, shape: Any, order: Any) -> Any:
    if type(dtype) is not Call or dtype.kind != "dtype" or type(dtype.arguments[0]) is not str:
        raise ValueError("an array has no dtype")
    if not _NUMERIC.fullmatch(name := dtype.arguments[0]):
        raise ValueError(f"an array has the dtype {name[:20]!r}, which is not numeric")
    if type(shape) is not tuple or not all(type(size) is int for size in shape):
        raise ValueError("an array has no shape")
    kind = np.dtype(name).newbyteorder(">" if dtype.state[1] == ">" else "<")
    return np.frombuffer(data, kind).reshape(shape, order="F" if order == "F" else "C")
