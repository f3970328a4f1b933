"""The streams that RLTask has from Trax: single slices, and batches of a width that may vary."""

from rltask.episodes.trajectory import TERMINATED, Trajectory, TrajectoryNp
from rltask.samplers import Uniform
from rltask.store import Counts, Derived, Query, Reader, Recipe, Store, Width
from rltask.values import checks
from rltask.values.fields import GAPS, Array
from rltask.views import batches
from rltask.views.streams import Stream

POWER_OF_TWO = "power_of_two"


def padded_width(shortest: int, longest: int) -> int:
    """Returns Trax's width: the slices' length if all have one, or else a power of two."""
    return longest if shortest == longest else 1 << (longest - 1).bit_length()


def reader(
    store: Store,
    query: Query,
    sampler: Uniform,
    recipe: Recipe,
    width: Width = 1,
    derived: Derived | None = None,
) -> Reader:
    source, recipe = sampler.make_source(store, query), recipe._replace(stack=store.stack)
    return Reader(
        store, query, source, recipe, width, derived=derived, min_length_name="min_slice_length"
    )


class TrajectoryStream(Stream[Trajectory]):
    """Single slices, as read-only trajectories."""

    def __init__(self, store: Store, query: Query, sampler: Uniform) -> None:
        super().__init__(reader(store, query, sampler, Recipe({})), sampler)

    def __next__(self) -> Trajectory:
        return self._reader.trajectory()


class TrajectoryBatchStream(Stream[TrajectoryNp]):
    """What `RLTask.trajectory_batch_stream` returns: what `timestep_to_np` has made, if any."""

    def __init__(
        self,
        converted: Derived,
        query: Query,
        sampler: Uniform,
        batch_size: int,
        pad_to: int | str | None,
    ) -> None:
        width: Width = pad_to if isinstance(pad_to, int) else padded_width
        if pad_to == POWER_OF_TWO:
            width = lambda _, longest: padded_width(0, longest)  # noqa: E731
        store, recipe = converted.store, Recipe(batches.TRAJECTORY_NP, (batch_size,))
        super().__init__(reader(store, query, sampler, recipe, width, converted), sampler)
        # Finds a trajectory that is too long at once, and not only when chance draws it.
        self._too_long = None
        if isinstance(pad_to, int) and pad_to < query.length:
            longer = query._replace(rule=query.rule._replace(min_length=pad_to + 1))
            self._too_long = Counts.shared(store, longer)

    def _check_lengths(self) -> None:
        if self._too_long is not None:
            self._too_long.refresh()
            if self._too_long.total:
                remedy = "a trajectory is longer. Raise pad_to, or set max_slice_length."
                raise checks.refuse("pad_to", self._reader.fixed_width, remedy)

    def __next__(self) -> TrajectoryNp:
        with self._reader.store.entered():
            self._check_lengths()
            return TrajectoryNp._make(self._reader.gather())

    def next_with_terminated(self) -> tuple[TrajectoryNp, Array]:
        """Returns the next batch, and bool[B]: whether a slice ends a terminated episode.

        A learner bootstraps after every other slice. The six fields cannot say which is which.
        """
        return self.next_with_discounts()[:2]

    def next_with_discounts(self) -> tuple[TrajectoryNp, Array, Array | None]:
        """Returns what `next_with_terminated` does, and the batch's `step_discounts` or None."""
        own, discounts = self._reader, None
        with own.store.entered():
            self._check_lengths()
            batch, positions = TrajectoryNp._make(own.gather()), own.positions()
            if GAPS in own.store.schema.fields:
                recipe = Recipe({"step_discounts": batches.SLICE["step_discounts"]}, (own.n,))
                [discounts] = own.more(recipe, batch.mask.shape[1])
        terminated = positions.ending == TERMINATED
        if own.query.rule.margin:  # Then the last position is the final state, not a step.
            terminated &= positions.count > positions.steps
        return batch, terminated, discounts
