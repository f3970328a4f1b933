"""Streams of TimeStepBatch: from the gather, or from trajectories that a function picks."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from rltask.compat import timesteps
from rltask.compat.converter import TimestepToNp
from rltask.compat.timesteps import TimeStepBatch
from rltask.compat.trajectory import Trajectory, checked, piece_of, viewing
from rltask.episodes import trajectory
from rltask.episodes.trajectory import OPEN
from rltask.kernel.layout import (
    POSITION_ENDING,
    POSITION_ENTRY,
    POSITION_LEFT,
    POSITION_STEPS,
    ROW,
    STEPS,
)
from rltask.samplers.index import Query
from rltask.samplers.sampler import Sampler
from rltask.store import reading
from rltask.store.columns.batch import Recipe, check_fits
from rltask.store.store import Store
from rltask.values import checks
from rltask.views import batches, streams

Preprocessing = Callable[[Iterator[Trajectory]], Iterable[Trajectory]]

_MEMBERS = {name: batches.SLICE[name] for name in (*timesteps.FIELDS, "mask")}


class Gathered(streams.ConvertedStream[TimeStepBatch]):
    def __init__(
        self, core: Store, query: Query, sampler: Sampler, batch_size: int, min_width: int
    ) -> None:
        recipe = Recipe(_MEMBERS, core.storage.stack)
        super().__init__(core, query, sampler, recipe, batch_size, None)
        self._min_width = min_width

    def _width(self, shortest: int, longest: int) -> int:
        return streams.padded_width(shortest, max(longest, self._min_width))

    def __next__(self) -> TimeStepBatch:
        with self._store.entered():
            (*members, is_step), positions = self._gather()
        widths = np.minimum(
            positions[:, POSITION_LEFT] + self._query.rule.margin, self._query.length
        )
        has_ended = positions[:, POSITION_ENDING] != OPEN
        done = timesteps.done_of(positions[:, POSITION_STEPS], widths, has_ended, is_step.shape[1])
        return timesteps.assembled(members, is_step, done)


class Whole(streams.Stream[Trajectory]):
    """Whole trajectories, each as likely as it is that the query's next slice lies in it."""

    def __next__(self) -> Trajectory:
        with self._store.entered():
            at, storage = self._draw(1)[0][0, POSITION_ENTRY], self._store.storage
            entry = storage.table.array[at].tolist()
            record = reading.record_of(
                storage.columns, entry, storage.gamma, storage.stack, entry[ROW], entry[STEPS]
            )
        return viewing(trajectory.from_record(record), is_shared=True)


class WithExample(Iterator[Any]):
    """Draws from an example while the store is empty: agents take their shapes from a batch."""

    def __init__(
        self, make: Callable[[Store], Iterator[Any]], core: Store, example: Store | None
    ) -> None:
        self._core, self._stream = core, make(core)
        self._example = example and make(example)

    def __next__(self) -> Any:
        is_empty = not self._core.storage.epochs
        return next(self._example if self._example and is_empty else self._stream)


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
        row_bytes = self._core.storage.columns.schema.row_bytes + timesteps.MASK_BYTES
        check_fits(self._batch_size * width * row_bytes, self._batch_size, width)

    def __next__(self) -> TimeStepBatch:
        pieces, widths = [], []
        for _ in range(self._batch_size):
            given = checked(next(self._given))
            positions = max(len(given) - 1 + self._query.rule.margin, 1)
            widths.append(min(positions, self._query.length))
            with self._core.lock:
                start = int(self._core.generator.integers(positions - widths[-1] + 1))
            pieces.append(piece_of(given, start, widths[-1], self._converter()))
        width = streams.padded_width(min(widths), max(*widths, self._min_width))
        self._check_fits(width)
        return timesteps.joined(pieces, widths, width)


class Unbatched(Iterator[TimeStepBatch]):
    def __init__(self, batches_of_one: Iterator[TimeStepBatch]) -> None:
        self._batches = batches_of_one

    def __next__(self) -> TimeStepBatch:
        return timesteps.first_of(next(self._batches))
