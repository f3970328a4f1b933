"""The base class of every sampler."""

import json
from typing import Any, NamedTuple

import numpy as np

from rltask.errors import InvalidArgument, InvalidData
from rltask.store import Items, Listed, Query, Source, Store
from rltask.values import checks, fields
from rltask.values.fields import Array


class Draw(NamedTuple):
    """n items, each as an index into the arrays of `Items` and a number below that one's count."""

    trajectories: Any  # int[n]
    offsets: Any  # int[n]
    weights: Any = None  # float[n], for the batch's `weights`. None is all 1.


class Sampler:
    """A choice of how to draw: subclass it, and define `draw`. Streams may share one."""

    by_key = False  # See `goes_by_key`.

    def draw(self, items: Items, generator: np.random.Generator, n: int) -> Draw:
        """Chooses n of the items, of which there is at least one. StopIteration ends the stream.

        Take all randomness from `generator`, and a resumed run draws the same next batch.
        """
        raise InvalidArgument(
            f"{type(self).__name__} has no draw(items, generator, n) that can be called by itself. "
            "Define one.",
            "sampler",
        )

    def get_state(self) -> Any:
        """Define this and `set_state` if `draw` remembers anything. Return what JSON takes."""
        return None

    def set_state(self, state: Any) -> None:
        """Goes back to what `get_state` returned: on resuming, and after a draw that failed."""

    def identity(self) -> str:
        """Returns what a stream's sampler must have alike to take another stream's state."""
        return type(self).__name__

    def make_source(self, store: Store, query: Query) -> Source:
        """Returns the state with which one stream draws. By default that calls `draw`.

        The built-in samplers have sources of their own, for a sum tree or a place in a pass.
        """
        return _Drawing(store, query, self)

    def narrowed(self, query: Query) -> Query:
        """Returns the query for just the items that it draws from."""
        return query

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def uses_draw(sampler: Sampler) -> bool:
    """Says whether `draw` decides: a subclass of a built-in sampler may have replaced it."""
    lowest = next(c for c in type(sampler).__mro__ if {"draw", "make_source"} & vars(c).keys())
    return lowest is Sampler or "make_source" not in vars(lowest)


def goes_by_key(sampler: Sampler) -> bool:
    """Says whether it knows an item only by its first step."""
    return sampler.by_key and not uses_draw(sampler)


def source_of(sampler: Sampler, store: Store, query: Query) -> Source:
    query = sampler.narrowed(query)
    return (
        _Drawing(store, query, sampler) if uses_draw(sampler) else sampler.make_source(store, query)
    )


class _Drawing(Source):
    """Runs a sampler's `draw`, and checks what it returns."""

    index: Listed

    def __init__(self, store: Store, query: Query, sampler: Sampler) -> None:
        self.index, self._sampler = Listed.shared(store, query), sampler

    def draw(self, generator: np.random.Generator, n: int) -> Array | None:
        if not len(self.index.entries):
            return None
        self._before = generator.bit_generator.state, self.get_state()
        try:
            drawn = self._sampler.draw(self.index.items, generator, n)
            trajectories, offsets, self.weights = self._checked(drawn, n)
        except BaseException:
            self.undo(generator, n)
            raise
        return np.stack([self.index.entries[trajectories], offsets])

    def undo(self, generator: np.random.Generator, n: int) -> None:
        generator.bit_generator.state, own = self._before
        self.set_state(own)

    def get_state(self) -> str | None:
        if (state := self._sampler.get_state()) is None:
            return None
        try:
            if json.loads(text := json.dumps(state)) == state:
                return text
        except (TypeError, ValueError):
            pass
        raise InvalidData(
            f"{type(self._sampler).__name__}.get_state returned {checks.brief(state)}. Return only "
            "Python's numbers, strings, lists, and dicts whose keys are strings."
        )

    def set_state(self, state: str | None) -> None:
        if state is not None or self._sampler.get_state() is not None:
            self._sampler.set_state(state and json.loads(state))

    def _checked(self, drawn: Any, n: int) -> tuple[Array, Array, Array | None]:
        who, counts = f"{type(self._sampler).__name__}.draw", self.index.items.counts
        if not isinstance(drawn, Draw):
            raise InvalidData(f"{who} returned {checks.brief(drawn)}. Return a samplers.Draw.")

        def below(name: str, limits: Any, kinds: str) -> Array:
            values = fields.as_array(getattr(drawn, name), f"{who}'s {name}")
            if values.shape != (n,) or values.dtype.kind not in kinds:
                raise InvalidData(
                    f"{who} gave {name} of {values.dtype}{list(values.shape)}, but they must be "
                    f"{n} {'numbers' if 'f' in kinds else 'integers'}."
                )
            if not (is_good := (values >= 0) & (values < limits)).all():
                bad = int(np.argmin(is_good))
                raise InvalidData(
                    f"{who} gave {name}[{bad}] = {values[bad]}, but that must be 0 or more, and "
                    f"below {np.broadcast_to(limits, n)[bad]:g}."
                )
            return values if "f" in kinds else values.astype(np.int64)

        trajectories = below("trajectories", len(counts), "iu")
        weights = (
            None
            if drawn.weights is None
            else below("weights", np.float64(fields.FLOAT32_MAX), "biuf")
        )
        return trajectories, below("offsets", counts[trajectories], "iu"), weights
