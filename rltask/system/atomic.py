"""Changes that neither a Ctrl-C nor a signal handler finds half done."""

import collections
import itertools
import operator
from collections.abc import Iterable
from typing import Any

from rltask.system.counters import Counter

Call = tuple[Any, ...]  # A function that is written in C, and then its arguments.


def at_once(calls: Iterable[Call]) -> None:
    """Makes the calls without running any bytecode, so no signal is handled between two of them.

    Whatever a snapshot reads must change like this, or in one call to the kernel.
    """
    collections.deque(itertools.starmap(operator.call, list(calls)), maxlen=0)


def setting(owner: Any, **values: Any) -> list[Call]:
    """Returns the calls that assign attributes."""
    members = vars(type(owner))
    calls: list[Call] = []
    for name, value in values.items():
        if type(counter := members.get(name)) is Counter:
            calls.append((operator.setitem, owner.counters, counter.index, value))
        else:  # The old value lives until all calls are made, since freeing it may run bytecode.
            calls += (id, getattr(owner, name, None)), (setattr, owner, name, value)
    return calls


def putting(container: Any, where: Any, value: Any) -> Call:
    """Returns the call for `container[where] = value`. NumPy handles signals within a list."""
    return operator.setitem, container, where, value
