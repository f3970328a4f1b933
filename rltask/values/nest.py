"""Nested dicts, tuples, namedtuples and dataclasses, split into a structure and its leaves.

`jax.tree_util` does the same, but collectors must start without importing JAX.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from rltask.errors import InvalidData

MAX_DEPTH, MAX_LEAVES = 32, 2**16
Address = tuple[Any, ...]  # The keys that lead to a part of a nest.


@dataclasses.dataclass(frozen=True, slots=True)
class Structure:
    """A nest without its leaves.

    Two structures are equal whatever the order and the class of their dicts, and whichever
    class of the same name and fields made their namedtuples. A dataclass counts as one of those.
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

    def classes(self) -> list[type]:
        """Returns those of its namedtuples and dataclasses, outermost first."""
        own = [getattr(self.make, "dataclass", self.make)] * (self.kind == "namedtuple")
        return own + [cls for child in self.children for cls in child.classes()]

    def addresses(self) -> list[Address]:
        """Returns the keys that lead to each leaf."""
        if self.kind == "leaf":
            return [()]
        pairs = zip(self.keys, self.children, strict=True)
        return [(key, *rest) for key, child in pairs for rest in child.addresses()]

    def paths(self, root: str) -> list[str]:
        """Returns each leaf's path, such as "observations/x/0"."""
        return ["/".join(map(str, (root, *address))) for address in self.addresses()]

    def expressions(self, root: str) -> list[str]:
        """Returns each leaf as Python would spell it, which unlike a path fits no other."""
        if self.kind == "leaf":
            return [root]
        return [
            spelt
            for key, child in zip(self.keys, self.children, strict=True)
            for spelt in child.expressions(root + (f".{key}" if self.name else f"[{key!r}]"))
        ]

    def only(self, is_kept: Iterator[bool]) -> "Structure":
        """Returns it with just some leaves. Others are missing from a dict, and None elsewhere."""
        if self.kind == "leaf":
            return self if next(is_kept) else NONE
        children = dict(
            zip(self.keys, [child.only(is_kept) for child in self.children], strict=True)
        )
        kept = {key: child for key, child in children.items() if child.kind != "none"}
        if not kept:
            return NONE
        if self.kind != "dict":
            return dataclasses.replace(self, children=tuple(children.values()))
        order = tuple(key for key in self.order if key in kept)
        return dataclasses.replace(
            self, keys=tuple(kept), children=tuple(kept.values()), order=order
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as plain data if its class is generated, or if it is one of the two constants."""
        if self.kind in ("leaf", "none") or is_generated(self.make):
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


def is_nest(value: Any) -> bool:
    """Says whether a value is a branch. A list is a leaf."""
    return isinstance(value, tuple | Mapping) or is_dataclass(value)


def is_dataclass(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__") and not hasattr(value, "__array__")


def flatten(value: Any, name: str) -> tuple[Structure, list[Any]]:
    """Returns a nest's structure and leaves. None is an empty branch."""
    leaves: list[Any] = []
    return _walk(value, name, leaves, 0, itertools.count()), leaves


def _walk(value: Any, name: str, leaves: list[Any], depth: int, seen: Iterator[int]) -> Structure:
    if next(seen) > MAX_LEAVES:
        raise InvalidData(f"{name} has more than {MAX_LEAVES:,} parts. Stack them in arrays.")
    if value is None:
        return NONE
    if not is_nest(value):
        leaves.append(value)
        return LEAF
    if depth == MAX_DEPTH:
        raise InvalidData(f"{name} is nested more than {MAX_DEPTH} deep. Flatten it.")

    def walked(parts: Iterable[Any]) -> tuple[Structure, ...]:
        return tuple([_walk(part, name, leaves, depth + 1, seen) for part in parts])

    if isinstance(value, Mapping):
        order = tuple(_plain_key(key, name) for key in value)
        keys = tuple(sorted(order, key=lambda key: (isinstance(key, str), key)))
        make = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
        return Structure("dict", keys, walked(value[key] for key in keys), order=order, make=make)
    if not isinstance(value, tuple):
        maker = Maker.of(value)
        children = walked(getattr(value, key) for key in maker.names)
        return Structure("namedtuple", maker.names, children, maker.title, make=maker)
    if (fields := getattr(value, "_fields", None)) is not None:
        title = getattr(value, "_title", type(value).__name__)
        return Structure("namedtuple", fields, walked(value), title, make=type(value))
    return Structure("tuple", tuple(range(len(value))), walked(value))


class Maker(NamedTuple):
    """Makes a dataclass as JAX's tree functions would, but runs none of its code."""

    dataclass: type
    names: tuple[str, ...]
    static: dict[str, Any]  # The fields that Flax or JAX are told to keep out of the leaves.

    @classmethod
    def of(cls, value: Any) -> "Maker":
        fields = {field.name: field.metadata for field in dataclasses.fields(value)}
        static = [k for k, m in fields.items() if m.get("static") or m.get("pytree_node") is False]
        names = tuple(name for name in fields if name not in static)
        return cls(type(value), names, {name: getattr(value, name) for name in static})

    @property
    def title(self) -> str:
        """Names the static values too, so that a step with others has another structure."""
        return self.dataclass.__name__ + (repr(self.static) if self.static else "")

    def __call__(self, *values: Any) -> Any:
        made: Any = object.__new__(self.dataclass)
        for name, value in [*zip(self.names, values, strict=True), *self.static.items()]:
            object.__setattr__(made, name, value)
        return made


def _plain_key(key: Any, name: str) -> str | int:
    if isinstance(key, str):
        return str.__str__(key)
    if hasattr(key, "__index__"):
        return int(key)
    raise InvalidData(f"{name} has the key {key!r}. Use strings or integers as keys.")


@functools.cache
def generated_namedtuple(name: str, fields: tuple[str, ...]) -> Any:
    """Returns a stand-in for a saved namedtuple's class, which loading must not import."""
    cls: Any = collections.namedtuple(name.partition("{")[0], fields, rename=True)  # type: ignore[misc]
    cls._title, cls._fields = name, fields  # type: ignore[attr-defined, assignment]

    def reduce(self: tuple[Any, ...]) -> Any:
        return stand_in, (name, fields, tuple(self))

    cls.__reduce__ = reduce  # type: ignore[method-assign, assignment]
    return cls


def is_generated(cls: Any) -> bool:
    return hasattr(cls, "_title")


def stand_in(name: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    """Returns a namedtuple as a loaded store gives it. Pickles of those name this function."""
    return generated_namedtuple(name, fields)(*values)
