"""The objects of some kind that are alive, for the hooks that run at a fork."""

import os
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Alive(Generic[Item]):
    """A weak set that one thread can list while others add to it."""

    def __init__(self) -> None:
        self._references: set[weakref.ref[Item]] = set()

    def add(self, item: Item) -> None:
        self._references.add(weakref.ref(item, self._references.discard))

    def all(self) -> list[Item]:
        return [item for known in list(self._references) if (item := known()) is not None]


def at_fork(**hooks: Callable[[], None]) -> None:
    """As `os.register_at_fork`, where there are forks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)
