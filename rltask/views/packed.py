"""`ReplayStore.packed`: rows of trajectories, end to end."""

import bisect
import collections

import numpy as np

from rltask.episodes import stacks
from rltask.errors import InvalidArgument
from rltask.samplers import Passes, Uniform
from rltask.samplers.passes import Pass, Passing
from rltask.samplers.sampler import goes_by_key, source_of, uses_draw
from rltask.store import (
    WHOLE,
    Counts,
    Index,
    Laying,
    Packing,
    Placed,
    Query,
    Rule,
    Segments,
    Source,
    Store,
    Wrapping,
)
from rltask.values import checks
from rltask.values.fields import Array
from rltask.views import batches
from rltask.views.batches import PackedBatch
from rltask.views.options import Options
from rltask.views.streams import Stream


def packed(
    store: Store, length: object, whole: object, include_final_state: object, options: Options
) -> Stream[PackedBatch]:
    width, is_whole = checks.integer("length", length, most=2**31 - 1), checks.flag("whole", whole)
    margin = int(checks.flag("include_final_state", include_final_state))
    sampler = options.checked_sampler()
    if is_whole and goes_by_key(sampler):
        remedy = (
            f"{sampler!r} names one step for each row, and such a row has no first. Use Weighted."
        )
        raise checks.refuse("whole", whole, remedy)
    # This query has one item for each trajectory.
    rule = Rule(WHOLE, 1, WHOLE * is_whole, margin, stacks.history(options.stack), is_whole)
    query = Query(checks.epochs(options.epochs), width, rule)
    source: Source
    if isinstance(sampler, Passes) and not uses_draw(sampler):
        source = _Passing(store, Index.shared(store, query), sampler)
    elif is_whole:
        source = Packing(store, None, source_of(sampler, store, query))
    else:
        least = 1 + margin * goes_by_key(sampler)  # A final state has no key.
        anywhere = query._replace(rule=rule._replace(length=least, min_length=least))
        followers = source_of(Uniform() if goes_by_key(sampler) else sampler, store, query)
        source = Packing(store, source_of(sampler, store, anywhere), followers)
    if is_whole:
        source = _Fitting(store, source)
    return options.stream(store, query, batches.PACKED, PackedBatch, source=source)


class _Fitting(Wrapping):
    """Refuses to draw from another source while a trajectory is longer than a row."""

    def __init__(self, store: Store, source: Source) -> None:
        super().__init__(source)
        query = source.index.query
        longer = query._replace(rule=query.rule._replace(min_length=query.length + 1))
        self._store, self._longer = store, Counts.shared(store, longer, False)

    def place(
        self, table: Array, generator: np.random.Generator, positions: Array
    ) -> Placed | None:
        self._longer.refresh()
        if n := int(self._longer.total):
            query, store = self.index.query, self._store
            (whole := Index(store, self._longer.query)).refresh()
            held = Laying(store, whole, 0).of_items(np.flatnonzero(whole.counts_of(slice(None))), 0)
            raise InvalidArgument(
                f"length={query.length}, but {n:,} of the trajectories take more positions than "
                f"that{', with their final states' * query.rule.margin}, and whole=True splits "
                f"none. Raise length to {held.counts.max()}, or pass whole=False.",
                "length",
            )
        return super().place(table, generator, positions)


class _Passing(Passing, Laying):
    """Works out all rows of a pass at once."""

    def __init__(self, store: Store, index: Index, sampler: Passes) -> None:
        Passing.__init__(self, store, sampler)
        Laying.__init__(self, store, index, index.query.length)
        self._laid: tuple[Pass | None, Segments] = None, Segments(*np.zeros((5, 0), np.int64))

    def segments(self, generator: np.random.Generator, n: int) -> Segments | None:
        self.begin_draw(generator)
        while True:
            if len((left := self._all().only(slice(self.done, None))).ids):
                self.done += (stop := int(left.lines.searchsorted(left.lines[0] + n)))
                if len((held := self.held(left.only(slice(stop)))).ids):
                    return held
            elif self.is_last:
                raise StopIteration
            elif len(entries := np.flatnonzero(self.index.counts_of(slice(None)))):
                self.begin_pass(np.array(self.of_items(entries, 0)[:3]), generator)
            else:
                return None

    def is_over(self) -> bool:
        return self.is_last and self.done >= len(self._all().ids)

    def _all(self) -> Segments:
        """Returns the segments of the present pass."""
        if (now := self.current) is not self._laid[0]:
            rule, laid = self.index.query.rule, self._laid[1].only(slice(0))
            if now and len(now.order):
                ids, rows, steps = now.covered[:, now.order]
                wholes = Segments(ids, rows, steps, steps + rule.margin, ids)
                laid = (best_fit if rule.whole else chained)(wholes, self.width)
            self._laid = now, laid
        return self._laid[1]


def chained(wholes: Segments, width: int) -> Segments:
    """Lays trajectories end to end. One that meets the end of a row goes on in the next."""
    begins, total = wholes.counts.cumsum() - wholes.counts, wholes.counts.sum()
    cuts = np.union1d(begins, np.arange(0, total, width))
    at, counts = begins.searchsorted(cuts, side="right") - 1, np.diff(cuts, append=total)
    done = cuts - begins[at]
    steps = np.minimum(wholes.steps[at] - done, counts)
    return Segments(wholes.ids[at], wholes.rows[at] + done, steps, counts, cuts // width)


def best_fit(wholes: Segments, width: int) -> Segments:
    """Gives each trajectory, longest first, the fullest row that has room for it.

    The rows then come in the order of their earliest trajectories.
    """
    rooms: list[int] = []  # Sorted: the amounts that some row has left.
    having: dict[int, list[int]] = collections.defaultdict(list)
    counts, lines = wholes.counts.tolist(), np.arange(len(wholes.ids))
    for i in np.argsort(-wholes.counts, kind="stable").tolist():
        room, line = width, i
        if (at := bisect.bisect_left(rooms, counts[i])) < len(rooms):
            line = lines[i] = having[room := rooms[at]].pop()
            if not having[room]:
                del rooms[at]
        if not having[room := room - counts[i]]:
            bisect.insort(rooms, room)
        having[room].append(line)
    _, earliest, lines = np.unique(lines, return_index=True, return_inverse=True)
    lines = earliest.argsort().argsort()[lines]
    return wholes._replace(lines=lines).only(np.argsort(lines, kind="stable"))
