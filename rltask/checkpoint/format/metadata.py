"""`store.metadata` in built-in types. Every container and array becomes a tagged tuple."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from rltask.checkpoint.format import pickles, unpickling
from rltask.errors import InvalidData
from rltask.values import cells, checks, fields, nest

_PLAIN = (type(None), bool, int, float, str, bytes)
_MAX_VALUES = unpickling.MAX_OPCODES // 4
_SEQUENCES = {"list": list, "tuple": tuple}
_DICTS = {"dict": dict, "ordered_dict": collections.OrderedDict}


def checked_encoding(value: Any) -> Any:
    """Encodes a value, and refuses one that no load would take."""
    level, count = [encoded := encode(value)], 0
    while level:
        count += len(level)
        if count > _MAX_VALUES or any(type(v) in (str, bytes) and len(v) >= 2**32 for v in level):
            raise InvalidData(
                f"The metadata has more than {_MAX_VALUES:,} values, or an array of 4 GiB or "
                "more. Turn long lists into arrays, and split large ones."
            )
        level = [child for v in level if type(v) in (list, tuple) for child in v]
    return encoded


def encode(value: Any, path: str = "metadata", depth: int = 0) -> Any:
    if type(value) in _PLAIN:
        return value
    if depth > nest.MAX_DEPTH:
        raise InvalidData(f"metadata is nested more than {nest.MAX_DEPTH} deep. Flatten it.")
    if isinstance(value, Mapping):
        tag = "ordered_dict" if isinstance(value, collections.OrderedDict) else "dict"
        return tag, [
            (encode(key, f"a key of {path}", depth + 1), encode(v, f"{path}[{key!r}]", depth + 1))
            for key, v in value.items()
        ]
    if isinstance(value, list | tuple):
        children = [encode(v, f"{path}[{i}]", depth + 1) for i, v in enumerate(value)]
        if (names := getattr(value, "_fields", None)) is not None:
            return "namedtuple", children, type(value).__name__, tuple(names)
        return "list" if isinstance(value, list) else "tuple", children
    if isinstance(value, np.str_):
        return str(value)
    if isinstance(value, np.ndarray) and value.dtype in cells.DTYPES.values():
        return "cells", cells.contents(value), cells.kind_of(value.dtype), value.shape
    if hasattr(value, "__array__"):
        array = fields.as_array(value, path)
        tag = "scalar" if isinstance(value, np.generic) else "array"
        return tag, array.tobytes(), pickles.dtype_name(array.dtype), array.shape
    raise InvalidData(
        f"{path} is {checks.brief(value)}, which cannot be saved. Use arrays, numbers, strings, "
        "bytes and None, alone or in dicts, lists, tuples and namedtuples."
    )


def decode(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    tag, content, *details = value
    if tag in _DICTS:
        return _DICTS[tag]((decode(key), decode(child)) for key, child in content)
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](map(decode, content))
    if tag == "namedtuple":
        return nest.generated_namedtuple(*details)(*map(decode, content))
    dtype, shape = details
    if tag == "cells":
        return _cells(content, dtype).reshape(shape)
    array = np.frombuffer(content, pickles.dtype_named(dtype)).reshape(shape).copy()
    return {"array": array, "scalar": array[()]}[tag]


def _cells(items: list[Any], kind: str) -> fields.Array:
    unit = cells.unit_of(kind)
    if any(type(i) is not (str if kind == "text" else bytes) or len(i) % unit for i in items):
        raise ValueError("its text or lists are not valid")
    return cells.of_contents(items, kind)
