"""Nested dicts, tuples and namedtuples, split into a structure and its leaves.

`jax.tree_util` does the same, but collectors must start without importing JAX.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from rltask.errors import InvalidData

MAX_DEPTH = 32


@dataclasses.dataclass(frozen=True, slots=True)
class Structure:
    """A nest without its leaves.

    Two structures are equal whatever the order and the class of their dicts, and whichever
    class of the same name and fields made their namedtuples.
    """

    kind: str  # "leaf", "none", "dict", "tuple" or "namedtuple"
    keys: tuple[Any, ...] = ()  # Sorted for a dict, so that equal structures order leaves alike.
    children: tuple["Structure", ...] = ()
    name: str = ""
    order: tuple[Any, ...] = dataclasses.field(default=(), compare=False)
    make: Any = dataclasses.field(default=None, compare=False)

    def build(self, leaves: Iterator[Any]) -> Any:
        """Returns the nest that holds the next leaves of the iterator."""
        if self.kind == "leaf":
            return next(leaves)
        if self.kind == "none":
            return None
        values = [child.build(leaves) for child in self.children]
        if self.kind == "dict":
            by_key = dict(zip(self.keys, values, strict=True))
            return self.make((key, by_key[key]) for key in self.order)
        return tuple(values) if self.kind == "tuple" else self.make(*values)

    def paths(self, root: str) -> list[str]:
        """Returns each leaf's path as Python would spell it, such as `observations['x'][0]`."""
        if self.kind == "leaf":
            return [root]
        return [
            path
            for key, child in zip(self.keys, self.children, strict=True)
            for path in child.paths(root + (f".{key}" if self.name else f"[{key!r}]"))
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        """A generated class cannot be pickled, and the two constants should stay unique."""
        if self.kind in ("leaf", "none") or getattr(self.make, "__module__", "") == __name__:
            return from_plain, (self.to_plain(),)
        return Structure, (self.kind, self.keys, self.children, self.name, self.order, self.make)

    def to_plain(self) -> dict[str, Any]:
        """Returns the structure in built-in types."""
        children = dict(zip(self.keys, self.children, strict=True))
        return {
            "kind": "ordered_dict" if self.make is collections.OrderedDict else self.kind,
            "name": self.name,
            "children": {key: children[key].to_plain() for key in self.order or self.keys},
        }


LEAF = Structure("leaf")
NONE = Structure("none")


def from_plain(plain: dict[str, Any]) -> Structure:
    """The inverse of `Structure.to_plain`."""

    def example(node: dict[str, Any]) -> Any:
        children = {key: example(child) for key, child in node["children"].items()}
        if node["kind"] == "namedtuple":
            return generated_namedtuple(node["name"], tuple(children))(*children.values())
        return {
            "leaf": 0,
            "none": None,
            "dict": children,
            "ordered_dict": collections.OrderedDict(children),
            "tuple": tuple(children.values()),
        }[node["kind"]]

    return flatten(example(plain), "a saved structure")[0]


def flatten(value: Any, name: str) -> tuple[Structure, list[Any]]:
    """Returns a nest's structure and leaves. A list is a leaf; None is an empty branch."""
    leaves: list[Any] = []
    return _walk(value, name, leaves, 0), leaves


def _walk(value: Any, name: str, leaves: list[Any], depth: int) -> Structure:
    if value is None:
        return NONE
    if not isinstance(value, tuple | Mapping):
        leaves.append(value)
        return LEAF
    if depth == MAX_DEPTH:
        raise InvalidData(f"{name} is nested more than {MAX_DEPTH} deep. Flatten it.")
    if isinstance(value, Mapping):
        order = tuple(_plain_key(key, name) for key in value)
        keys = tuple(sorted(order, key=lambda key: (isinstance(key, str), key)))
        children = tuple(_walk(value[key], name, leaves, depth + 1) for key in keys)
        make = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
        return Structure("dict", keys, children, order=order, make=make)
    children = tuple(_walk(child, name, leaves, depth + 1) for child in value)
    if (fields := getattr(value, "_fields", None)) is not None:
        return Structure("namedtuple", fields, children, type(value).__name__, make=type(value))
    return Structure("tuple", tuple(range(len(value))), children)


def _plain_key(key: Any, name: str) -> str | int:
    if isinstance(key, str):
        return str.__str__(key)
    if hasattr(key, "__index__"):
        return int(key)
    raise InvalidData(f"{name} has the key {key!r}. Use strings or integers as keys.")


@functools.cache
def generated_namedtuple(name: str, fields: tuple[str, ...]) -> Any:
    """Returns a stand-in for a saved namedtuple's class, which loading must not import."""
    cls: Any = collections.namedtuple(name, fields, rename=True)  # type: ignore[misc]

    def reduce(self: tuple[Any, ...]) -> Any:
        return _revive, (name, fields, tuple(self))

    cls.__reduce__ = reduce  # type: ignore[method-assign, assignment]
    return cls


def _revive(name: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return generated_namedtuple(name, fields)(*values)
