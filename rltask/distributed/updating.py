"""Priority updates, which wait in the learner's process and ride along with the next request."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rltask.distributed.serving import Request
from rltask.distributed.shards import Shards
from rltask.values import keys as row_keys
from rltask.values.fields import Array

_MOST_BYTES = 2**22  # That wait for a draw which may never come.
_BYTES_PER_UPDATE = 256  # Besides its numbers.


def call(
    shards: Shards, method: str, calls: Mapping[int, tuple[Any, ...]], wait: bool
) -> dict[int, Any]:
    """Returns the shards' answers, or references to them. Either can be passed to the next call.

    A shard takes calls in the order sent, each once the references among its arguments are there.
    """
    if wait:
        return shards.ask(method, calls)
    return {at: shards.actors.send(at, method, *arguments) for at, arguments in calls.items()}


def check_open(shards: Shards) -> None:
    """Refuses closed shards, at little cost. Whether Ray has closed shows at the next call."""
    if not shards.actors.handles:
        shards.actors.check_open()


class Updates:
    """Use it in a transaction of the head's. Sending an update twice in a row does no harm.

    Attributes:
        count: How many there have been.
        era: It rises when the batches that were drawn ahead are to be dropped.
    """

    def __init__(self, shards: Shards) -> None:
        self._shards, self.count, self.era = shards, 0, 0
        self._waiting: list[tuple[Array, Array]] = []
        self._size = 0
        self._caught_up = -1  # The shards' version at which every step had a priority.

    def add(self, keys: Array, values: Array) -> None:
        check_open(self._shards)
        self.count += 1
        self._waiting.append((keys.reshape(-1, 2).copy(), values.flatten()))
        self._size += keys.nbytes + values.nbytes + _BYTES_PER_UPDATE
        if self._size > _MOST_BYTES:
            self.flush(wait=True)

    def flush(self, wait: bool = False) -> None:
        if self._waiting:
            self.weigh({}, wait)

    def weigh(self, requests: Mapping[int, Request], wait: bool) -> list[Any]:
        """Sends those that wait. Returns each shard's mass for its request after that."""
        shards, updates = self._shards, {}
        everyone = range(shards.n)
        if self._caught_up != (version := shards.version):
            highest = call(shards, "highest", dict.fromkeys(everyone, ()), wait)
            call(shards, "catch_up", dict.fromkeys(everyone, (*highest.values(),)), wait)
            self._caught_up = version
        if waiting := self._waiting:
            keys, values = map(np.concatenate, zip(*waiting, strict=True))
            homes, keys = row_keys.by_shard(keys)
            updates = {at: (keys[homes == at], values[homes == at]) for at in everyone}
        calls = {at: (requests.get(at), updates.get(at)) for at in everyone}
        masses = call(shards, "weigh", calls, wait)
        self._waiting, self._size = [], 0
        return [*masses.values()]
