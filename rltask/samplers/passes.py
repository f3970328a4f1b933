"""The sampler that gives every step once in each pass."""

import base64
import dataclasses
import zlib
from typing import Any

import numpy as np

from rltask.errors import InvalidData
from rltask.samplers.sampler import Sampler
from rltask.store import Query, Source, Steps, Store
from rltask.values import checks, generators
from rltask.values.fields import Array


@dataclasses.dataclass(frozen=True)
class Passes(Sampler):
    """Gives every step exactly once in each of n passes, and then ends the stream.

    Slices tile each trajectory without overlap, unless they are given a stride. Each pass pads its
    last batch. A pass covers what is held when it begins, less the items that leave before their
    turn.

    Args:
        shuffle: Takes a new random order for each pass. Otherwise the oldest come first.
        shard: (i, n) gives the i-th of n disjoint shares of each pass. The shares have one shuffle,
            which follows from the stream's `seed`, or else from the store's.
    """

    n: int = 1
    shuffle: bool = True
    shard: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", checks.integer("n", self.n))
        object.__setattr__(self, "shuffle", checks.flag("shuffle", self.shuffle))
        if self.shard is not None:
            if not isinstance(self.shard, tuple | list) or len(self.shard) != 2:
                raise checks.refuse(
                    "shard", self.shard, "it must be a pair (i, n), such as (0, 4)."
                )
            n = checks.integer("shard[1]", self.shard[1])
            object.__setattr__(
                self, "shard", (checks.integer("shard[0]", self.shard[0], 0, n - 1), n)
            )

    def order(self, size: int, generator: Any, passes_left: int) -> Array:
        """Returns which of so many items a pass gives, in turn."""
        shuffler: np.random.Generator = generator
        if self.shard is not None:  # Whatever else has been drawn, here or in other workers.
            shuffler = np.random.Generator(np.random.PCG64([generator.root, self.n - passes_left]))
        order = shuffler.permutation(size) if self.shuffle else np.arange(size)
        return order if self.shard is None else order[self.shard[0] :: self.shard[1]]

    def make_source(self, store: Store, query: Query) -> Source:
        return _Source(store, Steps.shared(store, query), self)

    def identity(self) -> str:
        return repr(self)


class Pass:
    """One pass. It does not change.

    Attributes:
        covered: int64[k, n]: what the store held when it began, oldest first. The first row has
            the trajectories' IDs.
        order: Which of those it gives, in turn.
        left: How many passes are left, itself included.
    """

    def __init__(self, sampler: Passes, covered: Array, generator: Any, left: int) -> None:
        self.covered, self.left, self._text = covered, left, ""
        self._shuffler = generator.bit_generator.state, generator.root
        self.order = sampler.order(covered.shape[1], generator, left)

    def to_plain(self) -> list[Any]:
        """Returns it for JSON. Neighbours mostly differ alike, so it is a few bytes an episode."""
        if not self._text:
            steps = np.ascontiguousarray(np.diff(self.covered, prepend=0).T, "<i8")
            self._text = base64.b64encode(zlib.compress(zlib.compress(steps.data, 4))).decode()
        return [self._text, len(self.covered), self._shuffler, self.left]

    @classmethod
    def from_plain(cls, sampler: Passes, plain: list[Any]) -> "Pass":
        text, k, shuffler, left = plain
        steps = np.frombuffer(zlib.decompress(zlib.decompress(base64.b64decode(text))), "<i8")
        return cls(sampler, steps.reshape(-1, k).T.cumsum(1), generators.restored(*shuffler), left)


class Passing(Source):
    """A source that goes through passes, and is `done` with so much of the `current` one."""

    def __init__(self, store: Store, sampler: Passes) -> None:
        self._store, self._sampler, self.done = store, sampler, 0
        self.current: Pass | None = None

    @property
    def is_last(self) -> bool:
        return self.current is not None and self.current.left == 1

    def begin_draw(self, generator: np.random.Generator) -> None:
        self._before = self.current, self.done, generator.bit_generator.state

    def begin_pass(self, covered: Array, generator: np.random.Generator) -> Pass:
        left = self.current.left - 1 if self.current else self._sampler.n
        self.current, self.done = Pass(self._sampler, covered, generator, left), 0
        return self.current

    def undo(self, generator: np.random.Generator, n: int) -> None:
        self.current, self.done, generator.bit_generator.state = self._before

    def get_state(self) -> Any:
        return self.current, self.done

    def set_state(self, state: Any) -> None:
        current, done = state
        if isinstance(current, list):
            current = Pass.from_plain(self._sampler, current)
            if current.covered[0].max() >= self._store.new_episode_id(0):
                raise InvalidData(
                    "This state is in a pass over trajectories that the store has never held. "
                    "Load the store that was saved with it."
                )
        self.current, self.done = current, done


class _Source(Passing):
    index: Steps

    def __init__(self, store: Store, index: Steps, sampler: Passes) -> None:
        super().__init__(store, sampler)
        self.index = index
        self._found_for: object = None  # The pass, and the index's version, of `_found`.

    def draw(self, generator: np.random.Generator, n: int) -> Array | None:
        self.begin_draw(generator)
        found, now = np.zeros((2, 0), np.int64), self.current
        while found.shape[1] < n:
            if now is None or self.done == len(now.order):
                if found.size:
                    break
                if self.is_last:
                    raise StopIteration
                if not len((tiles := self.index.tiles()).rows):
                    return None
                now = self.begin_pass(np.array([tiles.ids, tiles.rows]), generator)
                self._found, self._found_for = tiles.found[:, now.order], (now, self.index.version)
            turn = slice(self.done, min(self.done + n - found.shape[1], len(now.order)))
            more, self.done = self._still_held(now, turn), turn.stop
            found = np.hstack([found, more]) if found.size else more
        return self.padded(found, n)

    def is_over(self) -> bool:
        return self.current is not None and self.is_last and self.done >= len(self.current.order)

    def _still_held(self, now: Pass, turn: slice) -> Array:
        if self._found_for == (now, self.index.version):
            return self._found[:, turn]
        found = self.index.in_trajectories(*now.covered[:, now.order[turn]])
        return found[:, found[Steps.ENTRY] >= 0]
