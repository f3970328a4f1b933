"""Running a sampler's `draw`, and checking what it returns."""

from typing import Any

import numpy as np

from rltask.errors import InvalidData
from rltask.kernel.layout import SPAN_COUNT
from rltask.samplers.index import Index, Query, Source, shared
from rltask.samplers.items import Items, Totals
from rltask.samplers.sampler import Draw, Sampler
from rltask.samplers.uniform import Uniform
from rltask.store.store import Store
from rltask.values import checks, fields
from rltask.values.fields import Array


def uses_draw(sampler: Sampler) -> bool:
    """Says whether `draw` decides: a subclass of a built-in sampler may have replaced it."""
    lowest = next(c for c in type(sampler).__mro__ if {"draw", "_source"} & vars(c).keys())
    return lowest is Sampler or "_source" not in vars(lowest)


def source_of(sampler: Sampler, store: Store, query: Query) -> Source:
    """Returns the state with which one stream draws."""
    query = query._replace(newest=sampler.newest) if isinstance(sampler, Uniform) else query
    return _Own(store, query, sampler) if uses_draw(sampler) else sampler._source(store, query)


class _Own(Source):
    def __init__(self, store: Store, query: Query, sampler: Sampler) -> None:
        self.index = shared(store, query, lambda: Index(store.kernel, query))
        self._sampler, self._token = sampler, ""
        self._seen: object = None  # The store's version when `_items` were made.

    def draw(self, store: Store, generator: np.random.Generator, n: int) -> Array | None:
        self.index.refresh(store)
        storage, counts = store.storage, self.index.spans[:, SPAN_COUNT]
        if self._seen != (now := (storage.version, storage.table.generation)):
            if self._token != storage.token:  # After a load, IDs repeat.
                self._token, self._totals = storage.token, Totals()
            self._at = np.flatnonzero(counts)
            self._items = Items(
                counts[self._at], storage.table.array[self._at], storage.columns, self._totals
            )
            self._seen = now
        if not len(self._at):
            return None
        self._before = generator.bit_generator.state
        try:
            trajectories, offsets, self.weights = self._checked(
                self._sampler.draw(self._items, generator, n), n
            )
        except BaseException:
            self.undo(generator, n)
            raise
        return np.stack([self._at[trajectories], offsets])

    def undo(self, generator: np.random.Generator, n: int) -> None:
        generator.bit_generator.state = self._before

    def _checked(self, drawn: Any, n: int) -> tuple[Array, Array, Array | None]:
        who, counts = f"{type(self._sampler).__name__}.draw", self._items.counts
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
