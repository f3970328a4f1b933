"""Streams of TimeStepBatch: from the gather, or from trajectories that a function picks."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from rltask.compat import timesteps
from rltask.compat.converter import TimestepToNp
from rltask.compat.timesteps import TimeStepBatch
from rltask.compat.trajectory import Trajectory, checked, piece_of, viewing
from rltask.episodes.trajectory import OPEN
from rltask.samplers import Uniform
from rltask.store import Derived, Query, Recipe, Store, check_fits
from rltask.values import checks
from rltask.views import batches
from rltask.views.streams import Stream
from rltask.views.trax_streams import TrajectoryStream, padded_width, reader

Preprocessing = Callable[[Iterator[Trajectory]], Iterable[Trajectory]]

_MEMBERS = {name: batches.SLICE[name] for name in (*timesteps.FIELDS, "mask")}


class Gathered(Stream[TimeStepBatch]):
    def __init__(
        self, converted: Derived, query: Query, sampler: Uniform, batch_size: int, min_width: int
    ) -> None:
        def width(shortest: int, longest: int) -> int:
            return padded_width(shortest, max(longest, min_width))

        recipe = Recipe(_MEMBERS, (batch_size,))
        super().__init__(reader(converted.store, query, sampler, recipe, width, converted), sampler)

    def __next__(self) -> TimeStepBatch:
        with self._reader.store.entered():
            (*members, is_step), at = self._reader.gather(), self._reader.positions()
        query = self._reader.query
        widths = np.minimum(at.left + query.rule.margin, query.length)
        done = timesteps.done_of(at.steps, widths, at.ending != OPEN, is_step.shape[1])
        return timesteps.assembled(members, is_step, done)


class Whole(TrajectoryStream):
    """Whole trajectories, each as likely as it is that the query's next slice lies in it."""

    def __next__(self) -> Any:
        return viewing(self._reader.trajectory(is_whole=True), is_shared=True)


class WithExample(Iterator[Any]):
    """Draws from an example while the store is empty: agents take their shapes from a batch."""

    def __init__(
        self, make: Callable[[Derived], Stream[Any]], own: Derived, example: Derived | None
    ) -> None:
        self._core, self._stream, self._example = own.store, make(own), example and make(example)
        self.get_state, self.set_state = self._stream.get_state, self._stream.set_state

    def __next__(self) -> Any:
        return next(
            self._example if self._example and not self._core.size().epochs else self._stream
        )


class Preprocessed(Iterator[TimeStepBatch]):
    """Takes a random slice of each trajectory that it is given, which need not be a stored one."""

    def __init__(
        self,
        source: Iterator[Trajectory],
        function: Preprocessing,
        core: Store,
        converter: Callable[[], TimestepToNp | None],
        query: Query,
        batch_size: int,
        min_width: int,
    ) -> None:
        name, signature = "trajectory_stream_preprocessing_fn", "trajectories -> trajectories"
        checks.function(name, function, signature)
        if not isinstance(given := function(source), Iterable):
            raise checks.refuse(name, function, f"it returned {checks.brief(given)}. Use yield.")
        self._given, self._core, self._converter = iter(given), core, converter
        self._query, self._batch_size, self._min_width = query, batch_size, min_width
        self._check_fits(min_width)

    def _check_fits(self, width: int) -> None:
        row_bytes = self._core.schema.row_bytes + timesteps.MASK_BYTES
        check_fits(self._batch_size * width * row_bytes, self._batch_size, width)

    def __next__(self) -> TimeStepBatch:
        pieces, widths = [], []
        for _ in range(self._batch_size):
            given = checked(next(self._given))
            positions = max(len(given) - 1 + self._query.rule.margin, 1)
            widths.append(min(positions, self._query.length))
            with self._core.transaction():
                start = int(self._core.generator.integers(positions - widths[-1] + 1))
            pieces.append(piece_of(given, start, widths[-1], self._converter()))
        width = padded_width(min(widths), max(*widths, self._min_width))
        self._check_fits(width)
        return timesteps.joined(pieces, widths, width)


class Unbatched(Iterator[TimeStepBatch]):
    def __init__(self, batches_of_one: Iterator[TimeStepBatch]) -> None:
        self._batches = batches_of_one
        if isinstance(batches_of_one, WithExample):
            self.get_state, self.set_state = batches_of_one.get_state, batches_of_one.set_state

    def __next__(self) -> TimeStepBatch:
        return timesteps.first_of(next(self._batches))
