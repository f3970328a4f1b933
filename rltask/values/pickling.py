"""How public objects pickle: as versioned plain data, which does not depend on the code."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from rltask.errors import InvalidData

VERSION = 5  # That of the saved format.

Plain = dict[str, Any]  # Built-in types, arrays, public objects, and the user's own.


class Pickled:
    """A subclass defines `_to_plain` and `_from_plain`, which stand for the attributes in `_OWN`.

    Any other attribute, as a user's subclass may have, is pickled as it is.
    """

    __slots__ = ()
    _OWN: ClassVar[tuple[str, ...]] = ()

    def _to_plain(self) -> Plain:
        raise NotImplementedError

    def _from_plain(self, plain: Plain) -> None:
        raise NotImplementedError

    def __getstate__(self) -> Plain:
        others = {k: v for k, v in getattr(self, "__dict__", {}).items() if k not in self._OWN}
        return {"rltask_version": VERSION, "others": others, **self._to_plain()}

    def __setstate__(self, state: Any) -> None:
        if not isinstance(state, dict) or "rltask_version" not in state:
            return restore_unversioned(self, state)
        if (version := state["rltask_version"]) > VERSION:
            raise InvalidData(f"This pickle has version {version}. Upgrade rltask to open it.")
        getattr(self, "__dict__", {}).update(state["others"])
        return self._from_plain(state)


class Shared(Pickled):
    """One whose shallow copy is another name for the same store."""

    def __copy__(self) -> Self:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy


@functools.singledispatch
def restore_unversioned(blank: Pickled, state: Any) -> None:
    """Fills in an object from a pickle of rltask 0.1.0. `rltask.migration` defines how."""
    raise NotImplementedError


def restore(blank: Pickled, plain: Plain, others: Mapping[str, Any] = {}) -> None:
    """Fills in an object from today's data."""
    blank.__setstate__(plain | {"rltask_version": VERSION, "others": others})


def publish(names: Mapping[str, Any]) -> None:
    """Has pickles name what a package exports by that package, whichever file defines it."""
    for name in names["__all__"]:
        if callable(value := names[name]) and value.__module__ != "rltask.task":
            value.__module__ = names["__name__"]
