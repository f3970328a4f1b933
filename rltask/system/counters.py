"""Integer attributes that live in an array, so that the kernel can change several in one call."""

import array
from typing import Any, Protocol


class Counting(Protocol):
    counters: "array.array[int]"


def zeros(n: int) -> "array.array[int]":
    return array.array("q", bytes(8 * n))


class Counter:
    """An attribute that stands for `counters[index]`."""

    def __init__(self, index: int) -> None:
        self.index = int(index)

    def __get__(self, owner: Counting, _: Any = None) -> int:
        return owner.counters[self.index]

    def __set__(self, owner: Counting, value: int) -> None:
        owner.counters[self.index] = value
